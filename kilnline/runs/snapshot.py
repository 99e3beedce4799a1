"""A throwaway copy of the project with other params, which shares the project's DVC cache."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from kilnline.core.code import code_folder, is_ours, loaded_modules, module_inputs
from kilnline.core.files import write_text
from kilnline.core.locations import STATE
from kilnline.core.yaml_files import write_yaml
from kilnline.project.dependencies import plugin_names
from kilnline.project.params import Params
from kilnline.runs.graph import Graph
from kilnline.runs.locks import project_lock
from kilnline.runs.repository import open_repository

_ALWAYS_COPIED = ("presets", "dvc.yaml", "dvc.lock", ".dvcignore")
_LARGEST_COPY = 16 * 2**20  # larger inputs are linked
_IN_USE = "in-use"


@contextmanager
def snapshot(root: Path, raw_params: Any) -> Iterator[Path]:
    """Yield a copy of the project's pipeline and code with these params, and remove it after."""
    parent = root / STATE / "snapshots"
    parent.mkdir(parents=True, exist_ok=True)
    with project_lock(root, "the snapshots", lambda _: None):
        _remove_abandoned(parent)
        folder = Path(tempfile.mkdtemp(dir=parent))
        in_use = FileLock(folder / _IN_USE)
        in_use.acquire()
    try:
        with open_repository(root) as repo:  # whose lock keeps dvc.lock whole
            for name in _ALWAYS_COPIED:
                _copy(root / name, folder / name)
            # The code too, so that no edit or upgrade reaches the run. A checkout has its version
            # in pyproject.toml.
            for name in ("kilnline", "tasks", "pyproject.toml"):
                _copy(code_folder(root) / name, folder / name)
            _write_dvc_config(folder, repo.cache.local_cache_dir, repo.config["cache"])
        write_yaml(folder / "params.yaml", raw_params)
        yield folder
    finally:
        with project_lock(root, "the snapshots", lambda _: None):
            in_use.release()
            shutil.rmtree(folder, ignore_errors=True)


def copy_inputs(root: Path, folder: Path, graph: Graph) -> None:
    """Add whatever else the stages declare. Cached outputs come later, from the cache."""
    made = [path for node in graph.values() for path in node.outputs]
    for node in graph.values():
        given = [path for path in node.inputs if not any(map(path.is_relative_to, made))]
        for path in given:
            _copy(root / path, folder / path, link_large=True)
        for path in node.uncached:
            _copy(root / path, folder / path)


def copy_plugins(root: Path, folder: Path, params: Params) -> None:
    """Add the project's own modules that the stages load, and the files that those declare."""
    named = [name for branch in params.branches.values() for name in plugin_names(branch)]
    own = [name.partition(":")[0] for name in named]
    for module in loaded_modules(root, own).values():
        if not is_ours(module.name):
            for path in (module.file, *module_inputs(root, module)):
                if path.is_relative_to(root):  # others are read where they are
                    _copy(path, folder / path.relative_to(root), link_large=True)


def _copy(source: Path, target: Path, *, link_large: bool = False) -> None:
    """Copy what is not there yet, following links."""
    if source.is_dir():
        target.mkdir(parents=True, exist_ok=True)
        for child in source.iterdir():
            _copy(child, target / child.name, link_large=link_large)
    elif source.is_file() and not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):  # an editor's or Python's scratch file
            if link_large and source.stat().st_size > _LARGEST_COPY:
                target.symlink_to(source)
            else:
                shutil.copy2(source, target)


def _write_dvc_config(folder: Path, cache: str, cache_settings: dict[str, Any]) -> None:
    """Point the snapshot at the project's cache. DVC's own writer refuses non-ASCII paths."""
    lines = [
        "[core]",
        "no_scm = true",
        f'site_cache_dir = """{folder / ".dvc" / "site"}"""',  # else it stays in /var/tmp for good
        "[cache]",
        f'dir = """{cache}"""',
        'type = "reflink,hardlink,copy"',
    ]
    if shared := cache_settings.get("shared"):
        lines.append(f"shared = {shared}")
    write_text(folder / ".dvc" / "config", "\n".join(lines) + "\n")


def _remove_abandoned(parent: Path) -> None:
    """Remove the snapshots of runs that were killed, whose locks are therefore free."""
    for folder in filter(Path.is_dir, parent.iterdir()):
        with suppress(Timeout):
            with FileLock(folder / _IN_USE, timeout=0):
                pass
            shutil.rmtree(folder, ignore_errors=True)
