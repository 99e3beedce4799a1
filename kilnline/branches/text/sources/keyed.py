"""A row whose keys are looked up by their usual names, and that knows which of them were read."""

import json
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from kilnline.core.unread import is_metadata, unread_notes

_LONGEST_SHOWN = 200  # characters of a row's keys


class BadRow(Exception):
    """A row cannot be read. Both sentences lack their full stop."""

    def __init__(self, problem: str, fix: str) -> None:
        super().__init__(f"{problem}. {fix}")
        self.problem = problem
        self.fix = fix


@lru_cache(maxsize=1024)
def usual_name(key: object) -> str:
    """Return a key as it is compared: in small letters, with underscores between its words."""
    return re.sub(r"[\s-]+", "_", str(key).strip().lower())


class Keyed:
    """`rename` gives the usual name for keys of the user's own."""

    def __init__(self, values: Mapping[Any, Any], rename: Mapping[str, str]) -> None:
        renamed = {usual_name(own): usual_name(usual) for own, usual in rename.items()}
        self._values = values
        self._read: set[Any] = set()
        self._keys: dict[str, Any] = {}  # the row's own, by their usual names
        for key in values:
            name = usual_name(key)
            if name in renamed:
                self._keys[renamed[name]] = key
            else:
                self._keys.setdefault(name, key)

    def names(self) -> list[str]:
        return list(self._keys)

    def has(self, *names: str) -> bool:
        """Whether all of these keys are there, even as nulls."""
        return all(name in self._keys for name in names)

    def peek(self, name: str) -> Any:
        """Return a key's value without counting it as read. It is None if the key is absent."""
        value = self._values[self._keys[name]] if name in self._keys else None
        return None if isinstance(value, float) and value != value else value  # pandas' null

    def first(self, *names: str) -> str | None:
        """Return the first of these keys that holds more than a null."""
        return next((name for name in names if self.peek(name) is not None), None)

    def take(self, *names: str) -> Any:
        """Return the first value that is not null under these keys, and count its key as read."""
        name = self.first(*names)
        if name is None:
            return None
        self._read.add(self._keys[name])
        return self.peek(name)

    def rest(self, metadata: tuple[str, ...]) -> dict[Any, Any]:
        """Return the keys and values that were not taken and are no metadata."""
        known = {self._keys[name] for name in (*metadata, "metadata") if name in self._keys}
        known |= self._read
        return {
            key: value
            for key, value in self._values.items()
            if key not in known and not is_metadata(usual_name(key))
        }

    def unread(self, metadata: tuple[str, ...], fix: str, inside: str = "") -> list[str]:
        """Return a note for each key of the `rest` that holds text."""
        rest = self.rest(metadata)
        return unread_notes(rest, (), fix, inside) if rest else []

    def described(self) -> str:
        return ", ".join(map(str, self._values))[:_LONGEST_SHOWN] or "no keys"


def is_structure(value: Any) -> bool:
    """Whether a value is a list or a mapping, or is text that begins as their JSON does."""
    if isinstance(value, str):
        return value.lstrip().startswith(("[", "{"))
    return isinstance(value, list | dict)


def from_json(value: Any, name: str) -> Any:
    """Return a value that may be stored as a string of JSON, as tables must store it."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except (ValueError, RecursionError) as error:
        raise BadRow(f"{name} is not valid JSON ({error})", "Correct it") from None
