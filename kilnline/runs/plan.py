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

from kilnline.config.runtime import Runtime
from kilnline.config.schema import value_at
from kilnline.core.errors import KilnlineError
from kilnline.core.files import read_json
from kilnline.core.plugins import is_plugin
from kilnline.core.processes import available_cores
from kilnline.core.yaml_files import read_yaml
from kilnline.engine.history import TRAINING, TRAINING_FILE
from kilnline.lm.sizing import SECONDS_WORTH_COMPILING, sized_for
from kilnline.project.estimates import expected_cost
from kilnline.project.layout import Layout
from kilnline.project.params import Params, is_chosen, load_params
from kilnline.runs.executor import Log, Scheduler
from kilnline.runs.records import free_name
from kilnline.runs.request import Request, check
from kilnline.runs.run import prepare
from kilnline.tokens.packed import TokenFile

_LENGTHS = ("steps", "epochs", "tokens")
_SHAPE_KEYS = ("size", "hidden", "mlp", "layers", "heads", "options", "checkpoint")
_GUESSED_FLOPS = {"core": 3e10, "gpu": 3e13}  # a second; they only size the first probe
_MOST_PROBES, _FEWEST_STEPS = 3, 8
_LONGEST = 60 * 24 * 30  # minutes


@dataclass(frozen=True)
class _Speed:
    steps: float  # a second
    flops: float  # a second
    corpus_tokens: float


def with_plan(
    root: Path, request: Request, minutes: float, scheduler: Scheduler, log: Log
) -> Request:
    """The branches share the time equally."""
    if not 0 < minutes <= _LONGEST:
        raise KilnlineError(f"--minutes: found {minutes:g}. Give a number above 0, to {_LONGEST}.")
    check(root, request)
    params, stored = load_params(root, request.overrides), read_yaml(root / "params.yaml")
    for key in (f"{branch}.train.{name}" for branch in params.branches for name in _LENGTHS):
        if is_chosen(params.raw, key) and value_at(params.raw, key) != value_at(stored, key):
            raise KilnlineError(f"--minutes chooses the length, and so does {key}. Give only one.")
    seconds, planned = 60 * minutes / len(params.branches), []
    for branch in params.branches:
        planner = _Planner(root, request, params, branch, seconds, scheduler, log)
        planned += planner.overrides()
    log(f"plan: {' '.join(f'--set {override}' for override in planned)}")
    return replace(request, overrides=(*request.overrides, *planned))


@dataclass(frozen=True)
class _Planner:
    root: Path
    request: Request
    params: Params
    branch: str
    seconds: float
    scheduler: Scheduler
    log: Log

    def overrides(self) -> list[str]:
        """A model's size changes its speed, which may in turn call for another size."""
        is_gpu = self.params.preset == "gpu" and self.params.runtime.device != "cpu"
        guess = _GUESSED_FLOPS["gpu"] if is_gpu else _GUESSED_FLOPS["core"] * available_cores()
        speed = _Speed(0, guess, math.inf)
        tried: dict[tuple[str, ...], _Speed] = {}
        while (choice := self._choice(speed)) not in tried and len(tried) < _MOST_PROBES:
            speed = tried[choice] = self._probe(choice, speed.flops)
        choice = choice if choice in tried else list(tried)[-1]
        steps = max(1, round(float(f"{tried[choice].steps * self.seconds:.2g}")))
        return [*choice, *self._length(steps)]

    def _choice(self, speed: _Speed) -> tuple[str, ...]:
        """Only a language model's shape is chosen, and only if the user has chosen none of it."""
        branch, settings, runtime = self.branch, self._settings(), self.params.runtime
        if branch not in ("text", "physics") or is_plugin(settings.model.architecture):
            return ()
        if any(is_chosen(self.params.raw, f"{branch}.model.{key}") for key in _SHAPE_KEYS):
            return ()
        sized = sized_for(
            settings.model.architecture, speed.flops * self.seconds, speed.corpus_tokens
        )
        values = {f"model.{key}": size for key, size in sized.shape._asdict().items()}
        # Named, since a chosen number of heads would void the preset's architecture.
        values["model.architecture"] = settings.model.architecture
        if branch == "text":  # the codec fixes a scene's words and the length of its rows
            key = f"{branch}.tokenize.block_size"
            block = settings.tokenize.block_size if is_chosen(self.params.raw, key) else sized.block
            pieces = runtime.processes * runtime.nodes * settings.train.accumulation
            values["tokenize.block_size"] = block
            values["train.batch_size"] = pieces * math.ceil(sized.batch_tokens / block / pieces)
            values |= {} if settings.tokenizer.file else {"tokenizer.vocab_size": sized.vocab_size}
        if settings.model.architecture in ("llama", "conv"):  # so that probes match the run
            values["train.compile"] = str(self.seconds >= SECONDS_WORTH_COMPILING).lower()
        keys = {f"{branch}.{key}": value for key, value in values.items()}
        return tuple(f"{key}={keys[key]}" for key in keys if not is_chosen(self.params.raw, key))

    def _length(self, steps: int) -> list[str]:
        keys = [f"{self.branch}.train.{name}" for name in _LENGTHS]
        voided = [f"{key}=auto" for key in keys[1:] if is_chosen(self.params.raw, key)]
        return [f"{keys[0]}={steps}", *voided]

    def _settings(self, *overrides: str) -> Any:
        return load_params(self.root, [*self.request.overrides, *overrides]).branches[self.branch]

    def _probe(self, choice: tuple[str, ...], flops: float) -> _Speed:
        branch, settings, steps = self.branch, self._settings(*choice), _FEWEST_STEPS
        if cost := expected_cost(branch, settings, 4):
            work = flops * min(max(0.03 * self.seconds, 2), 15)
            steps = max(steps, round(work / (cost.row_flops * settings.train.batch_size)))
        self.log(f"plan: timing {steps} steps of {branch}")
        own = (
            *self._length(steps),
            f"{branch}.train.seed={_machine(self.params.runtime)}",
            f"{branch}.train.validations=1",
            "runtime.tensorboard=false",
        )
        overrides = (*self.request.overrides, *choice, *own)
        request = Request(free_name(self.root), overrides, f"train@{branch}")
        with prepare(self.root, request, self.log) as run:
            kept = run.execute(self.scheduler)
        try:
            return _speed_of(Layout(kept, branch), is_text=branch == "text")
        finally:
            shutil.rmtree(kept)


def _speed_of(paths: Layout, *, is_text: bool) -> _Speed:
    training = TRAINING.read(paths.model / TRAINING_FILE)
    speed = read_json(paths.reports / "speed.json")
    runs = (speed["steady_tokens_per_second"] or speed["tokens_per_second"]) / training["tokens"]
    corpus = len(TokenFile(paths.tokens, "train").tokens) if is_text else math.inf
    return _Speed(runs * training["steps"], runs * training["flops"], corpus)


def _machine(runtime: Runtime) -> int:
    """A seed for the probes, so that a shared cache never answers with another machine's speed."""
    variables = [os.environ.get(name) for name in ("OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES")]
    ranks = (runtime.device, runtime.processes, runtime.nodes, runtime.parallelism)
    return zlib.crc32(repr((platform.node(), available_cores(), variables, ranks)).encode()) >> 1
