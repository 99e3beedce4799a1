"""The builtin corpus: the English that ships with Python."""

import ast
import importlib
import platform
import sysconfig
import tokenize
from collections.abc import Iterator
from pathlib import Path

DESCRIPTION = (
    f"The language reference topics and the docstrings of Python {platform.python_version()}'s "
    "standard library (Python Software Foundation licence)."
)
_LEFT_OUT = {"site-packages", "dist-packages", "test", "tests", "idlelib", "lib2to3", "encodings"}
_SHORTEST = 120  # characters; shorter docstrings are mostly signatures
_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


def standard_library_prose() -> Iterator[str]:
    root = Path(sysconfig.get_path("stdlib"))
    for top in sorted(root.iterdir()):
        if top.name in _LEFT_OUT:  # before walking it, as site-packages may be huge
            continue
        paths = sorted(top.rglob("*.py")) if top.is_dir() else [top]
        for path in paths:
            if path.suffix == ".py" and not _LEFT_OUT.intersection(path.relative_to(root).parts):
                yield from _docstrings(path)
    # Several topics quote one another, so they are cut into paragraphs that can be deduplicated.
    topics = importlib.import_module("pydoc_data.topics").topics
    paragraphs = (part.strip() for name in sorted(topics) for part in topics[name].split("\n\n"))
    yield from dict.fromkeys(part for part in paragraphs if len(part) >= _SHORTEST)


def _docstrings(path: Path) -> Iterator[str]:
    """Yield those of a module and of its classes and functions, in the order of the file."""
    with tokenize.open(path) as source:
        pending: list[ast.AST] = [ast.parse(source.read())]
    while pending:
        node = pending.pop()
        if isinstance(node, _DOCUMENTED):
            pending += reversed(node.body)
            text = ast.get_docstring(node) or ""
            if len(text) >= _SHORTEST:
                yield text
