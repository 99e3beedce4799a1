"""`kilnline run --minutes`: overrides under which training takes about a given time.

Speeds come from probes: short runs of the real train stage. They are cached like any run, so the
same request on the same machine gets the same plan.
"""

import math
import os
import platform
import shutil
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kilnline.config.layers import is_chosen
from kilnline.config.runtime import Runtime
from kilnline.config.schema import spelt, value_at
from kilnline.core.errors import KilnlineError
from kilnline.core.files import read_json
from kilnline.core.processes import available_cores
from kilnline.core.yaml_files import read_yaml
from kilnline.engine.history import TRAINING, TRAINING_FILE
from kilnline.project.branch import Branch, Budget
from kilnline.project.estimates import expected_cost
from kilnline.project.layout import Layout
from kilnline.project.params import Params, load_params
from kilnline.runs.executor import Log, Scheduler
from kilnline.runs.records import free_name
from kilnline.runs.request import Request, check
from kilnline.runs.run import prepare

_LENGTH_KEYS = ("train.steps", "train.epochs", "train.tokens")
# FLOPs a second. These guesses only size the first probe.
_CORE_SPEED = 3e10
_GPU_SPEED = 3e13
_MOST_PROBES = 3
_FEWEST_PROBE_STEPS = 8
_MOST_MINUTES = 60 * 24 * 30

Overrides = tuple[str, ...]


@dataclass(frozen=True)
class _Speed:
    steps: float  # a second
    flops: float  # a second
    corpus_tokens: float


def with_plan(
    root: Path, request: Request, minutes: float, scheduler: Scheduler, log: Log
) -> Request:
    """Add the overrides that fill this time, which the branches share equally."""
    if not 0 < minutes <= _MOST_MINUTES:
        raise KilnlineError(
            f"--minutes: found {minutes:g}. Give a number above 0, to {_MOST_MINUTES}."
        )
    check(root, request)
    params = load_params(root, request.overrides)
    _refuse_overridden_length(params, read_yaml(root / "params.yaml"))
    seconds = 60 * minutes / len(params.branches)
    planned: list[str] = []
    for branch in params.branches.values():
        # A branch that starts from another is timed with the model that was planned for that one.
        so_far = replace(request, overrides=(*request.overrides, *planned))
        own = so_far if branch.after else request
        planned += _Planner(root, own, params, branch, seconds, scheduler, log).overrides()
    log(f"plan: {' '.join(f'--set {override}' for override in planned)}")
    return replace(request, overrides=(*request.overrides, *planned))


def _refuse_overridden_length(params: Params, stored: Any) -> None:
    for name in params.branches:
        for key in (f"{name}.{length}" for length in _LENGTH_KEYS):
            if is_chosen(params.raw, key) and value_at(params.raw, key) != value_at(stored, key):
                raise KilnlineError(
                    f"--minutes chooses the length, and so does {key}. Give only one."
                )


@dataclass(frozen=True)
class _Planner:
    root: Path
    request: Request
    params: Params
    branch: Branch[Any]
    seconds: float
    scheduler: Scheduler
    log: Log

    def overrides(self) -> list[str]:
        """Probe until the size settles, since each size's speed may call for another size."""
        size = self._size(self._guessed_speed())
        speed = self._probe(size, self._guessed_speed())
        measured = {size: speed}
        while self._size(speed) not in measured and len(measured) < _MOST_PROBES:
            size = self._size(speed)
            speed = self._probe(size, speed)
            measured[size] = speed
        if self._size(speed) in measured:
            size = self._size(speed)
        steps = float(f"{measured[size].steps * self.seconds:.2g}")
        return [*size, *self._length(max(1, round(steps)))]

    def _guessed_speed(self) -> _Speed:
        is_gpu = self.params.preset == "gpu" and self.params.runtime.device != "cpu"
        return _Speed(0, _GPU_SPEED if is_gpu else _CORE_SPEED * available_cores(), math.inf)

    def _size(self, speed: _Speed) -> Overrides:
        """Ask the kind what suits this speed, and leave the keys that the user has chosen."""
        branch = self.branch
        if branch.kind.sized_for is None:
            return ()
        flops = speed.flops * self.seconds
        budget = Budget(self.seconds, flops, speed.corpus_tokens, self.params.runtime.ranks)
        values = branch.kind.sized_for(branch, budget)
        free = [key for key in values if not branch.is_chosen(key)]
        return tuple(f"{branch.name}.{key}={spelt(values[key])}" for key in free)

    def _length(self, steps: int) -> list[str]:
        name = self.branch.name
        others = [key for key in _LENGTH_KEYS[1:] if self.branch.is_chosen(key)]
        return [f"{name}.train.steps={steps}", *(f"{name}.{key}=auto" for key in others)]

    def _probe(self, size: Overrides, expected: _Speed) -> _Speed:
        name = self.branch.name
        overrides = (*self.request.overrides, *size)
        steps = self._probe_steps(load_params(self.root, overrides).branches[name], expected)
        self.log(f"plan: timing {steps} steps of {name}")
        overrides += (
            *self._length(steps),
            f"{name}.train.seed={_machine_seed(self.params.runtime)}",
            f"{name}.train.validations=1",
            "runtime.tensorboard=false",
        )
        request = Request(free_name(self.root), overrides, f"train@{name}")
        with prepare(self.root, request, self.log) as run:
            kept = run.execute(self.scheduler)
        try:
            return self._speed_of(Layout(kept, name))
        finally:
            shutil.rmtree(kept)

    def _probe_steps(self, sized: Branch[Any], expected: _Speed) -> int:
        cost = expected_cost(sized, number_bytes=4)
        if cost is None:
            return _FEWEST_PROBE_STEPS
        seconds = min(max(0.03 * self.seconds, 2), 15)
        step_flops = cost.row_flops * sized.settings.train.batch_size
        return max(_FEWEST_PROBE_STEPS, round(expected.flops * seconds / step_flops))

    def _speed_of(self, probe: Layout) -> _Speed:
        training = TRAINING.read(probe.model / TRAINING_FILE)
        speed = read_json(probe.reports / "speed.json")
        tokens_per_second = speed["steady_tokens_per_second"] or speed["tokens_per_second"]
        seconds = training["tokens"] / tokens_per_second
        count_tokens = self.branch.kind.corpus_tokens
        corpus_tokens = count_tokens(probe) if count_tokens else math.inf
        return _Speed(training["steps"] / seconds, training["flops"] / seconds, corpus_tokens)


def _machine_seed(runtime: Runtime) -> int:
    """A seed for the probes, so that a shared cache never answers with another machine's speed."""
    variables = [os.environ.get(name) for name in ("OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES")]
    ranks = (runtime.device, runtime.processes, runtime.nodes, runtime.parallelism)
    machine = (platform.node(), available_cores(), variables, ranks)
    return zlib.crc32(repr(machine).encode()) >> 1
