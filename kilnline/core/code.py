"""Which source files a module loads, and a hash of each that ignores comments and layout."""

import ast
import functools
import hashlib
import json
import os
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from kilnline.core.errors import KilnlineError
from kilnline.core.hashes import remembering
from kilnline.core.user_stages import outputs_at

PACKAGES = ("kilnline", "tasks", "flows")
INSTALLED = Path(__file__).resolve().parents[2]  # the folder that holds those three
_INPUTS = "__inputs__"
_OWN_SOURCE = Path(
    __file__
).read_bytes()  # now, since upgrading a project may remove the link to it


class Module(NamedTuple):
    name: str
    file: Path
    path: str  # of the file, from the project or from INSTALLED
    hash: str  # empty if the file holds no code
    inputs: tuple[str, ...]  # the files and folders beside it that it says it reads


class _Parsed(NamedTuple):
    hash: str
    imports: str  # its import statements
    inputs: list[str]


def is_ours(module: str) -> bool:
    return module.partition(".")[0] in PACKAGES


def code_folder(root: Path) -> Path:
    """Where a stage that runs in `root` finds kilnline: a checkout has its own copy."""
    return root if os.path.isfile(os.path.join(root, "kilnline", "__init__.py")) else INSTALLED


def home_of(root: Path, module: str) -> Path:
    return code_folder(root) if is_ours(module) else root


def find_module(root: Path, name: str) -> Path | None:
    """The file of one of our modules, or of the project's. Other packages are not looked for."""
    stem = os.path.join(home_of(root, name), *name.split("."))
    files = filter(os.path.isfile, (os.path.join(stem, "__init__.py"), f"{stem}.py"))
    return next(map(Path, files), None)


def loaded_modules(
    root: Path, names: Iterable[str], left_out: dict[str, Collection[str]] | None = None
) -> dict[str, Module]:
    """These modules and all that they import, inside functions too, without running any.

    `left_out` gives, by module, functions that will not be called.
    """
    found: dict[str, Module] = {}
    pending, seen, homes = list(names), set(), {False: root, True: code_folder(root)}
    with remembering(_OWN_SOURCE) as answer:  # every stage parses much the same
        while pending:
            if (name := pending.pop()) in seen or not name:
                continue
            seen.add(name)
            pending.append(name.rpartition(".")[0])  # its package
            if (file := find_module(root, name)) is None:
                continue
            path = file.relative_to(homes[is_ours(name)]).as_posix()
            source, unused = file.read_bytes(), tuple(sorted((left_out or {}).get(name, ())))
            work = functools.partial(_parsed_as_json, source, path, unused)
            parsed = _Parsed(*json.loads(answer(repr(unused).encode() + source, work)))
            found[name] = Module(name, file, path, parsed.hash, tuple(parsed.inputs))
            pending += _imported(parsed.imports, found[name], homes)
    return dict(sorted(found.items()))


def _imported(statements: str, module: Module, homes: dict[bool, Path]) -> Iterator[str]:
    for statement in _statements(statements):
        if isinstance(statement, ast.Import):
            yield from (alias.name for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            yield (base := imported_from(statement, module))
            if os.path.isdir(os.path.join(homes[is_ours(base)], *base.split("."))):
                yield from (f"{base}.{alias.name}" for alias in statement.names)


@functools.lru_cache(maxsize=512)
def _statements(text: str) -> list[ast.stmt]:
    return ast.parse(text).body


def module_inputs(root: Path, module: Module) -> list[Path]:
    """Those outside the project have full paths. One that a stage makes may not be there yet."""
    top, paths = home_of(root, module.name), []
    for name in module.inputs:
        spelt = os.path.expanduser(name)
        path = Path(os.path.normpath(module.file.parent / spelt))
        if top in path.parents:
            is_sound = os.path.exists(path) or bool(outputs_at(top, path.relative_to(top)))
        else:
            is_sound = os.path.isabs(spelt) and os.path.exists(path)
        if not is_sound:
            raise KilnlineError(
                f"{module.path}: {_INPUTS} names {name!r}, which is no file or folder inside the "
                "project. Give its path from the folder of that module, or its full path if it "
                "lies outside the project."
            )
        paths.append(path)
    return paths


def imported_from(statement: ast.ImportFrom, module: Module) -> str:
    """The full name of the module after `from`, which may be written relative to `module`."""
    if not statement.level:
        return statement.module or ""
    package = module.path.split("/")[: -statement.level]
    return ".".join(filter(None, [*package, statement.module]))


def syntax_hash(source: bytes, place: str) -> str:
    return _parse(source, place, ()).hash


def syntax_tree(source: bytes, place: str) -> ast.Module:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError) as error:
        if b"\0" in source:
            raise KilnlineError(f"{place} is not UTF-8, which Python needs. Save it so.") from None
        line, reason = getattr(error, "lineno", None) or 1, getattr(error, "msg", error)
        raise KilnlineError(
            f"{place}, line {line}: {type(error).__name__}: {reason}. Correct it."
        ) from None


def _parsed_as_json(source: bytes, place: str, left_out: tuple[str, ...]) -> str:
    return json.dumps(_parse(source, place, left_out))


@functools.lru_cache(maxsize=512)
def _parse(source: bytes, place: str, left_out: tuple[str, ...]) -> _Parsed:
    body = syntax_tree(source, place).body
    body = [one for one in body if getattr(one, "name", None) not in left_out]
    words: list[str] = []
    imports: list[ast.Import | ast.ImportFrom] = []
    _spell(body, words, imports)
    digest = hashlib.sha256(" ".join(words).encode()).hexdigest()[:16]
    has_code = not all(map(_does_nothing, body))
    statements = "\n".join(map(ast.unparse, imports))
    return _Parsed(digest if has_code else "", statements, list(_inputs(body, place)))


def _spell(value: object, words: list[str], imports: list[ast.Import | ast.ImportFrom]) -> None:
    """Unlike `ast.dump`, it leaves out empty fields, which newer Pythons have more of."""
    if isinstance(value, ast.AST):
        if isinstance(value, ast.Import | ast.ImportFrom):
            imports.append(value)
        elif (
            isinstance(value, ast.If) and "TYPE_CHECKING" in _name(value.test) and not value.orelse
        ):
            imports = []  # only a type checker loads these
        words.append(f"{type(value).__name__}(")
        for name in value._fields:
            field = getattr(value, name, None)
            if field is not None and field != [] and name not in ("ctx", "kind"):
                words.append(name)
                _spell(field, words, imports)
        words.append(")")
    elif isinstance(value, list):
        words.append("[")
        for item in value:
            if not _does_nothing(item):
                _spell(item, words, imports)
        words.append("]")
    else:
        words.append(ascii(value))


def _name(node: ast.expr) -> tuple[str, ...]:
    return getattr(node, "id", ""), getattr(node, "attr", "")


def _does_nothing(node: object) -> bool:
    """A docstring, or the `pass` that one may replace."""
    if isinstance(node, ast.Expr):
        return isinstance(node.value, ast.Constant)
    return isinstance(node, ast.Pass)


def _inputs(body: list[ast.stmt], place: str) -> Iterator[str]:
    for statement in body:
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value):
                if name != _INPUTS:
                    continue
                items = value.elts if isinstance(value, ast.List | ast.Tuple) else [None]
                for item in items:
                    if not (isinstance(item, ast.Constant) and isinstance(item.value, str)):
                        raise KilnlineError(
                            f"{place}, line {statement.lineno}: {_INPUTS} is read without running "
                            'the file. Write a plain list, such as ["words.txt"].'
                        )
                    yield item.value
