"""Timing contenders in turn, so that a machine's changing mood hits all of them alike."""

import itertools
import time
from collections.abc import Callable, Mapping

import torch

from kilnline.engine.learner import Learner
from kilnline.engine.objective import Objective
from kilnline.engine.ranks import Ranks
from kilnline.engine.settings import TrainSettings

ROUNDS = 11
Burst = Callable[[], float]  # does some work, and returns its rate


def now(device: torch.device) -> float:
    """Return the time, once the device has finished its work."""
    if device.type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter()


def burst(
    work: Callable[[], object], amount: float, device: torch.device, repeats: int = 1
) -> Burst:
    """Return a burst that times `work`, each call of which does `amount` of the rate's unit."""

    def run() -> float:
        start = now(device)
        for _ in range(repeats):
            work()
        return amount * repeats / (now(device) - start)

    return run


def burst_steps(device: torch.device) -> int:
    return 3 if device.type == "cpu" else 20


def training_burst(objective: Objective, settings: TrainSettings, device: torch.device) -> Burst:
    """Return a burst of whole optimiser steps, whose rate is in tokens a second."""
    learner = Learner(objective, settings, Ranks(0, 1, device))
    steps = itertools.count()
    return burst(
        lambda: learner.step(next(steps)), learner.tokens_per_step, device, burst_steps(device)
    )


def alternate(bursts: Mapping[str, Burst], rounds: int = ROUNDS) -> dict[str, list[float]]:
    """Run the bursts in turn, and return each one's rates. A first round warms up and compiles."""
    rates: dict[str, list[float]] = {name: [] for name in bursts}
    for _ in range(rounds + 1):
        for name, run in bursts.items():
            rates[name].append(run())
    return {name: measured[1:] for name, measured in rates.items()}
