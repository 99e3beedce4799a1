"""Score deltas by group, each with a paired bootstrap interval."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from kilnline.scoring.bootstrap import RESAMPLES, interval, resampled_means
from kilnline.scoring.evaluation import Evaluation, Headline, Item

OVERALL = "mean of all"
_FEWEST_DEGREES = 3  # of freedom: with fewer, resampling says nothing about noise
Verdict = Literal["better", "worse", "within noise", "same", "too few pairs"]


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
    a: Headline
    b: Headline
    metric: str
    deltas: list[Delta]  # over the examples that both sides scored
    unpaired: int


class _Stratum(NamedTuple):
    """Examples that are resampled among each other."""

    pairs: int
    groups: int
    a: float
    b: float
    resampled: np.ndarray  # of b - a
    is_same: bool


def compare_scores(a: Evaluation, b: Evaluation) -> Scores:
    one, two = _by_identity(a.items), _by_identity(b.items)
    shared = [key for key in one if key in two] if a.item_metric == b.item_metric else []
    rows = defaultdict(list)
    for key in shared:
        rows[key[0]].append((one[key].value, one[key].weight, two[key].value, two[key].weight))
    groups = {name: _resample(np.array(rows[name]), at) for at, name in enumerate(sorted(rows))}
    lower_is_better = b.headline.lower_is_better
    deltas = [_delta(name, [group], lower_is_better) for name, group in groups.items()]
    if len(groups) > 1:
        strata = [group for group in groups.values() if group.pairs > 1]
        # A group of one example shows no spread of its own, so such groups are pooled.
        if singles := [(one.a, 1, one.b, 1) for one in groups.values() if one.pairs == 1]:
            strata.append(_resample(np.array(singles), len(groups))._replace(groups=len(singles)))
        deltas.insert(0, _delta(OVERALL, strata, lower_is_better))
    unpaired = len(one) + len(two) - 2 * len(shared)
    return Scores(a.headline, b.headline, b.item_metric, deltas, unpaired)


def _by_identity(items: list[Item]) -> dict[tuple[str, str, int], Item]:
    """Repeats of an example pair off in order."""
    seen: Counter[tuple[str, str]] = Counter()
    found = {}
    for item in items:
        seen[item.group, item.id] += 1
        if item.weight > 0:
            found[item.group, item.id, seen[item.group, item.id]] = item
    return found


def _resample(rows: np.ndarray, seed: int) -> _Stratum:
    old, old_weights, new, new_weights = rows.T
    a, b = float(np.average(old, weights=old_weights)), float(np.average(new, weights=new_weights))
    is_same = np.array_equal(rows[:, :2], rows[:, 2:])
    if is_same or len(rows) == 1:
        resampled = np.full(RESAMPLES, b - a)
    elif np.array_equal(old_weights, new_weights):
        resampled = resampled_means(new - old, old_weights, seed)
    else:  # one seed draws the same examples on both sides
        resampled = resampled_means(new, new_weights, seed)
        resampled -= resampled_means(old, old_weights, seed)
    return _Stratum(len(rows), 1, a, b, resampled, is_same)


def _delta(name: str, strata: list[_Stratum], lower_is_better: bool) -> Delta:
    pairs, shares = sum(one.pairs for one in strata), [one.groups for one in strata]
    a, b = np.average([(one.a, one.b) for one in strata], axis=0, weights=shares).tolist()
    if all(one.is_same for one in strata):
        return Delta(name, pairs, a, b, 0.0, 0.0, 0.0, "same")
    degrees = pairs - len(strata)
    if degrees < _FEWEST_DEGREES:
        return Delta(name, pairs, a, b, b - a, None, None, "too few pairs")
    noise = np.average([one.resampled for one in strata], axis=0, weights=shares) - (b - a)
    low, high = interval(b - a + noise * _student_factor(degrees))
    verdict: Verdict = "better" if (b < a) == lower_is_better else "worse"
    if low <= 0 <= high:
        verdict = "within noise"
    return Delta(name, pairs, a, b, b - a, low, high, verdict)


def _student_factor(degrees: int) -> float:
    """Student's 97.5% quantile over the normal one, by Fisher's series. Widens small samples."""
    return 1 + 1.210 / degrees + 1.440 / degrees**2 + 1.304 / degrees**3
