"""What every train stage does around its training: ranks, a memory limit and checkpoints."""

import functools
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kilnline.config.runtime import RUN_VARIABLE, Runtime
from kilnline.core.files import list_files
from kilnline.core.hashes import file_hashes
from kilnline.core.locations import STATE, origin
from kilnline.core.processes import is_rank
from kilnline.engine.checkpoints import Checkpoints, Folders
from kilnline.engine.devices import require_gpu
from kilnline.engine.memory import refusing_excess
from kilnline.engine.ranks import is_main_rank
from kilnline.engine.torchrun import launch_ranks, placed
from kilnline.project.checkpoints import WORKSPACE, note_model, open_checkpoints, training_inputs
from kilnline.project.fingerprint import Fingerprint
from kilnline.project.forcing import request_digest
from kilnline.project.retention import model_id, runs_without_checkpoints, tidy

if TYPE_CHECKING:
    from kilnline.project.stage import Stage

TENSORBOARD = STATE / "tensorboard"


def run_training(stage: "Stage[Any]", train: Callable[[Any, Any, Runtime, Folders], None]) -> None:
    """Call `train` with the `model` and `train` settings, in as many processes as asked for."""
    runtime = placed(stage.runtime)
    paths = stage.paths
    settings = stage.settings.train
    if stage.preset == "gpu":
        require_gpu(runtime.device)
    runtime.require_fit(settings, f"{paths.branch}.train")
    if runtime.ranks > 1 and not is_rank():
        launch_ranks(runtime, ["tasks", paths.branch, "train"])
        return

    name = _run_name(stage)
    opened: list[Path] = []

    @functools.cache
    def inputs() -> Fingerprint:
        return training_inputs(stage.fingerprint, stage.declared)

    def checkpoints(
        phase: str = "train", keys: tuple[str, ...] = ("",), commit: str | None = None
    ) -> Checkpoints:
        stage.require_tracked_code()  # now, and not only when hours of training have passed
        found = open_checkpoints(
            paths.branch,
            inputs(),
            stage.declared,
            name,
            phase,
            keys,
            commit,
            prepare=is_main_rank(),
        )
        opened.append(found.folder)
        missing = []
        if is_main_rank() and found.folder.name.startswith("train-"):
            missing = runs_without_checkpoints(paths.branch, origin(), inputs(), stage.declared)
        events = origin() / TENSORBOARD / paths.branch / f"{name}-{found.folder.name}"
        return replace(
            found,
            missing=tuple(missing),
            events=events if runtime.tensorboard else None,
            reports=paths.reports,
        )

    folders = Folders(paths.tokenizer, paths.tokens, paths.model, paths.reports, checkpoints)
    request = request_digest(inputs(), stage.declared) if is_main_rank() else ""
    with refusing_excess():
        train(stage.settings.model, settings, runtime, folders)
    model = model_id(paths)
    if is_main_rank() and model:
        result = {request: file_hashes(list_files(paths.model), "md5", linked=True)}
        # A named run has more stages to pass before it is kept, and only then owns checkpoints.
        waiting = [name] if RUN_VARIABLE in os.environ else []
        for folder in opened:
            note_model(folder, model, result, waiting)
        tidy(origin(), paths.branch)


def _run_name(stage: "Stage[Any]") -> str:
    """`dvc exp run --temp` and `--queue` train in a copy of the project."""
    is_copy = stage.paths.root.resolve() != origin().resolve()
    return os.environ.get(RUN_VARIABLE, "experiment" if is_copy else WORKSPACE)
