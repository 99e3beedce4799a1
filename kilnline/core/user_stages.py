"""Which of the user's own DVC stages write at a path.

DVC takes a second to load, so it is asked only about outputs whose names it would have to fill in.
"""

import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from kilnline.core.errors import KilnlineError
from kilnline.core.yaml_files import read_yaml

PIPELINE_FILE = Path("dvc.yaml")
_OUR_STAGES = ("link", "ingest", "tokenizer", "tokenize", "train", "evaluate", "export", "report")


class Output(NamedTuple):
    path: Path  # from the project's folder
    file: Path  # the dvc.yaml that declares it, likewise
    stage: str


def outputs_at(root: Path, path: Path) -> list[Output]:
    """Return the outputs that are `path`, hold it or lie in it.

    They are looked for in the project's dvc.yaml, and in any on the way to `path`.
    """
    found = []
    for folder in (path, *path.parents):
        file = folder / PIPELINE_FILE
        if not os.path.isfile(root / file):
            continue
        version = _version(root / file, root / folder / "params.yaml")
        written, template_folders = _written_outputs(root, file, version)
        if any(_overlap(path, template) for template in template_folders):
            written = _resolved_outputs(root, file, version)
        if file == PIPELINE_FILE:
            written = written + _chained_exports(root)
        found += [output for output in written if _overlap(path, output.path)]
    return found


def chained_branches(root: Path) -> dict[str, Any]:
    """Return the branches that the link stage lists itself, as `project/chains.py` writes them."""
    stages = _mapping(_mapping(read_yaml(root / PIPELINE_FILE)).get("stages"))
    return _mapping(_mapping(stages.get("link")).get("foreach"))


def _chained_exports(root: Path) -> list[Output]:
    """To a branch that starts from another's export or saved step, that is one more output."""
    outputs = []
    for item in chained_branches(root).values():
        after = Path(str(_mapping(item).get("after")))
        if after.name == "export":
            stage = f"export@{after.parent.name}"
            outputs.append(Output(after, PIPELINE_FILE, stage))
            outputs.append(Output(after.with_name("model"), PIPELINE_FILE, stage))
    return outputs


def _overlap(first: Path, second: Path) -> bool:
    return first.is_relative_to(second) or second.is_relative_to(first)


def _version(*files: Path) -> tuple[bytes, ...]:
    """Return a key for the caches below, since a server outlives many edits."""
    return tuple(file.read_bytes() for file in files if file.is_file())


def _is_users(file: Path, stage: str) -> bool:
    return file != PIPELINE_FILE or stage.partition("@")[0] not in _OUR_STAGES


@functools.lru_cache(maxsize=8)
def _written_outputs(root: Path, file: Path, version: object) -> tuple[list[Output], list[Path]]:
    """Return the outputs that the file names in full, and the folder of each templated one."""
    outputs = []
    template_folders = []
    for name, stage in _mapping(_mapping(read_yaml(root / file)).get("stages")).items():
        if not _is_users(file, str(name)):
            continue
        is_group = "do" in _mapping(stage) or "matrix" in _mapping(stage)
        definition = _mapping(_mapping(stage).get("do", stage))
        for written in _output_names(definition):
            text = os.path.join(file.parent, str(definition.get("wdir", "")), written)
            if is_group or "${" in text:
                folder = os.path.dirname(text.partition("${")[0])
                template_folders.append(Path(os.path.normpath(folder)))
            else:
                outputs.append(Output(Path(os.path.normpath(text)), file, name))
    return outputs, template_folders


def _output_names(definition: dict[Any, Any]) -> Iterator[str]:
    for key in ("outs", "metrics", "plots"):
        entries = definition.get(key)
        for entry in entries if isinstance(entries, list) else ():
            yield from map(str, entry if isinstance(entry, dict) else [entry])


def _mapping(value: Any) -> dict[Any, Any]:
    """Treat a part of the wrong shape as empty, since DVC reports it better than we could."""
    return value if isinstance(value, dict) else {}


@functools.lru_cache(maxsize=8)
def _resolved_outputs(root: Path, file: Path, version: object) -> list[Output]:
    from dvc.exceptions import DvcException
    from dvc.repo import Repo

    try:
        with Repo(str(root)) as repo:
            return [
                Output(Path(os.path.relpath(out.fs_path, repo.root_dir)), file, stage.name)
                for stage in repo.index.stages
                if Path(stage.path_in_repo) == file and _is_users(file, stage.name)
                for out in stage.outs
            ]
    except DvcException as error:
        raise KilnlineError(f"DVC: {error}") from error
