"""Which source files a module loads, and a hash of each that ignores comments and layout."""

import ast
import functools
import hashlib
import json
import os
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from kilnline.core import wording
from kilnline.core.errors import KilnlineError
from kilnline.core.hashes import remembering
from kilnline.core.user_stages import outputs_at

PACKAGES = ("kilnline", "tasks", "flows")
INSTALLED = Path(__file__).resolve().parents[2]  # the folder that holds those three
_INPUTS = "__inputs__"
# A remembered hash is only good for the code that took it.
_HASHING_CODE = Path(__file__).read_bytes() + Path(wording.__file__).read_bytes()
_Import = ast.Import | ast.ImportFrom


class Module(NamedTuple):
    name: str
    file: Path
    path: str  # of the file, from the project or from INSTALLED
    hash: str  # empty if the file holds no code
    inputs: tuple[str, ...]  # the files and folders beside it that it says it reads


class _Parsed(NamedTuple):
    hash: str
    imports: dict[str, list[str]]  # each module that it imports, with the names taken from that
    inputs: list[str]


def is_ours(module: str) -> bool:
    return module.partition(".")[0] in PACKAGES


def code_folder(root: Path) -> Path:
    """Return where a stage that runs in `root` finds kilnline: a checkout has its own copy."""
    return root if os.path.isfile(os.path.join(root, "kilnline", "__init__.py")) else INSTALLED


def home_of(root: Path, module: str) -> Path:
    """Return the folder that the module's dotted name starts from."""
    return code_folder(root) if is_ours(module) else root


def find_module(root: Path, name: str) -> Path | None:
    """Return the file of one of our modules or the project's. Libraries are not looked for."""
    return _module_file(home_of(root, name), name)


def _module_file(home: Path, name: str) -> Path | None:
    stem = os.path.join(home, *name.split("."))  # pathlib is too slow for thousands of names
    for file in (os.path.join(stem, "__init__.py"), f"{stem}.py"):
        if os.path.isfile(file):
            return Path(file)
    return None


def loaded_modules(
    root: Path, names: Iterable[str], left_out: dict[str, Collection[str]] | None = None
) -> dict[str, Module]:
    """Return these modules and all that they import, inside functions too, without running any.

    `left_out` gives, by module, functions that will not be called.
    """
    left_out = left_out or {}
    our_home = code_folder(root)

    def home(name: str) -> Path:
        return our_home if is_ours(name) else root

    @functools.cache
    def is_package(name: str) -> bool:
        return os.path.isdir(os.path.join(home(name), *name.split(".")))

    found: dict[str, Module] = {}
    pending = list(names)
    seen = {""}  # the package of a top-level module
    with remembering(_HASHING_CODE) as answer:  # every stage parses much the same
        while pending:
            name = pending.pop()
            if name in seen:
                continue
            seen.add(name)
            pending.append(name.rpartition(".")[0])  # its package
            file = _module_file(home(name), name)
            if file is None:
                continue
            path = name.replace(".", "/") + ("/__init__.py" if file.stem == "__init__" else ".py")
            source = file.read_bytes()
            unused = tuple(sorted(left_out.get(name, ())))
            question = repr((path, unused)).encode() + source
            work = functools.partial(_parsed_as_json, source, path, unused, is_ours(name))
            parsed = _Parsed(*json.loads(answer(question, work)))
            found[name] = Module(name, file, path, parsed.hash, tuple(parsed.inputs))
            for imported, taken in parsed.imports.items():
                if is_ours(name) and not is_ours(imported):
                    continue  # a library, since our modules import nothing of the project's
                pending.append(imported)
                if taken and is_package(imported):  # then those names may be modules too
                    pending += [f"{imported}.{part}" for part in taken]
    return dict(sorted(found.items()))


def module_inputs(root: Path, module: Module) -> list[Path]:
    """Return the paths in the module's `__inputs__`. One that a stage makes may be missing yet."""
    home = home_of(root, module.name)
    paths = []
    for name in module.inputs:
        expanded = os.path.expanduser(name)
        path = Path(os.path.normpath(module.file.parent / expanded))
        if home in path.parents:
            is_sound = os.path.exists(path) or bool(outputs_at(home, path.relative_to(home)))
        else:
            is_sound = os.path.isabs(expanded) and os.path.exists(path)
        if not is_sound:
            raise KilnlineError(
                f"{module.path}: {_INPUTS} names {name!r}, which is no file or folder inside the "
                "project. Give its path from the folder of that module, or its full path if it "
                "lies outside the project."
            )
        paths.append(path)
    return paths


