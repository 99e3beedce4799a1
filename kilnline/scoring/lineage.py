"""What a model has been trained on, by its own run and by every run that it started from.

An export holds its lineage. A run that starts from the export inherits it, drops the held-out
examples that it lists, and adds a record of its own. So it follows a chain of any length, and
needs none of the earlier runs or their data.
"""

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from kilnline.core.errors import RESTORE, KilnlineError, listed
from kilnline.core.formats import LINEAGE_FILE, Format

LINEAGE = Format("kilnline-lineage", 1)

Record = dict[str, np.ndarray]  # one run's training data, in the terms of its branch


@dataclass(frozen=True)
class Lineage:
    records: list[Record] = field(default_factory=list)  # oldest first
    unknown: list[str] = field(default_factory=list)  # models of the chain that left no record

    def then(self, record: Record) -> "Lineage":
        """Return the lineage after one more run. Training on the same data again adds nothing."""
        if any(_digest(record) == _digest(earlier) for earlier in self.records):
            return self
        return Lineage([*self.records, record], self.unknown)

    def write(self, folder: Path) -> None:
        arrays = {
            f"{number}/{name}": np.ascontiguousarray(array)
            for number, record in enumerate(self.records)
            for name, array in record.items()
        }
        header = {"records": len(self.records), "unknown": self.unknown, "sha256": _digest(arrays)}
        content = save(arrays, {"kilnline": json.dumps(LINEAGE.stamp(header))})
        (folder / LINEAGE_FILE).write_bytes(content)

    def sentences(self, dropped: int, total: int, examples: str) -> list[str]:
        """Say what earlier training means for the scores. `examples` is a word like "documents"."""
        sentences = []
        if dropped:
            sentences.append(
                f"Dropped from the scores: {dropped:,} of {total:,} held-out {examples}, which "
                "the model had already been trained on."
            )
        if self.unknown:
            sentences.append(
                f"What {listed(self.unknown)} was trained on is unknown. It may have seen the "
                f"held-out {examples}, which would flatter these scores."
            )
        return sentences

    def metrics(self, dropped: int) -> dict[str, Any]:
        """Return the same facts for metrics.json, or none for a model that began at random."""
        if not (self.records or self.unknown):
            return {}
        return {"earlier_training": {"held_out_dropped": dropped, "is_known": not self.unknown}}


def read_lineage(folder: Path, start: str | None = None) -> Lineage:
    """Read the lineage in `folder`. Without one, the model named `start` counts as unknown."""
    path = folder / LINEAGE_FILE
    if not path.is_file():
        return Lineage(unknown=[start] if start else [])
    damaged = KilnlineError(f"{path} is damaged. {RESTORE}")
    try:
        with safe_open(path, "numpy") as file:
            header = LINEAGE.check(json.loads(file.metadata()["kilnline"]), path)
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, ValueError, KeyError, TypeError):
        raise damaged from None
    if _digest(arrays) != header["sha256"]:
        raise damaged
    records: list[Record] = [{} for _ in range(header["records"])]
    for key, array in arrays.items():
        number, _, name = key.partition("/")
        records[int(number)][name] = array
    return Lineage(records, header["unknown"])


def inherit_lineage(start: Path, commit: str | None, folder: Path) -> None:
    """Copy the lineage of the model in `start`. One from the Hub, which has a commit, has none."""
    if commit is None and (start / LINEAGE_FILE).is_file():
        read_lineage(start).write(folder)


def _digest(arrays: Record) -> str:
    digest = hashlib.sha256()
    for name in sorted(arrays):
        digest.update(f"{name} {arrays[name].shape}".encode())
        digest.update(arrays[name].tobytes())
    return digest.hexdigest()
