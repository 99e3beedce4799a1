"""A scaling law: loss = E + A / weights^alpha + B / tokens^beta.

The form is that of Hoffmann et al. (2022), "Training Compute-Optimal Large Language Models".
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from kilnline.core.errors import KilnlineError
from kilnline.scoring.bootstrap import interval
from kilnline.scoring.seeds import student_quantile

FEWEST_LEVELS = 3  # of weights and of tokens, since an exponent takes three
FEWEST_POINTS = 8
_UNKNOWNS = 5
_REFITS = 400
_EXPONENT_BOUNDS = (0.02, 3.0)
_STARTING_EXPONENTS = np.geomspace(0.03, 2.5, 12).tolist()
_FARTHEST = 1e3  # times the sizes tried; where a law with no best size is cut off


class Point(NamedTuple):
    weights: float
    tokens: float
    flops: float
    loss: float


class Estimate(NamedTuple):
    value: float
    low: float  # the 95% interval
    high: float


class Plan(NamedTuple):
    """The best use of a budget."""

    flops: float
    weights: Estimate
    tokens: Estimate
    loss: Estimate


@dataclass(frozen=True)
class Law:
    """A fitted law with its bootstrap.

    Row 0 of each array belongs to the fit itself. The other rows are refits to losses with fresh
    noise, whose spread gives every interval.
    """

    points: list[Point]
    fits: np.ndarray  # (fits, 5): E, A, B, alpha, beta
    run_noise: np.ndarray  # (fits,): the factor by which one more run misses the law
    scatter: float  # the standard deviation of loss / law
    cost: tuple[float, float]  # FLOPs a token = cost[0] * weights ** cost[1]

    @property
    def constants(self) -> dict[str, Estimate]:
        names = ("E", "A", "B", "alpha", "beta")
        return {name: _estimate(column) for name, column in zip(names, self.fits.T, strict=True)}

    @property
    def has_best_size(self) -> bool:
        """A budget has a best size only if more weights help, but cost, and more tokens help."""
        _, a, b, _, _ = self.fits[0]
        _, power = self.cost
        return bool(a > 0 and b > 0 and power > 0)

    def predict(self, weights: float, tokens: float) -> Estimate:
        """Predict the loss of one new run. The interval includes that run's own scatter."""
        return _estimate(_loss(self.fits, weights, tokens) * self.run_noise)

    def plan(self, flops: float) -> Plan:
        """Return the size and length that give the lowest loss for this many FLOPs."""
        _, a, b, alpha, beta = self.fits.T
        scale, power = self.cost
        # Where the slope of the loss along the budget is zero.
        with np.errstate(divide="ignore", invalid="ignore"):
            balance = np.log(alpha * a) - np.log(power * beta * b) + beta * np.log(flops / scale)
        tried = [point.weights for point in self.points]
        bounds = np.log([min(tried) / _FARTHEST, max(tried) * _FARTHEST])
        log_weights = np.nan_to_num(balance / (alpha + power * beta))
        weights = np.exp(np.clip(log_weights, *bounds))
        tokens = flops / (scale * weights**power)
        loss = self.predict(weights[0], tokens[0])
        return Plan(flops, _estimate(weights), _estimate(tokens), loss)


