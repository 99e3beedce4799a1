"""Stops a plug-in that reads a file which its stage does not track.

Python's audit hook reports every file that Python code opens. A read counts as a plug-in's if one
of its functions is on the stack, so `numpy.load` and `torch.load` are seen as `open` is.
"""

import ast
import functools
import json
import os
import sys
import sysconfig
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

from kilnline.core.errors import KilnlineError, Wording
from kilnline.core.files import is_clutter
from kilnline.core.locations import RUNS, STATE, origin

_VARIABLE = "KILNLINE_WATCH"  # hands the watch on to worker processes
_LISTINGS = ("os.listdir", "os.scandir")
_EVENTS = frozenset(
    ("open", "exec", "sqlite3.connect", "subprocess.Popen", "os.system", *_LISTINGS)
)
# These open their files in Rust or C++, where the hook hears nothing.
_NATIVE_READERS = (
    *("load_file", "load_model", "safe_open", "from_file", "InferenceSession"),
    *("read_table", "read_parquet", "ParquetFile", "memory_map", "imread"),
)
_SYSTEM = ("/proc", "/sys", "/dev", "/etc", "/run", "/usr/lib", "/usr/share/zoneinfo")
_LIBRARY_FOLDERS = ("site-packages", "dist-packages", "torchinductor_")
_CACHE_VARIABLES = (
    *("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_MODULES_CACHE", "HF_DATASETS_CACHE"),
    *("TORCH_HOME", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"),
)


@dataclass
class _Watch:
    root: str
    plugins: list[str]  # the files of the stage's plug-ins, and those that they import
    tracked: list[str]  # files and folders
    search_path: list[str]  # sys.path as the stage began
    started: float
    errors: list[str] = field(default_factory=list)

    def check(self, path: Path, plugin: str, line: int, *, is_listing: bool = False) -> None:
        """Refuse the plug-in's read of this file, or listing of this folder, unless it is safe."""
        inside = self._inside(path)
        # A named run's copy of the project lacks the files that were not declared.
        real = origin() / inside if inside and not os.path.lexists(path) else path
        if is_listing and (inside in (None, Path()) or not os.path.isdir(real)):
            return  # libraries list the folders of sys.path, of which the project's is one
        if not is_listing and not os.path.isfile(real):
            return
        if self._is_own_output(real) or self._is_tracked(path) or self._is_no_input(path, inside):
            return
        self._refuse(path, plugin, line)

    def check_import(self, path: Path, plugin: str, line: int) -> None:
        """Refuse untracked code from outside the project, if the plug-in added its folder.

        Other code from outside counts as installed.
        """
        added = {os.path.abspath(entry) for entry in sys.path if entry not in self.search_path}
        is_added = any(path.is_relative_to(folder) for folder in added)
        if not is_added or path.is_relative_to(self.root) or not path.is_file():
            return
        if not (self._is_own_output(path) or self._is_tracked(path) or _is_in_library(path)):
            self._refuse(path, plugin, line)

    def _is_own_output(self, path: Path) -> bool:
        return self.started <= path.stat().st_mtime <= time.time()

    def _refuse(self, path: Path, plugin: str, line: int) -> NoReturn:
        inside = self._inside(path)
        module = Path(plugin).relative_to(self.root)
        name = os.path.relpath(inside, module.parent) if inside else str(path)
        message = Wording(
            f"{module}, line {line}: it reads {inside or path}, and a change to that would go "
            f"unnoticed. Declare it at the top of {module}: __inputs__ = [{json.dumps(name)}]"
        )
        self.errors.append(message)
        raise KilnlineError(message)

    def _inside(self, path: Path) -> Path | None:
        """Return the path from the run's folder or the project's, or None if it is in neither."""
        for top in (Path(self.root), origin()):
            if path.is_relative_to(top):
                return path.relative_to(top)
        return None

    def _is_tracked(self, path: Path) -> bool:
        return any(
            form.is_relative_to(top) and not is_clutter(form.relative_to(top))
            for form in (path, path.resolve())
            for top in self.tracked
        )

    def _is_no_input(self, path: Path, inside: Path | None) -> bool:
        """Whether the path belongs to the system, a package, or a library's or our own cache."""
        if inside and inside.is_relative_to(STATE):
            return not inside.is_relative_to(RUNS)
        folders = list(self._package_folders())
        if inside is None:
            folders += _SYSTEM
        if any(path.is_relative_to(folder) for folder in folders):
            return True
        return _is_in_library(path, in_project=inside is not None)

    def _package_folders(self) -> Iterator[str]:
        """Yield the folders of imported packages, wherever they lie, but not the user's own."""
        for name, module in list(sys.modules.items()):
            file = None if "." in name else getattr(module, "__dict__", {}).get("__file__")
            if file and os.path.basename(file) == "__init__.py":
                folder = os.path.dirname(file)
                if not any(Path(plugin).is_relative_to(folder) for plugin in self.plugins):
                    yield folder


def _is_in_library(path: Path, *, in_project: bool = False) -> bool:
    """Whether the path is in a package or a package's cache, often hidden in the home folder."""
    if any(part.startswith(_LIBRARY_FOLDERS) for part in path.parts):
        return True
    home = Path(os.path.expanduser("~"))
    if not in_project and home in path.parents and path.relative_to(home).parts[0].startswith("."):
        return True
    caches = [os.environ[name] for name in _CACHE_VARIABLES if os.environ.get(name)]
    return any(path.is_relative_to(folder) for folder in (*caches, sysconfig.get_path("stdlib")))


_watch: _Watch | None = None


@contextmanager
def watching_reads(root: Path, plugins: Iterable[Path], tracked: Iterable[Path]) -> Iterator[None]:
    """Within this block, code in the files `plugins` may read only those and `tracked`."""
    global _watch
    files = list(map(str, plugins))
    if not files:
        yield
        return
    allowed = [str(form) for path in tracked for form in (path, path.resolve())]
    planned = _Watch(
        root=str(root),
        plugins=files,
        tracked=[*files, *allowed],
        search_path=list(map(str, sys.path)),
        started=time.time(),
    )
    os.environ[_VARIABLE] = json.dumps(asdict(planned))
    try:
        watch = join_watch()
        assert watch is not None
        for file in files:
            for name, line in _natively_read(Path(file)):
                for folder in (root, Path(file).parent):
                    watch.check(Path(os.path.abspath(folder / name)), file, line)
        yield
        if watch.errors:  # the plug-in caught the error
            raise KilnlineError(watch.errors[0])
    finally:
        _watch = None
        del os.environ[_VARIABLE]


def join_watch() -> _Watch | None:
    """Start the stage's watch in this process. Its workers call this as they load a plug-in."""
    global _watch
    if _watch is None and _VARIABLE in os.environ:
        _watch = _Watch(**json.loads(os.environ[_VARIABLE]))
        _add_hook()
    return _watch


@functools.cache
def _add_hook() -> None:
    """Install the audit hook, only once, since a hook cannot be removed."""
    sys.addaudithook(_hear)


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    watch = _watch
    if watch is None or event not in _EVENTS:
        return
    frame = _plugin_frame(sys._getframe(), watch.plugins, through_imports=event == "exec")
    if frame is None:
        return
    if event == "exec":  # as every imported module's code is
        path = Path(os.path.abspath(getattr(arguments[0], "co_filename", "")))
        watch.check_import(path, frame.f_code.co_filename, frame.f_lineno)
        return
    for name in _names_read(event, arguments):
        path = Path(os.path.abspath(name))
        watch.check(path, frame.f_code.co_filename, frame.f_lineno, is_listing=event in _LISTINGS)


def _plugin_frame(
    frame: FrameType | None, plugins: list[str], *, through_imports: bool
) -> FrameType | None:
    """Return the innermost frame that runs a plug-in's code, if there is one.

    The search ends at an import, since what a library reads as it loads is not the plug-in's doing.
    """
    while frame:
        if frame.f_code.co_filename in plugins:
            return frame
        if frame.f_code.co_filename.startswith("<frozen importlib") and not through_imports:
            return None
        frame = frame.f_back
    return None


def _names_read(event: str, arguments: tuple[Any, ...]) -> list[str]:
    """Return the paths that an audit event reads."""
    if event == "open":
        _, _, flags = arguments
        if flags & (os.O_WRONLY | os.O_CREAT):
            return []
    if event in ("subprocess.Popen", "os.system"):
        # We cannot hear another program, but its command names the project's files.
        command = arguments[1 if event == "subprocess.Popen" else 0]
        parts = command if isinstance(command, list | tuple) else [command]
        words = [word.strip("'\"") for part in parts for word in os.fsdecode(part).split()]
        return [word for word in words if Path(os.path.abspath(word)).is_relative_to(origin())]
    is_path = isinstance(arguments[0], str | bytes | os.PathLike)  # and no open descriptor
    return [os.fsdecode(arguments[0])] if is_path else []


def _natively_read(file: Path) -> Iterator[tuple[str, int]]:
    """Yield each text, with its line, that a native reader gets directly or through a variable."""
    nodes = list(ast.walk(ast.parse(file.read_bytes())))
    assigned = {
        target.id: node.value
        for node in nodes
        if isinstance(node, ast.Assign)
        for target in node.targets
        if isinstance(target, ast.Name)
    }
    for call in nodes:
        if not isinstance(call, ast.Call):
            continue
        if getattr(call.func, "attr", getattr(call.func, "id", "")) not in _NATIVE_READERS:
            continue
        parts = [part for given in (*call.args, *call.keywords) for part in ast.walk(given)]
        names = [part.id for part in parts if isinstance(part, ast.Name)]
        variables = [assigned[name] for name in names if name in assigned]
        parts += [part for value in variables for part in ast.walk(value)]
        for part in parts:
            if isinstance(part, ast.Constant) and isinstance(part.value, str):
                yield part.value, call.lineno
