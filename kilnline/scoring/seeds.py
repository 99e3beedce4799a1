"""How far seed variance moves a mean over several training runs."""

import math

import numpy as np
from numpy.typing import ArrayLike

FEWEST_SEEDS = 2  # a side; fewer show no spread
_FALSE_ALARM_RATE = 0.05


def student_quantile(degrees: float, comparisons: int = 1) -> float:
    """Return how many standard errors half of a 95% interval spans, by Student's t.

    Several comparisons share the remaining 5% among them (Bonferroni's correction).
    """
    from scipy.special import stdtrit  # slow to import, and most commands need no interval

    tail = _FALSE_ALARM_RATE / comparisons / 2
    return float(stdtrit(degrees, 1 - tail))


def seed_margin(a: ArrayLike, b: ArrayLike, comparisons: int = 1) -> float:
    """Return half of the 95% interval for mean(b) - mean(a), given a score for each seed.

    The sides' variances may differ: Welch (1947), "The generalization of 'Student's' problem".
    Runs with the same seed are not paired, because a change of shape or batch size undoes what
    they share, and pairing halves the degrees of freedom.
    """
    sides = [np.asarray(a), np.asarray(b)]
    seeds = np.array([len(side) for side in sides])
    variances_of_means = np.array([side.var(ddof=1) for side in sides]) / seeds
    variance = variances_of_means.sum()
    if variance == 0:
        return 0.0
    shares = variances_of_means / variance
    degrees = 1 / (shares**2 / (seeds - 1)).sum()
    return student_quantile(degrees, comparisons) * math.sqrt(variance)
