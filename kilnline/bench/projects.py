"""Throwaway projects whose real stages run on a bare machine: no DVC, simulator or download."""

import contextlib
import os
import shutil
import subprocess
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kilnline.branches.physics.data.scene import JOINT, SEGMENT_RADIUS, SHAPE, Scene, disc, segment
from kilnline.branches.physics.data.settings import SCORED_FRAMES
from kilnline.branches.physics.data.store import SCENES, SplitWriter, pack_scene
from kilnline.config.layers import with_overrides
from kilnline.core.code import INSTALLED
from kilnline.core.errors import KilnlineError
from kilnline.core.files import atomic_folder, read_json, write_text
from kilnline.core.formats import write_manifest
from kilnline.core.yaml_files import read_yaml, write_yaml
from kilnline.engine.checkpoints import FINISHED, step_of
from kilnline.engine.history import TRAINING, TRAINING_FILE
from kilnline.project.checkpoints import CHECKPOINTS
from kilnline.project.installation import templates
from kilnline.project.layout import Layout
from kilnline.project.params import load_params
from kilnline.project.stage import run_stage

_GRAVITY = -981.0
_TIMESTEP = 1 / 60
_FLOOR = 50.0


@dataclass(frozen=True)
class Project:
    root: Path
    branch: str

    @classmethod
    def created(cls, root: Path, branch: str, *overrides: str) -> "Project":
        """Write a new project with this branch alone. Overrides are `KEY=VALUE`."""
        for name, source in templates().items():
            if name.endswith(".yaml"):
                write_text(root / name, source.read_text("utf-8"))
        project = cls(root, branch)
        project.set(f"branches=[{branch}]", "runtime.progress=false", *overrides)
        return project

    @classmethod
    def prepared(cls, root: Path, branch: str, *overrides: str) -> "Project":
        """Write a new project, and run the stages that come before training."""
        project = cls.created(root, branch, "runtime.workers=1", *overrides)
        if branch == "physics":
            _write_bounces(project.paths.dataset, project.settings.data)
        else:
            project.run("ingest")
        project.run("tokenizer", "tokenize")
        return project

    @property
    def paths(self) -> Layout:
        return Layout(self.root, self.branch)

    @property
    def settings(self) -> Any:
        return load_params(self.root).branches[self.branch].settings

    def set(self, *overrides: str) -> None:
        file = self.root / "params.yaml"
        write_yaml(file, with_overrides(read_yaml(file), overrides))

    def copy(self, name: str, *overrides: str) -> "Project":
        """Checkpoints do not know their device, so runs that are compared must not share them."""
        other = Project(shutil.copytree(self.root, self.root.with_name(name)), self.branch)
        other.set(*overrides)
        return other

    def run(self, *stages: str) -> None:
        for name in stages:
            with contextlib.chdir(self.root):
                run_stage(self.root, self.branch, name)

    def start(self, stage: str) -> "subprocess.Popen[bytes]":
        """Start a stage in a new process, as DVC does. What it prints goes to stderr."""
        command = [sys.executable, "-m", "tasks", self.branch, stage]
        path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(INSTALLED)]))
        variables = os.environ | {"PYTHONPATH": path}  # a checkout need not be installed
        return subprocess.Popen(command, cwd=self.root, env=variables, stdout=2)

    def kill_training(self, step: int) -> int:
        """Train in another process, until a checkpoint has reached `step`. Return where it is."""
        with self.start("train") as process:
            try:
                while process.poll() is None and self._newest_step() < step:
                    time.sleep(0.005)
            finally:
                process.kill()
        if any(self._checkpoints(FINISHED)):
            raise KilnlineError("training ended before it could be killed. Run again.")
        if self._newest_step() < step:
            raise KilnlineError(f"training failed with status {process.returncode}; see above.")
        return self._newest_step()

    def _checkpoints(self, pattern: str) -> list[Path]:
        return list((self.root / CHECKPOINTS / self.branch).glob(f"train-*/{pattern}"))

    def _newest_step(self) -> int:
        return max(map(step_of, self._checkpoints("[0-9]*.safetensors")), default=0)

    def training(self) -> dict[str, Any]:
        """Return what the train stage recorded, with its speed."""
        speed = read_json(self.paths.reports / "speed.json")
        return TRAINING.read(self.paths.model / TRAINING_FILE) | speed


def _write_bounces(dataset: Path, settings: Any) -> None:
    """Stand in for ingest, whose simulator a bare machine lacks."""
    rng = np.random.default_rng(settings.seed)
    counts = {}
    sizes = {"train": settings.train_per_type, "val": settings.val_per_type}
    with atomic_folder(dataset) as folder:
        for split, size in sizes.items():
            writer = SplitWriter(folder, split)
            for _ in range(size):
                writer.add(pack_scene(_bounces(rng)))
            writer.write_index(settings.seed)
            counts[split] = writer.counts()
        origin = {"source": "builtin", "description": "Discs that bounce on a floor."}
        left_out: dict[str, Any] = {"duplicates_dropped": {}, "skipped": [], "notes": {}}
        write_manifest(folder, SCENES, params=asdict(settings), counts=counts, **origin, **left_out)


def _bounces(rng: np.random.Generator, count: int = 4) -> Scene:
    """Discs too far apart to meet, whose motion therefore needs no simulator."""
    radii = rng.uniform(8, 20, count)
    elasticity = rng.uniform(0.3, 0.9, count)
    state = np.zeros((count, 6))  # x, y and the angle, then their velocities
    state[:, 0] = 100 + 200 * np.arange(count)
    state[:, 1] = rng.uniform(100, 400, count)
    state[:, 3:5] = rng.uniform(-40, 40, (count, 2))
    discs = [disc(tuple(state[at, :2]), radii[at], (1, 0, elasticity[at])) for at in range(count)]
    states = []
    for _ in range(SCORED_FRAMES):
        state[:, :2] += state[:, 3:5] * _TIMESTEP
        lands = (state[:, 1] < _FLOOR + SEGMENT_RADIUS + radii) & (state[:, 4] < 0)
        state[:, 4] = np.where(lands, -elasticity * state[:, 4], state[:, 4] + _GRAVITY * _TIMESTEP)
        states.append(state.copy())
    floor = np.array([segment((0, _FLOOR), (800, _FLOOR), 0, 1)], SHAPE)
    bodies = np.array(discs, SHAPE)
    joints = np.empty(0, JOINT)
    return Scene("bounces", (0, _GRAVITY), _TIMESTEP, bodies, floor, joints, np.array(states))
