"""Differences inside a data set and a tokenizer."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kilnline.core.files import read_json
from kilnline.core.formats import MANIFEST_FILE
from kilnline.export.folder import EXPORT_FILE


@dataclass(frozen=True)
class Count:
    split: str
    group: str
    a: int
    b: int


@dataclass(frozen=True)
class Merges:
    a: int
    b: int
    added: list[list[str]]
    lost: list[list[str]]


def compare_counts(a: Path, b: Path) -> list[Count]:
    one, two = _counts(a), _counts(b)
    return [Count(*key, one.get(key, 0), two.get(key, 0)) for key in sorted(one | two)]


def _counts(folder: Path) -> dict[tuple[str, str], int]:
    is_export = (folder / EXPORT_FILE).exists()
    manifest = read_json(folder / (EXPORT_FILE if is_export else MANIFEST_FILE))
    counts: Mapping[str, Any] = (manifest["dataset"] if is_export else manifest)["counts"]
    return {(split, group): n for split, groups in counts.items() for group, n in groups.items()}


def compare_merges(a: Path, b: Path) -> Merges | None:
    """None where there is no tokenizer.json, as for images."""
    if not all((folder / "tokenizer.json").exists() for folder in (a, b)):
        return None
    one, two = _merges(a), _merges(b)
    added = [list(pair) for pair in two if pair not in one]
    return Merges(len(one), len(two), added, [list(pair) for pair in one if pair not in two])


def _merges(folder: Path) -> dict[tuple[str, ...], None]:
    merges = read_json(folder / "tokenizer.json")["model"].get("merges", [])
    # Older tokenizers wrote a merge as one string.
    return dict.fromkeys(tuple(one.split(" ") if isinstance(one, str) else one) for one in merges)
