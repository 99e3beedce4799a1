"""Everything that differs between two versions, as data. `--json` prints it."""

from dataclasses import dataclass, field
from pathlib import Path

from kilnline.core.files import read_json
from kilnline.core.formats import Format
from kilnline.core.schema import dotted
from kilnline.diff.causes import (
    Change,
    InputChange,
    StageChange,
    changed_inputs,
    changed_stages,
    changed_values,
    stale_stages,
)
from kilnline.diff.contents import Count, Merges, compare_counts, compare_merges
from kilnline.diff.scores import Scores, compare_scores
from kilnline.diff.version import MissingArtifact, Version
from kilnline.diff.weights import Weights, compare_weights
from kilnline.scoring.evaluation import read_evaluation

DIFF = Format("kilnline-diff", 1)


@dataclass(frozen=True)
class Missing:
    version: str
    path: str
    command: str


@dataclass
class BranchDiff:
    """A part is None where nothing differs, or where one side lacks it."""

    counts: list[Count] | None = None
    merges: Merges | None = None
    tokenizer: list[Change] | None = None
    weights: Weights | None = None
    scores: Scores | None = None


@dataclass
class Diff:
    a: str
    b: str
    params: list[Change]
    inputs: list[InputChange]
    stages: list[StageChange]
    out_of_date: dict[str, list[str]]  # version -> stages that have yet to run on its inputs
    branches: dict[str, BranchDiff] = field(default_factory=dict)
    missing: list[Missing] = field(default_factory=list)


def compare(a: Version, b: Version) -> Diff:
    diff = Diff(
        a=a.label,
        b=b.label,
        params=changed_values(a.params, b.params),
        inputs=changed_inputs(a, b),
        stages=changed_stages(a, b),
        out_of_date={side.label: stale for side in (a, b) if (stale := stale_stages(side))},
    )

    def differing(path: str) -> tuple[Path, Path] | None:
        if a.stages or b.stages:
            hashes = a.output_hash(path), b.output_hash(path)
            if not all(hashes) or hashes[0] == hashes[1]:
                return None
        elif path in a.data_hashes and a.data_hashes[path] == b.data_hashes.get(path):
            return None
        found = []
        for side in (a, b):
            try:
                found.append(side.locate(path))
            except MissingArtifact as missing:
                diff.missing.append(Missing(missing.version, missing.path, missing.command))
        return (found[0], found[1]) if len(found) == 2 and found[0] and found[1] else None

    for branch in (name for name in a.branches if name in b.branches):
        inside = BranchDiff()
        if pair := differing(f"data/{branch}/dataset"):
            inside.counts = compare_counts(*pair)
        if pair := differing(f"data/{branch}/tokenizer"):
            inside.merges = compare_merges(*pair)
        if pair := differing(f"reports/{branch}/TOKENIZER_STATS.json"):
            one, two = (dotted(read_json(path)) for path in pair)
            inside.tokenizer = [Change(key, one.get(key), two.get(key)) for key in one | two]
        if pair := differing(f"data/{branch}/model"):
            weights = compare_weights(*pair)
            if weights.shapes or any(layer.relative_change != 0 for layer in weights.layers):
                inside.weights = weights
        if pair := differing(f"data/{branch}/evaluation"):
            old, new = map(read_evaluation, pair)
            inside.scores = compare_scores(old, new) if old != new else None
        if inside != BranchDiff():
            diff.branches[branch] = inside
    return diff