def fit_law(points: Sequence[Point], refits: int = _REFITS) -> Law:
    """Fit the law by least squares of the relative error, with a parametric bootstrap.

    Few runs pin two exponents so loosely that the closest fit is often absurd beyond them. So the
    law has one for both, unless an F-test at 5% asks for two. The intervals always allow for two.
    """
    _require_enough(points)
    weights, tokens, flops, losses = np.array(points, float).T
    two_starts = list(itertools.product(_STARTING_EXPONENTS, repeat=2))
    shared_starts = [(exponent,) for exponent in _STARTING_EXPONENTS]
    with_two = _fit(weights, tokens, losses, two_starts)
    with_shared = _fit(weights, tokens, losses, shared_starts)

    def misfit(fit: np.ndarray) -> float:
        return float(np.square(np.log(losses / _loss(fit, weights, tokens))).sum())

    degrees = len(points) - _UNKNOWNS
    scatter = (misfit(with_two) / degrees) ** 0.5
    # An F-test of one further unknown is the square of a t-test.
    if misfit(with_shared) - misfit(with_two) > (student_quantile(degrees) * scatter) ** 2:
        best = with_two
        best_scatter = scatter
    else:
        best = with_shared
        best_scatter = (misfit(with_shared) / (degrees + 1)) ** 0.5

    # The scatter is itself estimated from few runs, so each refit draws its own.
    rng = np.random.default_rng(0)
    scatters = scatter * np.sqrt(degrees / rng.chisquare(degrees, (refits, 1)))
    # Column 0 is the noise of a future run, and the others that of the runs which were made.
    noise = np.exp(scatters * rng.standard_normal((refits, len(points) + 1)))
    noisy_losses = _loss(with_two, weights, tokens) * noise[:, 1:]
    start = tuple(with_two[-2:])
    refitted = [_fit(weights, tokens, noisy, [start]) for noisy in noisy_losses]

    power, log_scale = np.polyfit(np.log(weights), np.log(flops / tokens), 1)
    return Law(
        points=list(points),
        fits=np.array([best, *refitted]),
        run_noise=np.append(1, noise[:, 0]),
        scatter=best_scatter,
        cost=(float(np.exp(log_scale)), round(float(power), 6)),
    )


def _require_enough(points: Sequence[Point]) -> None:
    sizes = len({point.weights for point in points})
    lengths = len({point.tokens for point in points})
    combinations = len({(point.weights, point.tokens) for point in points})
    if min(sizes, lengths) < FEWEST_LEVELS or combinations < FEWEST_POINTS:
        raise KilnlineError(
            f"A scaling law needs {FEWEST_LEVELS} sizes, {FEWEST_LEVELS} lengths and "
            f"{FEWEST_POINTS} combinations of them. These runs have {sizes}, {lengths} and "
            f"{combinations}."
        )


def _loss(fits: np.ndarray, weights: np.ndarray | float, tokens: np.ndarray | float) -> np.ndarray:
    e, a, b, alpha, beta = fits.T
    return e + a / weights**alpha + b / tokens**beta


def _estimate(values: np.ndarray) -> Estimate:
    """Turn the fit's value, followed by the refits' values, into an interval that includes it."""
    value = float(values[0])
    low, high = interval(values[1:])
    return Estimate(value, min(low, value), max(high, value))


def _fit(
    weights: np.ndarray, tokens: np.ndarray, losses: np.ndarray, starts: Sequence[tuple[float, ...]]
) -> np.ndarray:
    """Return the E, A, B, alpha and beta that come closest to `losses`. All arrays are (points,).

    For given exponents the law is linear in E, A and B, so only the exponents are searched for,
    from the best of `starts`. A start is (alpha, beta), or a single exponent that serves as both.
    """
    from scipy.optimize import least_squares, nnls  # slow to import, and few sweeps have a law

    # In units of the smallest run, the three terms are of similar size.
    units = np.array([weights.min(), tokens.min()])
    scales = np.column_stack([weights, tokens]) / units
    ones = np.ones(len(losses))

    def solve(exponents: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """Return the best E, A and B that are not negative, and the points' relative errors."""
        terms = np.column_stack([ones, 1 / np.power(scales, exponents)]) / losses[:, None]
        factors, _ = nnls(terms, ones)
        return factors, terms @ factors - 1

    def errors(exponents: ArrayLike) -> np.ndarray:
        return solve(exponents)[1]

    start = min(starts, key=lambda exponents: np.square(errors(exponents)).sum())
    found = least_squares(errors, start, bounds=_EXPONENT_BOUNDS, method="dogbox", ftol=1e-5)
    exponents = np.broadcast_to(found.x, 2)
    factors, _ = solve(exponents)
    return np.array([factors[0], *(factors[1:] * units**exponents), *exponents])
