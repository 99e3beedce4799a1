"""What a `source` value can be: `builtin`, a Hub data set, a server, or a local path."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from kilnline.core.schema import SettingError

BUILTIN = "builtin"
ORIGIN_VARIABLE = "KILNLINE_ORIGIN"
_HUB = re.compile(r"hf://(?:datasets/)?([\w.-]+/[\w.-]+)(?:@([\w./-]+))?/?")


class HubDataset(NamedTuple):
    name: str
    revision: str | None


def origin() -> Path:
    """The user's project folder, also while a stage runs in a snapshot of it."""
    return Path(os.environ.get(ORIGIN_VARIABLE) or Path.cwd())


def hub_dataset(location: str, key: str = "source") -> HubDataset | None:
    if not location.startswith("hf://"):
        return None
    match = _HUB.fullmatch(location)
    if match is None:
        raise SettingError(key, f"cannot read {location!r}. Write hf://OWNER/NAME[@REVISION].")
    return HubDataset(match[1], match[2])


def local_path(location: str | None) -> Path | None:
    """The path that a value names, or None. Relative paths start at the project folder."""
    if not location or location == BUILTIN or "://" in location:
        return None
    return origin() / os.path.expanduser(location)


def check_location(location: str | None, key: str, *, hub: bool = True) -> None:
    """Refuse a value that is neither `builtin`, a Hub data set nor an existing path."""
    if location is None or location == BUILTIN or (hub and hub_dataset(location, key)):
        return
    path = local_path(location)
    if path is None or not os.path.exists(path):
        others = ", builtin or hf://OWNER/NAME" if hub and key == "source" else ""
        raise SettingError(key, f"{location!r} does not exist. Give an existing path{others}.")
