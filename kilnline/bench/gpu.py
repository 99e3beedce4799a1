"""Proves a device: each branch works on it as on the CPU, and the gpu presets keep it busy.

Anything but a CUDA card does the same work at a tiny size.
"""

import gc
import math
import statistics
import tempfile
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from kilnline.bench.inputs import Inputs
from kilnline.bench.peer import steady_trainer_rate
from kilnline.bench.projects import Project
from kilnline.bench.rows import Row, failed_row, rate_row
from kilnline.bench.stalls import checkpoint_row
from kilnline.core.errors import KilnlineError
from kilnline.engine.peak import peak_flops
from kilnline.engine.precision import compute_type, type_name
from kilnline.project.branch import Branch
from kilnline.project.estimates import expected_cost
from kilnline.project.params import load_params
from kilnline.scoring.evaluation import read_evaluation

STEPS = 24
# The smoke presets, cut shorter still.
BRIEF = {
    "physics": "data.train_per_type=24 data.val_per_type=2 train.batch_size=16",
    "text": "data.max_documents=300 tokenize.block_size=64 model.hidden=64 model.mlp=128 "
    "evaluate.sample_tokens=8",
    "mae": "data.places=20 train.batch_size=8 evaluate.pictures=0",
    "agent": "data.held_out_cases=20 data.warm_cases=100 train.batch_size=4 train.warm_steps=20 "
    "train.lr=0.0005 train.validation_cases=8 evaluate.unconstrained_cases=2",
}
# The gpu presets, on little data.
FULL = {"text": "train.validations=1", "mae": "data.places=300 train.validations=1"}
# Each takes a path on a GPU that the default takes nowhere.
VARIANTS = {
    **{name: f"model.architecture={name}" for name in ("moe", "mamba", "gru", "conv")},
    "float16": "train.precision=float16",
}
_TIMED_SECONDS = 12
_ASSUMED_SHARES_OF_PEAK = {"text": 0.45, "mae": 0.35}  # only to choose how many steps to time
# Rounding differs between devices, and where a word is sampled or picked it can tip the choice.
_AGREEMENT = 0.99
_AGENTS_AGREEMENT = 0.95


def prove(inputs: Inputs) -> Iterator[Row]:
    """A part that fails is reported, and the others still run: a rented card's time is short."""
    parts: dict[str, Callable[..., Iterator[Row]]] = {
        **{branch: partial(_lifecycle, branch) for branch in BRIEF},
        **{f"speed:{branch}": partial(_speed, branch) for branch in FULL},
    }
    for name, part in parts.items():
        with tempfile.TemporaryDirectory() as folder:
            yield from _or_failure(name, part(Path(folder).resolve() / "data", inputs.device))


def _or_failure(name: str, rows: Iterator[Row]) -> Iterator[Row]:
    try:
        yield from rows
    except Exception as error:
        traceback.print_exc()
        yield failed_row(f"gpu:{name}", f"{type(error).__name__}: {error}".partition("\n")[0])


def overrides(branch: str, is_full: bool) -> list[str]:
    """Return the params of a speed run on a card if `is_full`, or else those of a brief run."""
    preset = "gpu" if is_full else "smoke"
    changes = FULL[branch] if is_full else f"{BRIEF[branch]} train.steps={STEPS}"
    return [f"preset={preset}", *(f"{branch}.{change}" for change in changes.split())]


