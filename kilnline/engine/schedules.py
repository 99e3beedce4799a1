"""A run's length, and its learning rate at each step."""

import hashlib
import math
import numbers
from collections.abc import Iterator

import numpy as np

from kilnline.core.plugins import is_plugin, load_plugin
from kilnline.engine.objective import Objective
from kilnline.engine.optimizers import peak_lr
from kilnline.engine.settings import TrainSettings


def total_steps(settings: TrainSettings, objective: Objective) -> int:
    if settings.tokens is not None:
        return math.ceil(settings.tokens / (settings.batch_size * objective.tokens_per_row))
    if settings.epochs is not None:
        return math.ceil(settings.epochs * objective.rows_per_epoch / settings.batch_size)
    if settings.max_epochs is not None:
        most = math.ceil(settings.max_epochs * objective.rows_per_epoch / settings.batch_size)
        return min(settings.steps, most)
    return settings.steps


def validation_steps(settings: TrainSettings, steps: int) -> set[int]:
    """Return the steps after which a run validates. They are evenly spread, and end at the last."""
    count = min(settings.validations, steps)
    return {math.ceil(steps * (part + 1) / count) for part in range(count)}


def lr_share(settings: TrainSettings, step: int, steps: int) -> float:
    """Return a built-in schedule's share of the peak learning rate. No step gets zero."""
    warmup = settings.warmup_length(steps)
    rising = (step + 1) / (warmup + 1) if step < warmup else 1.0
    if settings.schedule == "constant":
        return rising
    if settings.schedule == "wsd":  # warm-up, stable, decay (Hu et al., 2024)
        if step < warmup and not settings.has_fixed_warmup:
            return rising
        # A warm-up in steps may outlast a short run, which must still decay.
        falling = min(1.0, (steps - step) / (settings.decay * steps))
        return min(rising, falling)
    if step < warmup:
        return rising
    left = (steps - step) / (steps - warmup)
    if settings.schedule == "linear":
        return left
    return 0.5 - 0.5 * math.cos(math.pi * left)


def _plugin_shares(name: str, steps: int) -> Iterator[float]:
    plugin = load_plugin(name, "train.schedule")
    for step in range(steps):
        share = plugin(step, steps)
        if not isinstance(share, numbers.Real) or not 0 <= float(share) < math.inf:
            raise plugin.error(
                f"returned {share!r} for step {step} of {steps}. Return the share of the peak "
                "learning rate, as a float that is 0 or more."
            )
        yield float(share)


class Schedule:
    """The learning rates of a whole run. Steps count from 0.

    All are worked out at the start, so a plug-in that fails at a late step wastes no training.
    """

    def __init__(self, settings: TrainSettings, steps: int) -> None:
        if is_plugin(settings.schedule):
            shares = _plugin_shares(settings.schedule, steps)
        else:
            shares = (lr_share(settings, step, steps) for step in range(steps))
        self._shares = np.fromiter(shares, "<f8")
        self._peak = peak_lr(settings)
        # A longer run takes the same steps up to here, so it can go on from this checkpoint.
        self.decay_start: int | None = None
        if settings.schedule == "wsd":
            self.decay_start = math.floor(steps - settings.decay * steps)

    def share(self, step: int) -> float:
        """Return the share of the peak rate. The Trainer also asks for the step after the last."""
        return float(self._shares[step]) if step < len(self._shares) else 0.0

    def logged_rate(self, done: int) -> float:
        """Return the rate of the last of `done` steps, to six significant digits."""
        return float(f"{self._peak * self.share(done - 1):.6g}")

    def digest(self, done: int) -> str:
        """Hash the first `done` rates.

        Two runs that differ only in their schedule are one run for as long as these agree.
        """
        return hashlib.sha256(self._shares[:done].tobytes()).hexdigest()[:32]
