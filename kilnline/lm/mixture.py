"""Training on several corpora, each of which fills a set share of the rows."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from kilnline.core.errors import Wording
from kilnline.lm.objective import LanguageObjective
from kilnline.lm.settings import LmTrainSettings


class Schedule:
    """Which source each row of a run comes from.

    Nothing is left to chance: each source takes its share of the rows that the sources before it
    leave, evenly spread. So any stretch of training has the shares, to within a few rows.
    """

    def __init__(self, weights: Sequence[float]) -> None:
        exact = [Fraction(weight) for weight in weights]
        self._shares = []  # each source's, of the rows that those before it leave
        for index, weight in enumerate(exact):
            self._shares.append(weight / sum(exact[index:]) if weight else Fraction(0))

    def counts(self, rows: int) -> list[int]:
        """Return how many of the run's first `rows` rows each source gives."""
        counts = []
        for share in self._shares:
            counts.append(math.floor(rows * share + Fraction(1, 2)))
            rows -= counts[-1]
        return counts

    def place(self, row: int) -> tuple[int, int]:
        """Return the row's source, and how many rows that source has given before it."""
        pairs = enumerate(zip(self.counts(row), self.counts(row + 1), strict=True))
        return next((source, before) for source, (before, after) in pairs if after > before)


class MixedObjective(LanguageObjective):
    """Each source is shuffled on its own, afresh for each of its epochs."""

    def __init__(
        self, model: Any, tokens: Path, settings: LmTrainSettings, weights: Mapping[str, float]
    ) -> None:
        super().__init__(model, tokens, settings)
        self._names = [*weights]
        self._sources = [self.train_file.sources[name] for name in weights]
        self._schedule = Schedule([*weights.values()])
        self._orders: dict[int, tuple[int, np.ndarray]] = {}  # by source: an epoch, its order
        used = (self.train_file.sources[name] for name in weights if weights[name])
        self.rows_per_epoch = sum(source.rows for source in used)

    def describe(self, steps: int) -> list[Wording]:
        """Give each source's share and epochs, as a small one may be learnt by heart unnoticed."""
        rows = steps * self.settings.batch_size
        lines = []
        drawn = zip(self._names, self._sources, self._schedule.counts(rows), strict=True)
        for name, source, count in drawn:
            epochs = count / source.rows
            lines.append(Wording(f"{name}: {count / rows:.0%} of the rows, {epochs:,.2f} epochs"))
            if epochs > self.most_useful_epochs:
                lines[-1] += Wording(
                    " (warning: the model may learn it by heart, so lower its weight)"
                )
        return lines

    def chosen_rows(self, step: int, rows: range) -> np.ndarray:
        first = step * self.settings.batch_size
        return np.array([self._row(*self._schedule.place(first + row)) for row in rows])

    def _row(self, number: int, taken: int) -> int:
        """Return where in the token file a source's next row lies, after `taken` of them."""
        source = self._sources[number]
        epoch, offset = divmod(taken, source.rows)
        ordered_epoch, order = self._orders.get(number, (-1, np.empty(0)))
        if ordered_epoch != epoch:
            rng = np.random.default_rng([self.settings.seed, epoch, number])
            order = rng.permutation(source.rows)
            self._orders[number] = (epoch, order)
        return source.first_row + int(order[offset])
