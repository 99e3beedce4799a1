"""YAML read as DVC reads it (version 1.2), with PyYAML alone.

PyYAML follows YAML 1.1, where `1e-3` is text, `no` is false, `010` is eight and a repeated key
wins silently. A stage must see the values that DVC hashed, on machines that lack DVC's parser.
"""

import functools
import re
from pathlib import Path
from typing import Any

import yaml

from kilnline.core.errors import KilnlineError

MAX_VALUES = 10**6
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0b[01_]+|0o[0-7_]+|0x[0-9a-fA-F_]+|[0-9][0-9_]*)",
    "float": r"[-+]?([0-9][0-9_]*\.?[0-9_]*|\.[0-9][0-9_]*)([eE][-+]?[0-9]+)?"
    r"|[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)",
    "merge": r"<<",
}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012 - drops PyYAML's 1.1 rules

    def construct_document(self, node: yaml.Node) -> Any:
        @functools.cache
        def size(node: yaml.Node) -> int:
            if isinstance(node, yaml.MappingNode):
                return 1 + sum(size(key) + size(value) for key, value in node.value)
            return 1 + (sum(map(size, node.value)) if isinstance(node, yaml.SequenceNode) else 0)

        # A few lines of aliases can stand for more values than any memory holds.
        if size(node) > MAX_VALUES:
            raise yaml.MarkedYAMLError(problem=f"it expands to more than {MAX_VALUES:,} values")
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(
                    problem=f"the key {key.value!r} appears twice", problem_mark=key.start_mark
                )
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _construct_int(loader: yaml.SafeLoader, node: yaml.ScalarNode) -> int:
    digits = node.value.replace("_", "")
    return int(digits, 10 if digits.lstrip("+-").isdigit() else 0)


for _tag, _pattern in _SCALARS.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"({_pattern})$"), None)
_Loader.add_constructor("tag:yaml.org,2002:int", _construct_int)


def parse_yaml(text: str, place: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise KilnlineError(f"{place}{line}: {error.problem}. Correct the YAML there.") from None
    except (yaml.YAMLError, ValueError, KeyError, AttributeError, RecursionError) as error:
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
