"""YAML 1.2, read with DVC's own library, so that a stage sees the values that DVC hashed."""

import copy
import functools
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from kilnline.core.errors import KilnlineError
from kilnline.core.files import atomic_file

MAX_VALUES = 10**6  # a few lines of aliases can stand for more values than any memory holds
# ruamel lets these through, for a value that does not fit its tag or for very deep nesting.
_STRAY_ERRORS = (ValueError, TypeError, LookupError, OverflowError, AssertionError, RecursionError)


class _Constructor(SafeConstructor):
    """Reads `2030-01-31` and a lone `=` as text, since a folder or a separator may be called so."""


for _tag in ("timestamp", "value"):
    _Constructor.add_constructor(f"tag:yaml.org,2002:{_tag}", SafeConstructor.construct_yaml_str)


def parse_yaml(text: str, place: str) -> Any:
    """Return the document's value. An error names `place` and the line."""
    try:
        return copy.deepcopy(_parse(text))
    except MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise KilnlineError(f"{place}{line}: {error.problem}. Correct the YAML there.") from None
    except (YAMLError, *_STRAY_ERRORS) as error:
        raise KilnlineError(f"{place} is not valid YAML ({error}). Correct it.") from None


def read_yaml(path: Path) -> Any:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        raise KilnlineError(
            f"{path} is missing. Work in a project folder, or make one: `kilnline init DIR`."
        ) from None
    except UnicodeError:
        raise KilnlineError(f"{path} is not UTF-8, which DVC needs. Save it as UTF-8.") from None
    return parse_yaml(text, path.name)


def write_yaml(path: Path, value: Any) -> None:
    with atomic_file(path) as scratch:
        YAML().dump(value, scratch)


def split_yaml_list(text: str) -> list[str]:
    """Return the items of `[a, "b,c", [d]]` as they are written, or none if it is no list."""
    try:
        document = YAML(typ="safe", pure=True).compose(text)
    except (YAMLError, RecursionError):
        return []
    items = document.value if isinstance(document, SequenceNode) else []
    return [text[item.start_mark.index : item.end_mark.index] for item in items]


@functools.lru_cache(maxsize=32)  # a command reads the same few files many times
def _parse(text: str) -> Any:
    reader = YAML(typ="safe", pure=True)
    reader.Constructor = _Constructor
    document = reader.compose(text)
    if document is None:
        return None
    _check(document)
    return reader.constructor.construct_document(document)


def _check(document: Node) -> None:
    """Refuse repeated keys, and aliases that stand for too many values, before any is built."""

    @functools.cache
    def count(node: Node) -> int:
        if isinstance(node, MappingNode):
            _refuse_repeated_keys(node)
            return 1 + sum(count(key) + count(value) for key, value in node.value)
        if isinstance(node, SequenceNode):
            return 1 + sum(map(count, node.value))
        return 1

    if count(document) > MAX_VALUES:
        raise MarkedYAMLError(problem=f"it expands to more than {MAX_VALUES:,} values")


def _refuse_repeated_keys(mapping: MappingNode) -> None:
    """ruamel has such a check too, but skips it in a mapping that has a merge key (`<<`)."""
    seen = set()
    for key, _ in mapping.value:
        if not isinstance(key, ScalarNode):
            continue
        if key.value in seen:
            raise MarkedYAMLError(
                problem=f"the key {key.value!r} appears twice", problem_mark=key.start_mark
            )
        seen.add(key.value)
