"""An environment's replies: making them plain JSON, and finding what in them goes unread."""

import json
import math
from collections.abc import Collection, Mapping
from typing import Any

from kilnline.core.errors import Wording
from kilnline.core.unread import holds_text, is_metadata, unread_note

_READ = ("observation", "reward", "done")


class NotJson(ValueError):
    """Names a value that JSON cannot hold, by its path in the reply."""


def as_json(reply: Mapping[str, Any]) -> dict[str, Any]:
    """Copy a reply as a server would send it, with numpy's and torch's values as Python's."""
    try:
        return json.loads(json.dumps(_plain(reply, "")))
    except RecursionError:
        raise NotJson("it contains itself, or is nested too deeply") from None


def _plain(value: Any, path: str) -> Any:
    if hasattr(value, "tolist"):  # an array, a tensor or one of their scalars
        value = value.tolist()
    if isinstance(value, Mapping):
        fields = {}
        for key, item in value.items():
            name = _plain(key, f"a key of {path or 'it'}")
            if isinstance(name, list | dict):
                raise NotJson(f"{path or 'it'} has a key of the type {type(key).__name__}")
            fields[name] = _plain(item, f"{path}.{name}" if path else str(name))
        return fields
    if isinstance(value, list | tuple):
        return [_plain(item, f"{path}[{at}]") for at, item in enumerate(value)]
    if isinstance(value, float) and not math.isfinite(value):
        raise NotJson(f"{path} is {value}")
    if isinstance(value, str) and value != value.encode(errors="replace").decode():
        raise NotJson(f"{path} holds half of a surrogate pair")
    if not isinstance(value, str | int | float | None):
        raise NotJson(f"{path} has the type {type(value).__name__}")
    return value


def unread_in_reply(reply: Mapping[str, Any], read: Collection[str] | None, fix: str) -> list[str]:
    """Return a note for each key that holds text which the policy is never shown.

    `read` has the dotted paths that are taken from the observation, or is None if all of it is.
    `fix` says how to have another of its fields read.
    """
    move = Wording("to have it read, move it into `observation`")
    notes = [_note(key, move) for key in _unread_paths(reply, _READ)]
    observation = reply.get("observation")
    if read is not None and isinstance(observation, dict):
        for path in _unread_paths(observation, read):
            notes.append(_note(f"observation.{path}", fix))
    return notes


def _unread_paths(fields: Mapping[str, Any], read: Collection[str], prefix: str = "") -> list[str]:
    paths = []
    for key, value in fields.items():
        path = prefix + key
        if path in read or is_metadata(key.lower()):
            continue
        is_partly_read = any(name.startswith(f"{path}.") for name in read)
        if is_partly_read and isinstance(value, dict):
            paths += _unread_paths(value, read, f"{path}.")
        elif holds_text(value):
            paths.append(path)
    return paths


def _note(path: str, fix: str) -> str:
    return unread_note(path, fix, "replies with text under")
