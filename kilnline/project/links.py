"""Lets DVC watch the files that params name.

A dependency in dvc.yaml must be a path that exists, but a source may be `builtin` or `hf://...`.
So stages depend on `data/links/BRANCH.SECTION`: a symbolic link when that section names a local
path, and a placeholder otherwise.
"""

import dataclasses
import os
from pathlib import Path
from typing import Any

from kilnline.core.locations import local_path

LINKS = Path("data/links")
PLACEHOLDER = "Becomes a link when this section of params.yaml names a local path.\n"


def refresh_links(root: Path, branch: str, settings: Any) -> None:
    locations = {"source": settings.source}
    for section in ("data", "tokenizer", "model"):
        locations[section] = _location_in(getattr(settings, section))
    for section, location in locations.items():
        _point(root / LINKS / f"{branch}.{section}", location)


def _location_in(section: Any) -> str | None:
    names = [field.name for field in dataclasses.fields(section) if field.metadata.get("path")]
    return getattr(section, names[0]) if names else None


def _point(link: Path, location: str | None) -> None:
    target = local_path(location)
    link.parent.mkdir(parents=True, exist_ok=True)
    scratch = link.with_name(f".{link.name}.{os.getpid()}.partial")
    if target is None or not target.exists():
        if link.is_file() and not link.is_symlink():
            return
        scratch.write_text(PLACEHOLDER)
    else:
        # Relative where the user's path is, so that a committed link works in another clone.
        is_absolute = os.path.isabs(os.path.expanduser(location or ""))
        text = (
            str(target) if is_absolute else os.path.relpath(target.resolve(), link.parent.resolve())
        )
        if link.is_symlink() and os.readlink(link) == text:
            return
        scratch.symlink_to(text)
    scratch.replace(link)
