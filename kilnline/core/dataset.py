"""The manifest that every branch's ingest stage writes beside its data."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kilnline.core.formats import Format

MANIFEST_FILE = "dataset.json"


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
    """`description` says where the data came from. `counts` is examples by split, then by group."""
    common = {"source": source, "description": description, "params": params, "counts": counts}
    kind.write(folder / MANIFEST_FILE, common | details)
