"""Every stored format names itself and its version."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kilnline.core.errors import KilnlineError
from kilnline.core.files import read_json, write_json


@dataclass(frozen=True)
class Format:
    name: str
    version: int

    def stamp(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        return {"format": self.name, "format_version": self.version, **fields}

    def check(self, stored: Any, place: Path | str) -> dict[str, Any]:
        found = stored.get("format") if isinstance(stored, dict) else None
        if found != self.name:
            raise KilnlineError(
                f"{place}: expected the format {self.name!r} but found {found!r}. Check the path."
            )
        version = stored.get("format_version")
        if not isinstance(version, int) or not 1 <= version <= self.version:
            raise KilnlineError(
                f"{place}: {self.name} version {version!r} is not one that this release reads "
                f"(up to {self.version}). Upgrade kilnline."
            )
        return stored

    def write(self, path: Path, fields: Mapping[str, Any]) -> None:
        write_json(path, self.stamp(fields))

    def read(self, path: Path) -> dict[str, Any]:
        return self.check(read_json(path), path)
