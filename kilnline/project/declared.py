"""What dvc.yaml says a stage reads, and whether any of it changes while the stage runs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kilnline.core.errors import KilnlineError
from kilnline.core.files import list_files
from kilnline.core.yaml12 import read_yaml


@dataclass(frozen=True)
class Declared:
    root: Path
    deps: tuple[str, ...]
    params: tuple[tuple[str, str], ...]  # (file, dotted key)

    @property
    def sections(self) -> set[str]:
        return {key.split(".")[1] for _, key in self.params if "." in key}

    def state(self) -> dict[str, Any]:
        """A cheap signature of every input, by name."""
        state: dict[str, Any] = {}
        for dep in self.deps:
            for file in list_files(self.root / dep):
                status = file.stat()
                state[str(file.relative_to(self.root))] = (status.st_size, status.st_mtime_ns)
        for file_name, key in self.params:
            value = read_yaml(self.root / file_name)
            for part in key.split("."):
                value = value.get(part) if isinstance(value, dict) else None
            state[f"{file_name}: {key}"] = value
        return state

    def check_unchanged(self, before: dict[str, Any]) -> None:
        """DVC hashes inputs after a stage ends, so it would file an old result under new ones."""
        after = self.state()
        changed = sorted(name for name in before | after if before.get(name) != after.get(name))
        if changed:
            raise KilnlineError(
                f"{', '.join(changed[:5])} changed while the stage ran, so its result was not "
                "cached. Run again; undoing the edit lets training resume from its checkpoint."
            )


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
        params += [(filled(file), filled(key)) for file, keys in by_file.items() for key in keys]
    return Declared(root, tuple(map(filled, definition.get("deps", []))), tuple(params))
