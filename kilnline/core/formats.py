"""Every stored format names itself and its version."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from kilnline.core.errors import RESTORE, KilnlineError
from kilnline.core.files import read_json, write_json

EXPORT_FILE = "kilnline.json"  # the manifest, which marks a model's folder as ours
MANIFEST_FILE = "dataset.json"  # a data set's
# A safetensors file, under an ending that no tool takes for weights.
LINEAGE_FILE = "lineage.index"


class _Stored(dict[str, Any]):
    """A stored file's fields. A missing one is damage to report, not a bug."""

    def __init__(self, fields: Mapping[str, Any], place: Path | str) -> None:
        super().__init__(fields)
        self._place = place

    def __missing__(self, key: str) -> NoReturn:
        raise KilnlineError(f"{self._place} lacks {key!r}. {RESTORE}")


@dataclass(frozen=True)
class Format:
    name: str
    version: int

    def stamp(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        return {"format": self.name, "format_version": self.version, **fields}

    def check(self, stored: Any, place: Path | str) -> dict[str, Any]:
        """Return the stored fields, if they are of this format and of a version that we read."""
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
        return _Stored(stored, place)

    def write(self, path: Path, fields: Mapping[str, Any]) -> None:
        write_json(path, self.stamp(fields))

    def read(self, path: Path) -> dict[str, Any]:
        return self.check(read_json(path), path)


def write_manifest(
    folder: Path,
    kind: Format,
    *,
    source: str,
    description: str,
    params: Mapping[str, Any],
    counts: Mapping[str, Mapping[str, int]],
    **details: Any,
) -> None:
    """Write a data set's manifest.

    `description` says where the data came from. `counts` holds examples by split, then by group.
    """
    common = {"source": source, "description": description, "params": params, "counts": counts}
    kind.write(folder / MANIFEST_FILE, common | details)
