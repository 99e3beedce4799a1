"""What the parts of the evaluation share."""

from typing import Any, NamedTuple

import numpy as np

from kilnline.scoring.bootstrap import interval, resampled_means
from kilnline.scoring.evaluation import Picture, Table

TINY = 1e-12


class Section(NamedTuple):
    metrics: dict[str, Any]
    verdict: str
    tables: list[Table]
    pictures: list[Picture]


def evenly(count: int, most: int) -> list[int]:
    """Choose at most so many of the numbers below `count`, spread over all of them."""
    kept = min(count, most)
    return [(2 * index + 1) * count // (2 * kept) for index in range(kept)]


def interval_text(low: float | None, high: float | None, digits: int = 2) -> str:
    """Word an interval to follow its figure in a sentence. One place gives no interval."""
    return "" if low is None else f" (95% interval {low:.{digits}f} to {high:.{digits}f})"


def ratio_text(figures: dict[str, Any]) -> str:
    """Word what `ratio_interval` returned."""
    bounds = interval_text(figures["ratio_low"], figures["ratio_high"])
    return f"{figures['ratio_to_best_baseline']:.2f}{bounds}"


def ratio_interval(ours: np.ndarray, theirs: np.ndarray, weights: np.ndarray) -> dict[str, Any]:
    """Return the ratio of two mean errors, with an interval from resampling their places."""
    errors = np.stack([ours, theirs], 1)
    means = np.average(errors, 0, weights)
    resampled = resampled_means(errors, weights)
    ratios = resampled[:, 0] / np.maximum(resampled[:, 1], TINY)
    low, high = interval(ratios) if len(weights) > 1 else (None, None)
    ratio = float(means[0] / max(means[1], TINY))
    return {"ratio_to_best_baseline": ratio, "ratio_low": low, "ratio_high": high}
