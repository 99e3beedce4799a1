"""What keeps a device waiting: checkpoints, and building batches."""

import itertools
import statistics
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from kilnline.bench.inputs import TEXT_BLOCK, Inputs
from kilnline.bench.projects import Project
from kilnline.bench.rows import Row, rate_row
from kilnline.bench.timing import now
from kilnline.branches.mae.data.chips import Chips
from kilnline.branches.mae.training import MaskedObjective
from kilnline.branches.mae.weights import build_model as build_mae
from kilnline.config.runtime import Runtime
from kilnline.engine.checkpoints import Checkpoints
from kilnline.engine.feeder import Feeder
from kilnline.engine.learner import Learner
from kilnline.engine.ranks import Ranks
from kilnline.engine.snapshots import Writer
from kilnline.lm.models import build_model
from kilnline.lm.objective import LanguageObjective
from kilnline.tokens.bpe import load_tokenizer

_ROUNDS = 3
_STEP_SECONDS = 0.03  # about what an H100 should need for a step of the MAE's gpu preset


def of_gpu_presets(inputs: Inputs) -> Iterator[Row]:
    """Measure the stalls at the gpu presets' sizes, whatever the device."""
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder).resolve()
        short_rows = f"text.tokenize.block_size={TEXT_BLOCK}"  # so that a CPU's steps are short
        text = Project.prepared(root / "text", "text", "preset=gpu", short_rows)
        folders = (text.paths.tokenizer, text.paths.tokens)
        yield checkpoint_row("checkpoints", text.settings, *folders, inputs.device)
        yield _batch_row(Project.prepared(root / "mae", "mae", "preset=gpu", "mae.data.places=300"))


def checkpoint_row(
    name: str, settings: Any, tokenizer: Path, tokens: Path, device: torch.device
) -> Row:
    """Time the steps taken while a checkpoint is written, beside as many steps without one."""
    train = replace(settings.train, batch_size=64 if device.type == "cuda" else 2, compile=False)
    model = build_model(settings.model, load_tokenizer(tokenizer), settings.tokenize.block_size, 0)
    ranks = Ranks(0, 1, device)
    steps = itertools.count()
    learner = Learner(LanguageObjective(model, tokens, train), train, ranks)

    def step() -> float:
        start = now(device)
        learner.step(next(steps) % learner.steps)
        return now(device) - start

    step()
    pauses = []
    lost_seconds = []
    with tempfile.TemporaryDirectory() as folder:
        writer = Writer(Checkpoints(Path(folder)), ranks)
        for turn in range(_ROUNDS + 1):
            start = now(device)
            writer.save(turn, learner.state()[0], {}, ())
            pauses.append(now(device) - start)
            slowed = []
            while writer.is_busy:
                slowed.append(step())
            writer.wait()
            lost = pauses[-1]
            for seconds in slowed:
                undisturbed = step()
                lost += seconds - undisturbed
            lost_seconds.append(lost)
        size = max(file.stat().st_size for file in Path(folder).iterdir())
    interval = Runtime().checkpoint_seconds
    # The first round makes the snapshot's buffers, which the others use again.
    kept = [interval - lost for lost in lost_seconds[1:]]
    note = f"{size / 2**30:.2f} GiB; training pauses for {statistics.median(pauses[1:]):.2f} s"
    unit = f"seconds of {interval:g} that train"
    return rate_row(name, unit, kept, [interval], note)


def _batch_row(project: Project) -> Row:
    """Time the wait for the MAE's batches, sleeping through each step as if a card worked."""
    settings = project.settings
    tokens = project.paths.tokens
    device = torch.device("meta")
    with device:
        model = build_mae(settings.model, Chips(tokens, "train").geometry, 0)
    feeder = Feeder(MaskedObjective(model, tokens, settings.train), device, settings.train.steps)
    waits = []
    for step in range(60):
        start = time.perf_counter()
        feeder.batches(step, [range(settings.train.batch_size)])
        waits.append(1000 * (time.perf_counter() - start))
        time.sleep(_STEP_SECONDS)
    wait = statistics.fmean(waits[10:])  # the first ones warm up
    step_time = 1000 * _STEP_SECONDS
    note = f"the training thread's mean wait for {settings.train.batch_size} windows, beside a step"
    return Row("mae-batch", "ms", wait, step_time, step_time / wait, note)