def imported_from(statement: ast.ImportFrom, module: Module) -> str:
    """Return the full name of the module after `from`, which may be relative to `module`."""
    return _absolute_name(statement, module.path)


def _absolute_name(statement: ast.ImportFrom, path: str) -> str:
    if not statement.level:
        return statement.module or ""
    package = path.split("/")[: -statement.level]
    return ".".join(filter(None, [*package, statement.module]))


def syntax_hash(source: bytes, place: str, *, ours: bool = False) -> str:
    """Hash the code as a fingerprint does. In `ours`, the wording of messages does not count."""
    return _parse(source, place, (), ours).hash


def syntax_tree(source: bytes, place: str) -> ast.Module:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError) as error:
        if b"\0" in source:
            raise KilnlineError(f"{place} is not UTF-8, which Python needs. Save it so.") from None
        line = getattr(error, "lineno", None) or 1
        reason = getattr(error, "msg", error)
        raise KilnlineError(
            f"{place}, line {line}: {type(error).__name__}: {reason}. Correct it."
        ) from None


def _parsed_as_json(source: bytes, place: str, left_out: tuple[str, ...], ours: bool) -> str:
    return json.dumps(_parse(source, place, left_out, ours))


@functools.lru_cache(maxsize=512)
def _parse(source: bytes, place: str, left_out: tuple[str, ...], ours: bool) -> _Parsed:
    tree = syntax_tree(source, place)
    tree.body = [node for node in tree.body if getattr(node, "name", None) not in left_out]
    inputs = list(_declared_inputs(tree.body, place))
    if all(map(_does_nothing, tree.body)):
        return _Parsed("", {}, inputs)
    if ours:
        wording.remove_wording(tree)
    words: list[str] = []
    imports: list[_Import] = []
    _serialise(tree.body, words, imports)
    digest = hashlib.sha256(" ".join(words).encode()).hexdigest()[:16]
    return _Parsed(digest, _by_module(imports, place), inputs)


def _by_module(imports: list[_Import], path: str) -> dict[str, list[str]]:
    taken: dict[str, list[str]] = {}
    for statement in imports:
        names = [alias.name for alias in statement.names]
        if isinstance(statement, ast.ImportFrom):
            taken.setdefault(_absolute_name(statement, path), []).extend(names)
        else:
            for name in names:
                taken.setdefault(name, [])
    return taken


def _serialise(value: object, words: list[str], imports: list[_Import]) -> None:
    """Append the tree's structure to `words`, and the import statements in it to `imports`.

    Unlike `ast.dump`, this leaves out empty fields, which newer Pythons have more of.
    """
    if isinstance(value, ast.AST):
        if isinstance(value, _Import):
            imports.append(value)
        elif isinstance(value, ast.If) and _is_for_type_checkers(value):
            imports = []  # never loaded, so they go to a list that nobody reads
        words.append(f"{type(value).__name__}(")
        for name in value._fields:
            field = getattr(value, name, None)
            if field is not None and field != [] and name not in ("ctx", "kind"):
                words.append(name)
                _serialise(field, words, imports)
        words.append(")")
    elif isinstance(value, list):
        words.append("[")
        for item in value:
            if not _does_nothing(item):
                _serialise(item, words, imports)
        words.append("]")
    else:
        words.append(ascii(value))


def _is_for_type_checkers(block: ast.If) -> bool:
    match block.test:
        case ast.Name(id="TYPE_CHECKING") | ast.Attribute(attr="TYPE_CHECKING"):
            return not block.orelse
    return False


def _does_nothing(node: object) -> bool:
    """Whether this is a docstring, or the `pass` that a docstring may replace."""
    if isinstance(node, ast.Expr):
        return isinstance(node.value, ast.Constant)
    return isinstance(node, ast.Pass)


def _declared_inputs(body: list[ast.stmt], place: str) -> Iterator[str]:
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
