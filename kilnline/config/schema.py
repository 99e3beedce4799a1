"""Settings are frozen dataclasses. This builds one from plain values, or says which key is wrong.

msgspec checks each value against its type and bounds. We walk the sections ourselves, so that an
error names the key as params.yaml spells it, and says what to write there.
"""

import dataclasses
import difflib
import math
import re
import types
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

import msgspec

from kilnline.core.errors import KilnlineError, SettingError, Wording
from kilnline.core.plugins import is_plugin

T = TypeVar("T")
Field = dataclasses.Field[Any]

DEFAULT = object()  # a value that stands for the field's default
_MSGSPEC_BOUNDS = {"at_least": "ge", "above": "gt", "at_most": "le", "below": "lt"}
_TYPE_NAMES = {
    int: Wording("a whole number"),
    float: Wording("a number"),
    bool: Wording("true or false"),
    str: Wording("text"),
}
# Surrogates, apart from those that stand for the bytes of a file name that is not UTF-8.
_HALF_CHARACTER = re.compile("[\ud800-\udc7f\udd00-\udfff]")
_LARGEST_INTEGER = 2**63 - 1


class UnknownKey(KilnlineError):
    def __init__(self, key: str, known: list[str], meant: str | None) -> None:
        fix = f"Did you mean {meant}?" if meant else "Remove it."
        super().__init__(
            Wording(f"{key}: unknown key. {fix} Known keys: {', '.join(known) or 'none'}.")
        )
        self.key = key
        self.known = known
        self.meant = meant

    def __reduce__(self) -> tuple[Any, ...]:
        return UnknownKey, (self.key, self.known, self.meant)


@dataclass(frozen=True)
class NoSettings:
    """A section that has nothing to set in its branch."""


def setting(
    default: Any,
    doc: str,
    *,
    path: bool | Literal["model"] = False,
    plugin_or: tuple[str, ...] | None = None,
    replaces: tuple[str, ...] = (),
    **bounds: float,
) -> Any:
    """Declare a key of params.yaml, with its one default and its help.

    Args:
        path: The value may name local files or folders, whose content is then tracked. A "model"
            may also be a branch, a run or a name on the Hub.
        plugin_or: The value is MODULE:NAME or one of these built-in names.
        replaces: Keys of the same section that state the same thing in another way, as `hidden`
            does for `size`. When the user sets this key, a preset's values for those are left out.
        bounds: Any of `at_least`, `above`, `at_most` and `below`.
    """
    metadata = {
        "doc": doc,
        "path": path,
        "plugin_or": plugin_or,
        "replaces": replaces,
        "bounds": bounds,
    }
    if isinstance(default, dict):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def build(section: type[T], values: Any, key: str) -> T:
    """Make the dataclass `section` from the values that params.yaml holds under `key`."""
    if not isinstance(values, Mapping):
        raise KilnlineError(f"{key}: expected keys and values, or {{}}, but found {values!r}.")
    fields = {field.name: field for field in dataclasses.fields(section)}  # type: ignore[arg-type]
    reject_unknown(values, fields, key)
    hints = get_type_hints(section)
    checked = {}
    for name, value in values.items():
        if value is not DEFAULT:
            checked[name] = convert(hints[name], value, f"{key}.{name}")
            _check_allowed(checked[name], fields[name], f"{key}.{name}")
    try:
        return section(**checked)
    except SettingError as error:
        raise KilnlineError(f"{key}.{error}") from None


def convert(hint: Any, value: Any, key: str) -> Any:
    """Return `value` as the type `hint`, or refuse it."""
    if dataclasses.is_dataclass(hint):
        return build(hint, value, key)  # type: ignore[arg-type]
    item_section = _listed_section(hint)
    if item_section and isinstance(value, list | tuple):
        return tuple(build(item_section, item, f"{key}.{at}") for at, item in enumerate(value))
    try:
        converted = msgspec.convert(_whole_numbers(value), hint)
    except ValueError:
        raise _wrong_value(hint, value, key) from None
    if isinstance(converted, float) and not math.isfinite(converted):
        raise _wrong_value(hint, value, key)
    _require_storable(converted, key)
    return converted


def reject_unknown(found: Iterable[Any], known: Iterable[str], key: str) -> None:
    names = list(known)
    for name in found:
        if name not in names:
            close = difflib.get_close_matches(str(name).lower(), names, n=1)
            raise UnknownKey(f"{key}.{name}".lstrip("."), names, close[0] if close else None)


def all_fields(section: Any, prefix: str) -> Iterator[tuple[str, Field]]:
    """Yield every section and setting under the dataclass `section`, with its dotted key."""
    hints = get_type_hints(section)
    for field in dataclasses.fields(section):
        key = f"{prefix}.{field.name}".lstrip(".")
        yield key, field
        if dataclasses.is_dataclass(hints[field.name]):
            yield from all_fields(hints[field.name], key)


