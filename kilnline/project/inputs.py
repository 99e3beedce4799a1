"""What a stage reads must be sound when it starts, and the same when it ends."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kilnline.config.schema import value_at
from kilnline.core.errors import KilnlineError, listed
from kilnline.core.files import list_files
from kilnline.core.yaml_files import read_yaml
from kilnline.project.cache import cache_folder, locked_outputs, recache, repair_objects


@dataclass(frozen=True)
class Declared:
    """A stage's `deps` and `params` in dvc.yaml."""

    root: Path
    deps: tuple[str, ...]
    params: tuple[tuple[str, str], ...]  # (file, dotted key)

    def state(self) -> dict[str, Any]:
        """A cheap signature of every input, by name."""
        state: dict[str, Any] = {}
        for dep in self.deps:
            for file in filter(Path.exists, list_files(self.root / dep)):
                status = file.stat()
                state[os.path.relpath(file, self.root)] = (status.st_size, status.st_mtime_ns)
        for file_name, key in self.params:
            state[f"{file_name}: {key}"] = value_at(read_yaml(self.root / file_name), key)
        return state


def declared_inputs(root: Path, stage: str, branch: str, preset: str) -> Declared:
    stages = read_yaml(root / "dvc.yaml")["stages"]
    if stage not in stages:
        raise KilnlineError(f"dvc.yaml has no stage {stage!r}. Choose from {', '.join(stages)}.")
    definition = stages[stage].get("do", stages[stage])

    def filled(text: str) -> str:
        return text.replace("${item}", branch).replace("${preset}", preset)

    params = []
    for entry in definition.get("params", []):
        by_file = entry if isinstance(entry, dict) else {"params.yaml": [entry]}
        for file, keys in by_file.items():
            if file.endswith((".yaml", ".yml", ".json")):
                params += [(filled(file), filled(key)) for key in keys or ()]
    return Declared(root, tuple(map(filled, definition.get("deps", []))), tuple(params))


@contextmanager
def unchanged(
    state: Callable[[], dict[str, Any]], before: dict[str, Any] | None = None
) -> Iterator[None]:
    """Refuse a result whose inputs changed while it was made.

    DVC hashes inputs after a stage ends, so it would file an old result under new inputs.
    """
    before = before or state()
    yield
    after = state()
    changed = sorted(name for name in before | after if before.get(name) != after.get(name))
    if changed:
        raise KilnlineError(
            f"{listed(changed)} changed while the stage ran, so its result was not cached. "
            "Run again; undoing the edit lets training resume from its checkpoint."
        )


def require_sound_inputs(branch: str, declared: Declared) -> None:
    """An input from a damaged cache object is made again here, as DVC has passed its stage."""
    if "DVC_STAGE" not in os.environ:  # a bare machine has neither DVC nor its cache
        return
    root = declared.root
    cache = cache_folder(root)
    for stage, outputs in locked_outputs(root).items():
        if not stage.endswith(f"@{branch}"):
            continue
        read = [output for output in outputs if output["path"] in declared.deps]
        lost = repair_objects(root, cache, read)
        if not lost:
            continue
        print(f"running {stage} again", file=sys.stderr, flush=True)
        command = [sys.executable, "-m", "tasks", branch, stage.partition("@")[0]]
        rerun = subprocess.run(command, cwd=root)
        if rerun.returncode:
            raise KilnlineError(
                f"{lost[0]} was damaged, and making it again failed. Run `dvc repro`."
            )
        for output in read:
            recache(root, cache, output)
