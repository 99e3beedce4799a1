"""Whether evaluations scored the same held-out data, and what they scored on the part they share.

A score says as much about the data as about the model: a worse model gets a better one if easy
examples join the held-out set. So scores are set side by side only on the same examples.
"""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from kilnline.scoring.evaluation import Evaluation, Item

FEWEST_SHARED = 4  # examples; with fewer, resampling says nothing about noise
_Identity = tuple[str, str, int]  # an example's group and id, and which repeat of it this is


@dataclass(frozen=True)
class Shared:
    """The examples that all of some evaluations scored."""

    metric: str
    items: list[list[Item]]  # for each evaluation, in one order
    left_out: int  # examples that some evaluation lacks
    fewest_own: int  # examples of the evaluation that has the fewest
    conflict: str | None = None  # what keeps even equal examples from comparing
    is_unscaled: bool = False  # the items are not in the units of the headlines

    @property
    def is_everything(self) -> bool:
        """Whether the evaluations' own headlines compare too."""
        return not (self.left_out or self.conflict or self.is_unscaled)

    @property
    def count(self) -> int:
        return len(self.items[0])

    @property
    def can_rank(self) -> bool:
        """Whether the shared examples are enough to stand for the data sets.

        Unlike data sets may share a few by accident.
        """
        return self.count >= max(FEWEST_SHARED, self.fewest_own / 2)

    @property
    def label(self) -> str:
        return f"{self.metric} on {self.count:,} shared examples"

    def scores(self) -> list[float]:
        """Return each evaluation's score on these examples. Groups count equally, as in a diff."""
        return [_mean_of_groups(items) for items in self.items]


def held_out_id(evaluation: Evaluation) -> str:
    """Return a short hash of what was scored. Two headlines compare only if theirs are equal."""
    examples = sorted(_by_identity(evaluation.items))
    scored = [evaluation.item_metric, evaluation.conditions, evaluation.scale, examples]
    return hashlib.sha256(json.dumps(scored, sort_keys=True).encode()).hexdigest()[:8]


def shared_examples(evaluations: Sequence[Evaluation]) -> Shared:
    """Find the examples that every evaluation scored, with their scores in comparable units."""
    runs = [_by_identity(evaluation.items) for evaluation in evaluations]
    metric = evaluations[-1].item_metric
    total = len(set().union(*runs))
    fewest_own = min(map(len, runs))
    conflict = _conflict(evaluations)
    if conflict:
        return Shared(metric, [[] for _ in runs], total, fewest_own, conflict)
    common = [key for key in runs[0] if all(key in run for run in runs)]
    items = [[run[key] for key in common] for run in runs]
    is_unscaled = _differ_in_scale(evaluations)
    if is_unscaled:
        metric += " in the data's own units"
        items = [[_unscaled(item) for item in own] for own in items]
    return Shared(metric, items, total - len(common), fewest_own, is_unscaled=is_unscaled)


def _conflict(evaluations: Sequence[Evaluation]) -> str | None:
    """Return the name of a condition in which the evaluations differ, if there is one.

    An evaluation of format version 1 states no conditions, and so contradicts none.
    """
    if len({evaluation.item_metric for evaluation in evaluations}) > 1:
        return "metric"
    values = defaultdict(set)
    for evaluation in evaluations:
        for name, value in evaluation.conditions.items():
            values[name].add(value)
    return next((name for name, found in values.items() if len(found) > 1), None)


def _differ_in_scale(evaluations: Sequence[Evaluation]) -> bool:
    scales = {tuple(evaluation.scale) for evaluation in evaluations}
    return len(scales) > 1 and all(scales)


def _unscaled(item: Item) -> Item:
    assert item.unscaled is not None, "an evaluation with a scale gives each item's unscaled value"
    return replace(item, value=item.unscaled)


def _by_identity(items: Sequence[Item]) -> dict[_Identity, Item]:
    """Index the items that have weight. Repeats are numbered, so that they pair off in order."""
    seen: Counter[tuple[str, str]] = Counter()
    found = {}
    for item in items:
        seen[item.group, item.id] += 1
        if item.weight > 0:
            found[item.group, item.id, seen[item.group, item.id]] = item
    return found


def _mean_of_groups(items: Sequence[Item]) -> float:
    groups = defaultdict(list)
    for item in items:
        groups[item.group].append(item)
    means = [
        np.average([item.value for item in group], weights=[item.weight for item in group])
        for group in groups.values()
    ]
    return float(np.mean(means))
