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

from kilnline.core.code import find_module, is_ours, syntax_tree
from kilnline.core.errors import KilnlineError, advice
from kilnline.core.locations import origin
from kilnline.core.reads import join_watch

# Libraries write these modules to their caches, which may lie inside the project.
_GENERATED = ("transformers_modules", "torch.", "_remote_module")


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
            given = [type(one).__name__ for one in arguments] + [f"{key}=..." for key in options]
            raise self.error(
                f"is called with ({', '.join(given)}): {error}. Make its parameters match."
            ) from None
        with pointing_into_plugins():
            return self.target(*arguments, **options)

    def error(self, problem: str) -> KilnlineError:
        """An error that points to the plug-in's definition."""
        path = _project_path(sys.modules[self.target.__module__].__file__)
        line = inspect.getsourcelines(self.target)[1]
        return KilnlineError(f"{path}, line {line}: {self.name} {problem}")


def require_plugin(root: Path, name: str, key: str) -> Path:
    """The plug-in's file. It is read but not run, so this takes no time."""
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
    defined = [one.name for one in nodes if isinstance(one, ast.FunctionDef | ast.ClassDef)]
    bound = [one.asname or one.name for one in nodes if isinstance(one, ast.alias)]
    bound += [one.id for one in nodes if isinstance(one, ast.Name)]
    if attribute not in (*defined, *bound) and "*" not in bound:
        choices = ", ".join(one for one in defined if not one.startswith("_")) or "nothing"
        raise KilnlineError(f"{key}: {path} has no {attribute}. It defines {choices}.")
    return file


def load_plugin(name: str, key: str) -> Plugin:
    """From the current folder, which is the project or a run's snapshot of it."""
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
    # Through `vars`, since lazy modules import something for any attribute that they lack.
    modules = [(name, one) for name, one in list(sys.modules.items()) if inspect.ismodule(one)]
    files = (vars(one).get("__file__") for name, one in modules if not name.startswith(_GENERATED))
    root = str(Path.cwd())  # torch alone has a thousand files, and pathlib is slow
    return {path for file in files if str(file).startswith(root) and (path := _project_path(file))}


@contextmanager
def pointing_into_plugins() -> Iterator[None]:
    """Turn an error that passed through the user's code into one that names their line."""
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = [
            (path, frame)
            for frame in traceback.extract_tb(error.__traceback__)
            if (path := _project_path(frame.filename))
        ]
        if not frames or (advice(error) and not isinstance(error, OSError)):
            raise
        lines = [
            f"{path}, line {frame.lineno}, in {frame.name}:\n"
            f"    {linecache.getline(frame.filename, frame.lineno or 0).strip()}"
            for path, frame in reversed(frames[-5:])
        ]
        place, _, source = lines[0].partition("\n")
        cause = f"{place} {type(error).__name__}: {str(error).strip()}\n{source}"
        raise KilnlineError("\n  called from ".join([cause, *lines[1:]])) from None


def _project_path(file: str | Path | None) -> str | None:
    """From the project's folder, if the user wrote this file. An environment may lie there too."""
    root = Path.cwd()
    if not isinstance(file, str | Path) or not Path(file).is_relative_to(root):
        return None
    parts = Path(file).relative_to(root).parts
    homes = [home for home in map(Path, (sys.prefix, sys.base_prefix)) if root in home.parents]
    is_installed = "site-packages" in parts or any(map(Path(file).is_relative_to, homes))
    return None if is_installed or is_ours(parts[0]) else "/".join(parts)
