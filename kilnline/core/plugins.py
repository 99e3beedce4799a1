"""Plug-ins: functions and classes in the project's own files, which params name as MODULE:NAME.

An override can come from a web form, so a name never reaches code outside the project.
"""

import ast
import importlib
import importlib.util
import inspect
import linecache
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kilnline.core.code import find_module, is_ours, syntax_hash, syntax_tree
from kilnline.core.errors import KilnlineError, Wording, advice
from kilnline.core.locations import origin
from kilnline.core.reads import join_watch

# Libraries write these modules to their caches, which may lie inside the project.
_GENERATED = ("transformers_modules", "torch.", "_remote_module")
_FRAMES_SHOWN = 5


def is_plugin(value: Any) -> bool:
    module, _, name = str(value).partition(":")
    return isinstance(value, str) and all(map(str.isidentifier, [*module.split("."), name]))


@dataclass(frozen=True)
class Plugin:
    name: str
    target: Any

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        try:
            inspect.signature(self.target).bind(*arguments, **options)
        except TypeError as error:
            given = [type(argument).__name__ for argument in arguments]
            given += [f"{key}=..." for key in options]
            raise self.error(
                f"is called with ({', '.join(given)}): {error}. Make its parameters match."
            ) from None
        with pointing_into_plugins():
            return self.target(*arguments, **options)

    def error(self, problem: str) -> KilnlineError:
        """Return an error that points to the plug-in's definition."""
        path = _project_path(sys.modules[self.target.__module__].__file__)
        line = inspect.getsourcelines(self.target)[1]
        return KilnlineError(f"{path}, line {line}: {self.name} {problem}")


def require_plugin(root: Path, name: str, key: str) -> Path:
    """Return the plug-in's file, if it has that name. The file is read but not run."""
    if not is_plugin(name):
        raise KilnlineError(f"{key}: cannot read {name!r}. Write MODULE:NAME.")
    module, _, attribute = name.partition(":")
    file = None if is_ours(module) else find_module(root, module)
    if file is None:
        fix = "MODULE must be a Python file of your own, named from the project's folder."
        if not is_ours(module) and find_module(origin(), module):
            fix = "An experiment sees only the files that git tracks: `git add` it."
        raise KilnlineError(f"{key}: the project has no file {module.replace('.', '/')}.py. {fix}")
    path = file.relative_to(root).as_posix()
    nodes = list(ast.walk(syntax_tree(file.read_bytes(), path)))
    defined = [node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    bound = [node.asname or node.name for node in nodes if isinstance(node, ast.alias)]
    bound += [node.id for node in nodes if isinstance(node, ast.Name)]
    if attribute not in (*defined, *bound) and "*" not in bound:
        choices = ", ".join(found for found in defined if not found.startswith("_")) or "nothing"
        raise KilnlineError(f"{key}: {path} has no {attribute}. It defines {choices}.")
    return file


def load_plugin(name: str, key: str) -> Plugin:
    """Import a plug-in from the current folder, which is the project or a run's snapshot."""
    root = Path.cwd()
    file = require_plugin(root, name, key)
    module, _, attribute = name.partition(":")
    if str(root) not in sys.path:
        sys.path.append(str(root))
    importlib.invalidate_caches()
    join_watch()
    top = module.partition(".")[0]
    spec = importlib.util.find_spec(top)
    if spec is None or (spec.origin and not _project_path(spec.origin)):
        raise KilnlineError(
            f"{key}: {top} is also the name of an installed module. Rename {_project_path(file)}."
        )
    with pointing_into_plugins():
        target = getattr(importlib.import_module(module), attribute, None)
    if not (inspect.isfunction(target) or inspect.isclass(target)) or not is_from_project(target):
        raise KilnlineError(
            f"{key}: {attribute} in {_project_path(file)} is not a function or class that the "
            "project defines. Write one there with `def`, at the top level of the file."
        )
    return Plugin(name, target)


def is_from_project(thing: Any) -> bool:
    module = sys.modules.get(thing.__module__)
    return _project_path(getattr(module, "__file__", None)) is not None


def imported_project_files() -> set[str]:
    """Return the user's own files that this process has imported, from the project's folder."""
    root = str(Path.cwd())
    paths = set()
    for name, module in list(sys.modules.items()):
        if not inspect.ismodule(module) or name.startswith(_GENERATED):
            continue
        # Through `vars`, since lazy modules import something for any attribute that they lack.
        file = vars(module).get("__file__")
        if not str(file).startswith(root):  # torch alone has a thousand files, and pathlib is slow
            continue
        if path := _project_path(file):
            paths.add(path)
    return paths


def require_tracked_imports(tracked: set[str]) -> None:
    """Refuse a module of the user's that was loaded by other means than an import statement.

    Fingerprints find modules by reading those statements, and so would miss it.
    """
    for path in sorted(imported_project_files() - tracked):
        if syntax_hash(Path(path).read_bytes(), path):
            raise KilnlineError(
                f"{path} was loaded without an import statement that names it from the "
                "project's folder, so a change to it would go unnoticed. Import it that way, "
                "or list it in the plug-in's __inputs__."
            )


@contextmanager
def pointing_into_plugins() -> Iterator[None]:
    """Turn an error that passed through the user's code into one that names their line."""
    try:
        yield
    except (Exception, SystemExit) as error:
        stack = traceback.extract_tb(error.__traceback__)
        frames = [frame for frame in stack if _project_path(frame.filename)]
        explains_itself = advice(error) and not isinstance(error, OSError)
        if not frames or explains_itself:
            raise
        innermost, *callers = reversed(frames[-_FRAMES_SHOWN:])
        cause = _describe_frame(innermost, f" {type(error).__name__}: {str(error).strip()}")
        raise KilnlineError(
            "\n  called from ".join([cause, *map(_describe_frame, callers)])
        ) from None


def _describe_frame(frame: traceback.FrameSummary, remark: str = "") -> Wording:
    source = linecache.getline(frame.filename, frame.lineno or 0).strip()
    place = f"{_project_path(frame.filename)}, line {frame.lineno}, in {frame.name}"
    return f"{place}:{remark}\n    {source}"


def _project_path(file: str | Path | None) -> str | None:
    """Return the path from the project's folder if the user wrote this file, or else None.

    A virtual environment, or a checkout of kilnline, may lie in that folder too.
    """
    root = Path.cwd()
    if not isinstance(file, str | Path) or not Path(file).is_relative_to(root):
        return None
    parts = Path(file).relative_to(root).parts
    prefixes = (Path(sys.prefix), Path(sys.base_prefix))
    environments = [prefix for prefix in prefixes if root in prefix.parents]
    is_installed = "site-packages" in parts or any(map(Path(file).is_relative_to, environments))
    return None if is_installed or is_ours(parts[0]) else "/".join(parts)
