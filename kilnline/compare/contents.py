"""Differences inside a data set and a tokenizer."""

from dataclasses import dataclass
from pathlib import Path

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
    """Count the examples of two data sets, by split and group."""
    old = _counts(a)
    new = _counts(b)
    return [Count(*key, old.get(key, 0), new.get(key, 0)) for key in sorted(old | new)]


def _counts(folder: Path) -> dict[tuple[str, str], int]:
    if (folder / EXPORT_FILE).exists():
        dataset = read_json(folder / EXPORT_FILE)["dataset"]
    else:
        dataset = read_json(folder / MANIFEST_FILE)
    return {
        (split, group): count
        for split, groups in dataset["counts"].items()
        for group, count in groups.items()
    }


def compare_merges(a: Path, b: Path) -> Merges | None:
    """Compare two BPE tokenizers. Returns None where there is none, as for images."""
    if not all((folder / "tokenizer.json").exists() for folder in (a, b)):
        return None
    old = _merges(a)
    new = _merges(b)
    added = [list(pair) for pair in new if pair not in old]
    lost = [list(pair) for pair in old if pair not in new]
    return Merges(len(old), len(new), added, lost)


def _merges(folder: Path) -> dict[tuple[str, ...], None]:
    """Return the merges as the keys of a dict, which keeps their order and finds one quickly."""
    merges = read_json(folder / "tokenizer.json")["model"].get("merges", [])
    # Older tokenizers wrote a merge as one string.
    pairs = [merge.split(" ") if isinstance(merge, str) else merge for merge in merges]
    return dict.fromkeys(map(tuple, pairs))
