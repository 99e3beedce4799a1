"""Score deltas by group. Their intervals cover the choice of examples, and that of seeds."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import NormalDist
from typing import Literal

import numpy as np

from kilnline.compare.causes import Change
from kilnline.core.advice import flag_or_field
from kilnline.runs.results import mean_of
from kilnline.scoring.bootstrap import interval, resampled_means, strata, stratified_means
from kilnline.scoring.evaluation import Evaluation, Headline
from kilnline.scoring.held_out import Shared, shared_examples
from kilnline.scoring.seeds import FEWEST_SEEDS, seed_margin, student_quantile

OVERALL = "mean of all"
_FEWEST_DEGREES = 3  # of freedom: with fewer, resampling says nothing about noise
# `--json` prints these values and the fields below, so they keep their spelling.
Verdict = Literal[
    "better", "worse", "within noise", "unproven", "luck of the seed", "same", "too few pairs"
]
SeedVariance = Literal["measured", "unmeasured", "only seeds differ"]
UNMEASURED = (
    "seed variance is unmeasured: another seed could give another answer, so nothing is called "
    "better or worse."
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
    luck: SeedVariance  # what is known of seed variance
    note: str  # that, as sentences
    looks: Literal["better", "worse"] | None  # b against a on the shared examples, noise or not
    same_held_out: bool  # if not, the headlines and the extra metrics do not compare
    shares_enough: bool  # examples, for those to stand for both sides' held-out data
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
    """Judge side b against side a. Each has an evaluation for each of its seeds.

    `comparisons` counts the pairs of sides that this one was picked from, which widens the
    intervals. The first delta is the overall one; `by_group` adds one for each group of examples.
    """
    shared = shared_examples([*a, *b])
    groups = _pair(shared, len(a))
    lower_is_better = b[0].headline.lower_is_better
    deltas = []
    if len(groups) > 1:
        deltas.append(_delta(OVERALL, list(groups.values()), lower_is_better, comparisons))
    if by_group or not deltas:
        for number, (name, group) in enumerate(groups.items()):
            deltas.append(_delta(name, [group], lower_is_better, comparisons, first_seed=number))

    seed_variance, note = _seed_variance(len(a), len(b), only_seeds)
    if seed_variance != "measured":
        instead: Verdict = "luck of the seed" if only_seeds else "unproven"
        deltas = [
            replace(delta, verdict=instead) if delta.verdict in ("better", "worse") else delta
            for delta in deltas
        ]

    extra = [
        Change(name, _mean_extra(a, name), _mean_extra(b, name)) for name in a[0].extra | b[0].extra
    ]
    by_seed = {"a": [run.headline.value for run in a], "b": [run.headline.value for run in b]}
    has_moved = bool(deltas) and deltas[0].delta != 0
    return Scores(
        a=replace(a[0].headline, value=mean_of(by_seed["a"])),
        b=replace(b[0].headline, value=mean_of(by_seed["b"])),
        metric=shared.metric,
        deltas=deltas,
        unpaired=shared.left_out,
        extra=extra,
        by_seed=by_seed,
        luck=seed_variance,
        note=note,
        looks=_direction(deltas[0].delta, lower_is_better) if has_moved else None,
        same_held_out=shared.is_everything,
        shares_enough=shared.can_rank,
        conflict=shared.conflict,
    )


def _mean_extra(side: Sequence[Evaluation], name: str) -> float | None:
    return mean_of(run.extra.get(name) for run in side)


def _direction(change: float, lower_is_better: bool) -> Literal["better", "worse"]:
    return "better" if (change < 0) == lower_is_better else "worse"


def _seed_variance(seeds_of_a: int, seeds_of_b: int, only_seeds: bool) -> tuple[SeedVariance, str]:
    """Return what these runs tell of seed variance, as a word and as sentences."""
    known: SeedVariance
    if min(seeds_of_a, seeds_of_b) >= FEWEST_SEEDS:
        known = "measured"
        note = (
            f"The intervals cover seed variance, over {seeds_of_a} seeds of a and {seeds_of_b} "
            "of b."
        )
    else:
        known = "unmeasured"
        if seeds_of_a == seeds_of_b:
            lone = "a side"
        else:
            lone = "for a" if seeds_of_a < seeds_of_b else "for b"
        seeds = flag_or_field(flag="--seeds 3", field="the parameter seeds at 3")
        note = f"With one seed {lone}, {UNMEASURED} Run each side with {seeds} or more."
    if only_seeds:
        known = "only seeds differ"
        note = f"The sides differ only in their seeds, so any difference is seed variance. {note}"
    return known, note


def _pair(shared: Shared, seeds_of_a: int) -> dict[str, _Paired]:
    """Sort the shared examples into their groups. The runs of a come first in `shared`."""
    examples = defaultdict(list)
    for items in zip(*shared.items, strict=True):
        examples[items[0].group].append([(item.value, item.weight) for item in items])
    runs_of_a = slice(seeds_of_a)
    runs_of_b = slice(seeds_of_a, None)
    groups = {}
    for name in sorted(examples):
        values, weights = np.array(examples[name], float).T  # each (runs, examples)
        scores = np.average(values, axis=1, weights=weights)
        columns = []
        for side in (runs_of_a, runs_of_b):
            columns.append(np.average(values[side], axis=0, weights=weights[side]))
            columns.append(weights[side].mean(axis=0))
        groups[name] = _Paired(np.stack(columns, axis=1), scores[runs_of_a], scores[runs_of_b])
    return groups


def _delta(
    name: str, paired: list[_Paired], lower_is_better: bool, comparisons: int, first_seed: int = 0
) -> Delta:
    """Return b - a with its interval and verdict, for the mean of some groups."""
    groups = [group.rows for group in paired]
    pairs = sum(map(len, groups))
    old_by_seed = np.mean([group.a for group in paired], axis=0)
    new_by_seed = np.mean([group.b for group in paired], axis=0)
    old = float(old_by_seed.mean())
    new = float(new_by_seed.mean())
    change = new - old
    if all(np.array_equal(rows[:, :2], rows[:, 2:]) for rows in groups):
        return Delta(name, pairs, old, new, 0.0, 0.0, 0.0, "same")
    degrees = pairs - len(strata(groups))
    if degrees < _FEWEST_DEGREES:
        return Delta(name, pairs, old, new, change, None, None, "too few pairs")

    # The noise from the choice of examples, widened as Student's t widens a small sample's.
    resample = partial(_resampled_change, first_seed=first_seed)
    noise = stratified_means([_unweighted_if_alone(rows) for rows in groups], resample) - change
    widening = student_quantile(degrees, comparisons) / NormalDist().inv_cdf(0.975)
    below, above = interval(noise * widening)

    margin = 0.0
    if min(len(old_by_seed), len(new_by_seed)) >= FEWEST_SEEDS:
        margin = seed_margin(old_by_seed, new_by_seed, comparisons)
    # Independent margins add in squares: Zou and Donner (2008), "Construction of confidence
    # limits about effect measures".
    low = change - math.hypot(below, margin)
    high = change + math.hypot(above, margin)
    verdict: Verdict = "within noise" if low <= 0 <= high else _direction(change, lower_is_better)
    return Delta(name, pairs, old, new, change, low, high, verdict)


def _unweighted_if_alone(rows: np.ndarray) -> np.ndarray:
    """Give a group's only example the weight 1, since it is the whole score whatever its weight."""
    if len(rows) > 1:
        return rows
    old, _, new, _ = rows[0]
    return np.array([[old, 1, new, 1]])


def _resampled_change(rows: np.ndarray, seed: int, first_seed: int) -> np.ndarray:
    """Return b - a for each resample of `rows`, which are as in `_Paired`."""
    old, old_weights, new, new_weights = rows.T
    seed += first_seed
    if np.array_equal(old_weights, new_weights):
        return resampled_means(new - old, old_weights, seed)
    # One seed draws the same examples on both sides.
    return resampled_means(new, new_weights, seed) - resampled_means(old, old_weights, seed)
