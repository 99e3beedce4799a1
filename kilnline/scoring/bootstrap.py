"""Percentile bootstrap intervals (Efron, 1979), seeded so that every run gives the same bytes."""

from collections.abc import Callable, Sequence

import numpy as np

RESAMPLES = 2000


def resampled_means(
    values: np.ndarray, weights: np.ndarray | None = None, seed: int = 0
) -> np.ndarray:
    """Resample the rows of `values`, and return each resample's weighted mean.

    `values` is (rows, ...) and the result (RESAMPLES, ...). Columns share their draws, so they
    stay paired.
    """
    rng = np.random.default_rng(seed)
    size = len(values)
    weights = np.ones(size) if weights is None else weights
    means = []
    for _ in range(RESAMPLES):
        # One draw fewer than the rows, or small samples would get too narrow an interval.
        chosen = rng.integers(size, size=max(size - 1, 1))
        drawn = np.bincount(chosen, minlength=size) * weights
        means.append(drawn @ values / max(drawn.sum(), 1e-12))
    return np.array(means)


def stratified_means(
    groups: Sequence[np.ndarray], resample: Callable[..., np.ndarray] = resampled_means
) -> np.ndarray:
    """Resample within each group, then average the groups equally."""
    sums = [resample(rows, seed=seed) * count for seed, (rows, count) in enumerate(strata(groups))]
    return np.sum(sums, axis=0) / len(groups)


def strata(groups: Sequence[np.ndarray]) -> list[tuple[np.ndarray, int]]:
    """Return each set of rows that is resampled on its own, and how many groups it stands for.

    A group of one row shows no spread of its own, so such groups are pooled.
    """
    found = [(group, 1) for group in groups if len(group) > 1]
    singles = [group for group in groups if len(group) == 1]
    if singles:
        found.append((np.concatenate(singles), len(singles)))
    return found


def interval(resampled: np.ndarray) -> tuple[float, float]:
    """Return the bounds of the central 95% of the values."""
    low, high = np.percentile(resampled, [2.5, 97.5])
    return float(low), float(high)
