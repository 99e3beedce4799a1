"""Proves a device: each branch works on it as on the CPU, and the gpu presets keep it busy.

Anything but a CUDA card does the same work at a tiny size.
"""

import functools
import statistics
import tempfile
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from kilnline.bench.gpu_speed import MEASURES, free_memory
from kilnline.bench.inputs import Inputs
from kilnline.bench.projects import Project
from kilnline.bench.rows import Row, failed_row
from kilnline.engine.precision import compute_type, type_name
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
FULL = {
    "physics": "data.train_per_type=200 data.val_per_type=2",
    "text": "",
    "mae": "data.places=300",
}
# Each takes a path on a GPU that the default takes nowhere.
VARIANTS = {
    **{name: f"model.architecture={name}" for name in ("moe", "mamba", "gru", "conv")},
    "float16": "train.precision=float16",
}
# Rounding differs between devices, and where a word is sampled or picked it can tip the choice.
_AGREEMENT = 0.99
_AGENTS_AGREEMENT = 0.95


def prove(inputs: Inputs) -> Iterator[Row]:
    """A part that fails is reported, and the others still run: a rented card's time is short."""
    with tempfile.TemporaryDirectory() as folder:

        @functools.cache
        def prepared(branch: str, is_full: bool) -> Project:
            name = f"{branch}-full" if is_full else branch
            root = Path(folder).resolve() / name / "data"
            return Project.prepared(root, branch, *overrides(branch, is_full))

        for part in inputs.gpu_parts:
            try:
                free_memory(inputs.device)
                yield from _run_part(part, prepared, inputs.device)
            except Exception as error:
                traceback.print_exc()
                reason = f"{type(error).__name__}: {error}".partition("\n")[0]
                yield failed_row(f"gpu:{part}", reason)


def _run_part(
    part: str, prepared: Callable[[str, bool], Project], device: torch.device
) -> Iterator[Row]:
    """`prepared` gives a project with its data ready. Parts share it, so none may change it."""
    if part in BRIEF:
        return _lifecycle(prepared(part, False), device)
    if part in VARIANTS:
        return _variant(part, prepared("text", False), device)
    measure, branch = MEASURES[part.removeprefix("speed:")]
    return measure(prepared(branch, device.type == "cuda"), device)


def overrides(branch: str, is_full: bool) -> list[str]:
    """Return the params of a speed run on a card if `is_full`, or else those of a brief run."""
    preset = "gpu" if is_full else "smoke"
    changes = FULL[branch] if is_full else f"{BRIEF[branch]} train.steps={STEPS}"
    return [f"preset={preset}", *(f"{branch}.{change}" for change in changes.split())]


def _lifecycle(data: Project, device: torch.device) -> Iterator[Row]:
    """Train, kill, resume, score and export on the device, beside an unbroken run on the CPU."""
    branch = data.branch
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