def _lifecycle(branch: str, root: Path, device: torch.device) -> Iterator[Row]:
    """Train, kill, resume, score and export on the device, beside an unbroken run on the CPU."""
    data = Project.prepared(root, branch, *overrides(branch, is_full=False))
    project = data.copy("device", f"runtime.device={device.type}", "runtime.checkpoint_seconds=0")
    # Some presets fix float32, which would prove less.
    project.set(f"{branch}.train.precision={type_name(compute_type(None, device))}")
    killed_at = project.kill_training(STEPS // 8)
    project.run("train", "evaluate", "export")
    yield _beside_cpu(branch, project, data.copy("cpu"), f", killed at step {killed_at}")
    headline = read_evaluation(project.paths.export).headline
    project.set("runtime.device=cpu")
    project.run("evaluate")
    on_cpu = read_evaluation(project.paths.evaluation).headline.value
    assert headline.value is not None and on_cpu is not None, "no baseline is exact on builtin data"
    note = "beside the same weights on the CPU"
    yield _agreement(f"gpu:{branch}:score", headline.name, headline.value, on_cpu, _AGREEMENT, note)
    if branch == "text":
        for name in VARIANTS:
            yield from _or_failure(name, _variant(name, data, device))


def _variant(name: str, data: Project, device: torch.device) -> Iterator[Row]:
    change = f"text.{VARIANTS[name]}"
    project = data.copy(name, f"runtime.device={device.type}", change)
    project.run("train", "evaluate")
    yield _beside_cpu(name, project, data.copy(f"{name}-cpu", change))


def _beside_cpu(name: str, project: Project, reference: Project, note: str = "") -> Row:
    reference.set("runtime.device=cpu", f"{project.branch}.train.precision=float32")
    reference.run("train")
    key = "loss"
    least = _AGREEMENT
    if name == "agent":  # its loss is its reward, which is too noisy to compare in so few episodes
        key = "entropy"
        least = _AGENTS_AGREEMENT
    training = project.training()
    ours = statistics.fmean(entry[key] for entry in training["train"])
    peer = statistics.fmean(entry[key] for entry in reference.training()["train"])
    note = f"{training['precision']}{note}; beside float32 on the CPU"
    return _agreement(f"gpu:{name}:training", f"mean {key}", ours, peer, least, note)


def _agreement(name: str, unit: str, ours: float, peer: float, least: float, note: str) -> Row:
    """Return a check whose ratio is 1 where the two figures are equal, and less as they differ."""
    ratio = 1 - abs(ours - peer) / max(abs(ours), abs(peer), 1e-9)
    return Row(name, unit, ours, peer, ratio, note, least_ratio=least)


def _speed(branch: str, root: Path, device: torch.device) -> Iterator[Row]:
    is_full = device.type == "cuda"
    dtype = compute_type(None, device)
    project = Project.prepared(root, branch, *overrides(branch, is_full))
    _free_memory()
    peak, source = peak_flops(device, dtype)
    described = load_params(project.root).branches[branch]
    steps = steps_to_time(described, peak) if is_full else STEPS // 4
    project.set(f"runtime.device={device.type}", f"{branch}.train.steps={steps}")
    # So short a run would not compile by itself, and one checkpoint would weigh too much in it.
    project.set(f"{branch}.train.compile={is_full}", "runtime.checkpoint_seconds=3600")
    project.run("train")
    found = project.training()
    settings = project.settings
    rate = found["steady_tokens_per_second"]
    achieved = rate * found["flops"] / found["tokens"]
    what = f"size {settings.model.size}, {found['precision']}, {rate:,} tokens/s; {source} peak"
    yield rate_row(f"gpu:{branch}:peak", "GFLOP/s", [achieved / 1e9], [peak / 1e9], what)
    if branch == "text":
        inputs = (settings, project.paths.tokenizer, project.paths.tokens, device)
        _free_memory()
        peer, what = steady_trainer_rate(*inputs)
        yield rate_row("gpu:text:trainer", "tokens/s", [rate], [peer], what)
        _free_memory()
        yield checkpoint_row("gpu:text:checkpoints", *inputs)


def _free_memory() -> None:
    """Release what the last contender held, since each sizes its micro-batches by what is free."""
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()


def steps_to_time(branch: Branch[Any], peak: float) -> int:
    """Return about as many steps as a card of that peak takes in the time that there is."""
    cost = expected_cost(branch, 2)
    if cost is None:
        raise KilnlineError(f"presets/{branch.name}.yaml: the gpu model's size is unknown.")
    work = _TIMED_SECONDS * _ASSUMED_SHARES_OF_PEAK[branch.name] * peak
    return max(5, math.ceil(work / (cost.row_flops * branch.settings.train.batch_size)))
