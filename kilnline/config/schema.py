"""Frozen dataclasses as a schema: build one from plain values, or say which key is wrong."""

import dataclasses
import difflib
import math
import operator
import re
import types
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from kilnline.core.errors import KilnlineError, SettingError
from kilnline.core.plugins import is_plugin

T = TypeVar("T")

DEFAULT = object()  # a value that stands for the field's default
BOUNDS = {
    "at_least": operator.ge,
    "above": operator.gt,
    "at_most": operator.le,
    "below": operator.lt,
}
_TYPE_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
# Surrogates, apart from those that stand for the bytes of a file name that is not UTF-8.
_HALF_CHARACTER = re.compile("[\ud800-\udc7f\udd00-\udfff]")
_LARGEST = 2**63 - 1


class UnknownKey(KilnlineError):
    def __init__(self, key: str, known: list[str], meant: str | None) -> None:
        fix = f"Did you mean {meant}?" if meant else "Remove it."
        super().__init__(f"{key}: unknown key. {fix} Known keys: {', '.join(known) or 'none'}.")
        self.key, self.known, self.meant = key, known, meant

    def __reduce__(self) -> tuple[Any, ...]:
        return UnknownKey, (self.key, self.known, self.meant)


def setting(
    default: Any,
    doc: str,
    *,
    path: bool | Literal["model"] = False,
    plugin_or: tuple[str, ...] | None = None,
    **bounds: float,
) -> Any:
    """A documented field. `bounds` are keys of BOUNDS.

    `path` marks a value that may name local files or folders, whose content is then tracked.
    A model may also be a run's name, or on the Hub.
    `plugin_or` allows MODULE:NAME and the built-in names that it lists, and nothing else.
    """
    metadata = {"doc": doc, "path": path, "plugin_or": plugin_or, "bounds": bounds}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def describe_choices(built_in: tuple[str, ...]) -> str:
    return f"one of {', '.join(built_in)}, or MODULE:NAME" if built_in else "MODULE:NAME"


def build(kind: type[T], values: Any, key: str) -> T:
    if not isinstance(values, Mapping):
        raise KilnlineError(f"{key}: expected keys and values, or {{}}, but found {values!r}.")
    fields = {field.name: field for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    reject_unknown(values, fields, key)
    hints = get_type_hints(kind)
    checked = {}
    for name, value in values.items():
        if value is DEFAULT:
            continue
        checked[name] = convert(hints[name], value, f"{key}.{name}")
        _check_bounds(checked[name], fields[name].metadata.get("bounds", {}), f"{key}.{name}")
        _check_choice(checked[name], fields[name].metadata.get("plugin_or"), f"{key}.{name}")
    try:
        return kind(**checked)
    except SettingError as error:
        raise KilnlineError(f"{key}.{error}") from None


def dotted(values: Any, prefix: str = "") -> dict[str, Any]:
    """Nested values by dotted key."""
    if not isinstance(values, Mapping):
        return {prefix: values}
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= dotted(value, f"{prefix}.{key}" if prefix else str(key))
    return flat


def value_at(values: Any, key: str) -> Any:
    """The value under a dotted key, or None."""
    for part in key.split("."):
        values = values.get(part) if isinstance(values, Mapping) else None
    return values


def spelt(value: Any) -> str:
    """A single value as params.yaml would hold it."""
    if isinstance(value, bool):
        return str(value).lower()
    return "auto" if value is None else str(value)


def reject_unknown(found: Iterable[Any], known: Iterable[str], key: str) -> None:
    names = list(known)
    for name in found:
        if name not in names:
            close = difflib.get_close_matches(str(name).lower(), names, n=1)
            raise UnknownKey(f"{key}.{name}".lstrip("."), names, close[0] if close else None)


def convert(hint: Any, value: Any, key: str) -> Any:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, types.UnionType):
        kind = tuple if isinstance(value, list) else type(value)
        alike = [one for one in arguments if (get_origin(one) or one) is kind]
        return None if value is None else convert((alike or arguments)[0], value, key)
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return build(hint, value, key)
    if origin is tuple and isinstance(value, list | tuple):
        has_keys = dataclasses.is_dataclass(arguments[0])
        return tuple(
            convert(arguments[0], item, f"{key}.{at}" if has_keys else key)
            for at, item in enumerate(value)
        )
    if origin is dict and isinstance(value, Mapping):
        return _plain(value, key)
    if origin is Literal and any(value == one and type(value) is type(one) for one in arguments):
        return value
    is_number = type(value) in (int, float) and abs(value) <= _LARGEST
    if hint is float and (is_number or (type(value) is float and math.isfinite(value))):
        return float(value)
    if hint is int and is_number and value == int(value):
        return int(value)
    if hint is str and isinstance(value, str) and _HALF_CHARACTER.search(value):
        raise KilnlineError(f"{key}: {value!r} holds half of a character. Type it without \\u.")
    if hint in (bool, str) and type(value) is hint:
        return value
    raise KilnlineError(f"{key}: found {value!r}. Set it to {describe(hint)}.")


def describe(hint: Any) -> str:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, types.UnionType):
        return " or ".join(describe(one) for one in arguments if one is not types.NoneType)
    if origin is Literal:
        return "one of " + ", ".join(map(str, arguments))
    if origin is tuple:
        return f"a list in brackets, each item {describe(arguments[0])}"
    return _TYPE_NAMES.get(hint, "keys and values")


def _plain(value: Any, key: str) -> Any:
    """A value of any shape that JSON can store."""
    if isinstance(value, Mapping) and all(isinstance(name, str) for name in value):
        return {name: _plain(item, f"{key}.{name}") for name, item in value.items()}
    if isinstance(value, list):
        return [_plain(item, key) for item in value]
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float) and math.isfinite(value):
        return value
    raise KilnlineError(f"{key}: found {value!r}. Use text, finite numbers, lists and named keys.")


def _check_choice(value: Any, built_in: tuple[str, ...] | None, key: str) -> None:
    for item in value if isinstance(value, tuple) else (value,):
        if built_in is not None and item not in built_in and not is_plugin(item):
            raise KilnlineError(
                f"{key}: found {item!r}. Set it to {describe_choices(built_in)} for a function or "
                "class of your own, as in ideas:build for `build` in ideas.py."
            )


def _check_bounds(value: Any, bounds: Mapping[str, float], key: str) -> None:
    for item in value if isinstance(value, tuple) else (value,):
        if item is not None and not all(BOUNDS[name](item, at) for name, at in bounds.items()):
            allowed = " and ".join(f"{name.replace('_', ' ')} {at}" for name, at in bounds.items())
            raise KilnlineError(f"{key}: {item} is out of range. Set it to a value {allowed}.")


@dataclass(frozen=True)
class NoSettings:
    """A section that has nothing to set in its branch."""
