"""Score deltas by group. Their intervals cover the choice of examples, and that of seeds."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import NormalDist
from typing import Literal

import numpy as np

from kilnline.compare.causes import Change
from kilnline.runs.results import mean_of
from kilnline.scoring.bootstrap import interval, resampled_means, strata, stratified_means
from kilnline.scoring.evaluation import Evaluation, Headline
from kilnline.scoring.held_out import Shared, shared_examples
from kilnline.scoring.seeds import FEWEST_SEEDS, seed_margin, student_quantile

OVERALL = "mean of all"
_FEWEST_DEGREES = 3  # of freedom: with fewer, resampling says nothing about noise
Verdict = Literal[
    "better", "worse", "within noise", "unproven", "luck of the seed", "same", "too few pairs"
]
Luck = Literal["measured", "unmeasured", "only seeds differ"]
UNMEASURED = (
    "the luck of training is unmeasured: another seed could give another answer, so nothing is "
    "called better or worse."
)


@dataclass(frozen=True)
class Delta:
    group: str
    pairs: int
    a: float
    b: float
    delta: float
    low: float | None  # the 95% interval of delta
    high: float | None
    verdict: Verdict  # of b against a


@dataclass(frozen=True)
class Scores:
    a: Headline  # the mean over seeds
    b: Headline
    metric: str
    deltas: list[Delta]  # over the examples that both sides scored
    unpaired: int
    extra: list[Change]  # the user's own metrics, which have no interval
    by_seed: dict[str, list[float | None]]  # the headlines of a and of b
    luck: Luck  # of training
    note: str  # that, as sentences
    looks: Literal["better", "worse"] | None  # b against a on the shared examples, luck or not
    same_held_out: bool  # if not, the headlines and the extra metrics do not compare
    conflict: str | None  # a difference in how they were scored, which leaves nothing to compare


@dataclass(frozen=True)
class _Paired:
    """The examples of one group that every run scored."""

    rows: np.ndarray  # (examples, 4): a's value and weight, then b's, as means over seeds
    a: np.ndarray  # (seeds,): each run's score on them
    b: np.ndarray


def compare_scores(
    a: Sequence[Evaluation],
    b: Sequence[Evaluation],
    *,
    only_seeds: bool = False,
    comparisons: int = 1,
    by_group: bool = True,
) -> Scores:
    """A side has an evaluation for each seed. `comparisons` counts those it was picked from."""
    shared = shared_examples([*a, *b])
    groups = _pair(shared, len(a))
    lower_is_better = b[0].headline.lower_is_better
    delta = partial(_delta, lower_is_better=lower_is_better, comparisons=comparisons)
    deltas = [delta(OVERALL, [*groups.values()], _resampled_change)] if len(groups) > 1 else []
    if by_group or not deltas:
        deltas += [
            delta(name, [group], partial(_resampled_change, offset=at))
            for at, (name, group) in enumerate(groups.items())
        ]
    luck, note = _luck(len(a), len(b), only_seeds)
    if luck != "measured":
        instead: Verdict = "luck of the seed" if only_seeds else "unproven"
        deltas = [
            replace(one, verdict=instead) if one.verdict in ("better", "worse") else one
            for one in deltas
        ]
    extra = [
        Change(name, *(mean_of(one.extra.get(name) for one in side) for side in (a, b)))
        for name in a[0].extra | b[0].extra
    ]
    by_seed = {"a": [one.headline.value for one in a], "b": [one.headline.value for one in b]}
    has_moved = bool(deltas) and deltas[0].delta != 0
    return Scores(
        a=replace(a[0].headline, value=mean_of(by_seed["a"])),
        b=replace(b[0].headline, value=mean_of(by_seed["b"])),
        metric=shared.metric,
        deltas=deltas,
        unpaired=shared.left_out,
        extra=extra,
        by_seed=by_seed,
        luck=luck,
        note=note,
        looks=_direction(deltas[0].delta, lower_is_better) if has_moved else None,
        same_held_out=shared.is_everything,
        conflict=shared.conflict,
    )


def _direction(change: float, lower_is_better: bool) -> Literal["better", "worse"]:
    return "better" if (change < 0) == lower_is_better else "worse"


def _luck(a: int, b: int, only_seeds: bool) -> tuple[Luck, str]:
    if min(a, b) >= FEWEST_SEEDS:
        luck: Luck = "measured"
        note = f"The intervals cover the luck of training, over {a} seeds of a and {b} of b."
    else:
        luck, lone = "unmeasured", "a side" if a == b else "for a" if a < b else "for b"
        note = f"With one seed {lone}, {UNMEASURED} Run each side with --seeds 3 or more."
    if only_seeds:
        same = "The sides differ only in their seeds, so any difference is luck."
        return "only seeds differ", f"{same} {note}"
    return luck, note


def _pair(shared: Shared, seeds_of_a: int) -> dict[str, _Paired]:
    """By group. The runs of a come first in `shared`."""
    cells = defaultdict(list)
    for example in zip(*shared.items, strict=True):
        cells[example[0].group].append([(item.value, item.weight) for item in example])
    a, b = slice(seeds_of_a), slice(seeds_of_a, None)
    groups = {}
    for name in sorted(cells):
        values, weights = np.array(cells[name], float).T  # each (runs, examples)
        scores = np.average(values, axis=1, weights=weights)
        columns = [
            column
            for side in (a, b)
            for column in (np.average(values[side], 0, weights[side]), weights[side].mean(axis=0))
        ]
        groups[name] = _Paired(np.stack(columns, axis=1), scores[a], scores[b])
    return groups


def _resampled_change(rows: np.ndarray, seed: int, offset: int = 0) -> np.ndarray:
    """Of b - a. A row is a's value and weight, then b's."""
    old, old_weights, new, new_weights = rows.T
    if np.array_equal(old_weights, new_weights):
        return resampled_means(new - old, old_weights, seed + offset)
    # One seed draws the same examples on both sides.
    after = resampled_means(new, new_weights, seed + offset)
    return after - resampled_means(old, old_weights, seed + offset)


def _delta(
    name: str,
    paired: list[_Paired],
    resample: Callable[..., np.ndarray],
    *,
    lower_is_better: bool,
    comparisons: int,
) -> Delta:
    groups = [one.rows for one in paired]
    pairs = sum(map(len, groups))
    old, new = np.mean([one.a for one in paired], 0), np.mean([one.b for one in paired], 0)
    a, b = float(old.mean()), float(new.mean())
    if all(np.array_equal(rows[:, :2], rows[:, 2:]) for rows in groups):
        return Delta(name, pairs, a, b, 0.0, 0.0, 0.0, "same")
    degrees = pairs - len(strata(groups))
    if degrees < _FEWEST_DEGREES:
        return Delta(name, pairs, a, b, b - a, None, None, "too few pairs")
    # A lone example is its group's whole score, whatever its weight.
    evened = [rows if len(rows) > 1 else rows / [1, rows[0, 1], 1, rows[0, 3]] for rows in groups]
    noise = stratified_means(evened, resample) - (b - a)
    widening = student_quantile(degrees, comparisons) / NormalDist().inv_cdf(0.975)
    below, above = interval(noise * widening)
    # Independent margins add in squares: Zou and Donner (2008), "Construction of confidence
    # limits about effect measures".
    has_seeds = min(len(old), len(new)) >= FEWEST_SEEDS
    margin = seed_margin(old, new, comparisons) if has_seeds else 0.0
    low, high = b - a - math.hypot(below, margin), b - a + math.hypot(above, margin)
    verdict: Verdict = _direction(b - a, lower_is_better)
    if low <= 0 <= high:
        verdict = "within noise"
    return Delta(name, pairs, a, b, b - a, low, high, verdict)