def describe(hint: Any) -> Wording:
    """Say in words which values a type allows."""
    origin = get_origin(hint)
    arguments = get_args(hint)
    if origin in (Union, types.UnionType):
        return " or ".join(describe(option) for option in arguments if option is not types.NoneType)
    if origin is Literal:
        return "one of " + ", ".join(map(str, arguments))
    if origin is tuple:
        return f"a list in brackets, each item {describe(arguments[0])}"
    return _TYPE_NAMES.get(hint, Wording("keys and values"))


def describe_choices(built_in: tuple[str, ...]) -> Wording:
    return f"one of {', '.join(built_in)}, or MODULE:NAME" if built_in else "MODULE:NAME"


def describe_bounds(bounds: Mapping[str, float]) -> list[str]:
    return [f"{name.replace('_', ' ')} {limit}" for name, limit in bounds.items()]


def dotted(values: Any, prefix: str = "") -> dict[str, Any]:
    """Flatten nested values, so that {"a": {"b": 1}} becomes {"a.b": 1}."""
    if not isinstance(values, Mapping):
        return {prefix: values}
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= dotted(value, f"{prefix}.{key}" if prefix else str(key))
    return flat


def value_at(values: Any, key: str) -> Any:
    """Return the value under a dotted key, or None."""
    for part in key.split("."):
        values = values.get(part) if isinstance(values, Mapping) else None
    return values


def spelt(value: Any) -> str:
    """Write a single value as params.yaml would hold it."""
    if isinstance(value, bool):
        return str(value).lower()
    return "auto" if value is None else str(value)


def _wrong_value(hint: Any, value: Any, key: str) -> KilnlineError:
    return KilnlineError(f"{key}: found {value!r}. Set it to {describe(hint)}.")


def _listed_section(hint: Any) -> Any:
    """Return the dataclass of the items, if the type allows a list of sections."""
    is_union = get_origin(hint) in (Union, types.UnionType)
    for option in get_args(hint) if is_union else [hint]:
        if get_origin(option) is tuple and dataclasses.is_dataclass(get_args(option)[0]):
            return get_args(option)[0]
    return None


def _whole_numbers(value: Any) -> Any:
    """Let `1e3` count as a whole number. msgspec turns it back where a float is wanted."""
    if isinstance(value, list):
        return [_whole_numbers(item) for item in value]
    if isinstance(value, float) and value.is_integer() and abs(value) <= _LARGEST_INTEGER:
        return int(value)
    return value


def _require_storable(value: Any, key: str) -> None:
    """Refuse what YAML can hold but JSON and torch cannot, since settings end up in both."""
    if isinstance(value, Mapping) and all(isinstance(name, str) for name in value):
        for name, item in value.items():
            _require_storable(item, f"{key}.{name}")
    elif isinstance(value, list | tuple):
        for item in value:
            _require_storable(item, key)
    elif isinstance(value, str):
        if _HALF_CHARACTER.search(value):
            raise KilnlineError(f"{key}: {value!r} holds half of a character. Type it without \\u.")
    elif isinstance(value, int):
        if abs(value) > _LARGEST_INTEGER:
            raise KilnlineError(f"{key}: found {value}, which is too large. Use a smaller number.")
    elif value is not None and not (isinstance(value, float) and math.isfinite(value)):
        raise KilnlineError(f"{key}: found {value!r}. Use text, finite numbers, lists and keys.")


def _check_allowed(value: Any, field: Field, key: str) -> None:
    """Check a value, or each item of a list, against the field's bounds and built-in names."""
    bounds = field.metadata.get("bounds")
    built_in = field.metadata.get("plugin_or")
    for item in value if isinstance(value, tuple) else (value,):
        if item is None:
            continue
        if bounds and not _is_within(item, bounds):
            allowed = " and ".join(describe_bounds(bounds))
            raise KilnlineError(f"{key}: {item} is out of range. Set it to a value {allowed}.")
        if built_in is not None and item not in built_in and not is_plugin(item):
            raise KilnlineError(
                f"{key}: found {item!r}. Set it to {describe_choices(built_in)} for a function or "
                "class of your own, as in ideas:build for `build` in ideas.py."
            )


def _is_within(number: float, bounds: Mapping[str, float]) -> bool:
    limits: dict[str, Any] = {_MSGSPEC_BOUNDS[name]: limit for name, limit in bounds.items()}
    try:
        msgspec.convert(number, Annotated[float, msgspec.Meta(**limits)])
    except msgspec.ValidationError:
        return False
    return True
