"""Everything that differs between two versions, as data. `--json` prints it."""

from dataclasses import dataclass, field
from pathlib import Path

from kilnline.compare.causes import (
    Change,
    InputChange,
    StageChange,
    changed_inputs,
    changed_params,
    changed_stages,
    stale_stages,
)
from kilnline.compare.contents import Count, Merges, compare_counts, compare_merges
from kilnline.compare.scores import Scores, compare_scores
from kilnline.compare.version import MissingArtifact, Version
from kilnline.compare.weights import Weights, compare_weights
from kilnline.config.schema import dotted
from kilnline.core.files import read_json
from kilnline.core.formats import Format
from kilnline.project.fingerprint import STAGES
from kilnline.scoring.evaluation import Evaluation, read_evaluation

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
    metrics: list[Change] | None = None  # from git, in place of scores that are missing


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
    notes: list[str] = field(default_factory=list)  # on a side that is a sweep


def compare(a: Version, b: Version) -> Diff:
    diff = Diff(
        a=a.label,
        b=b.label,
        params=changed_params(a, b),
        inputs=changed_inputs(a, b),
        stages=changed_stages(a, b),
        out_of_date={side.label: stale for side in (a, b) if (stale := stale_stages(side))},
        notes=[*a.notes, *b.notes],
    )
    if a.repeats or b.repeats:
        diff.notes.append("Scores use every seed. All other tables use a side's first seed.")

    def located(version: Version, path: str) -> Path | None:
        try:
            return version.locate(path)
        except MissingArtifact as missing:
            diff.missing.append(Missing(missing.version, missing.path, missing.command))
            return None

    def differing(path: str) -> tuple[Path, Path] | None:
        if a.stages or b.stages:
            hashes = a.output_hash(path), b.output_hash(path)
            if not all(hashes) or hashes[0] == hashes[1]:
                return None
        elif path in a.data_hashes and a.data_hashes[path] == b.data_hashes.get(path):
            return None
        one, two = located(a, path), located(b, path)
        return (one, two) if one and two else None

    def evaluations(branch: str) -> list[list[Evaluation]]:
        """For each side, one for each seed."""
        path = f"data/{branch}/evaluation"
        if not (a.repeats or b.repeats):
            return [[read_evaluation(folder)] for folder in differing(path) or ()]
        sides = []
        for side in (a, b):
            folders = [located(run, path) for run in side.by_seed(branch).values()]
            sides.append([read_evaluation(folder) for folder in folders if folder])
        return sides if all(sides) else []

    for branch in (name for name in a.branches if name in b.branches):
        inside = BranchDiff()
        if pair := differing(f"data/{branch}/dataset"):
            inside.counts = compare_counts(*pair)
        if pair := differing(f"data/{branch}/tokenizer"):
            inside.merges = compare_merges(*pair)
        if pair := differing(f"reports/{branch}/TOKENIZER_STATS.json"):
            inside.tokenizer = _side_by_side(*pair)
        if pair := differing(f"data/{branch}/model"):
            weights = compare_weights(*pair)
            if weights.shapes or any(layer.relative_change != 0 for layer in weights.layers):
                inside.weights = weights
        if (sides := evaluations(branch)) and sides[0] != sides[1]:
            inside.scores = compare_scores(
                sides[0],
                sides[1],
                only_seeds=_only_seeds_differ(diff, branch),
                comparisons=a.chosen_from * b.chosen_from,
            )
        is_missing = any(one.path == f"data/{branch}/evaluation" for one in diff.missing)
        if is_missing and not sides and (pair := differing(f"reports/{branch}/metrics.json")):
            inside.metrics = _side_by_side(*pair)
        if inside != BranchDiff():
            diff.branches[branch] = inside
    return diff


def _side_by_side(a: Path, b: Path) -> list[Change]:
    one, two = dotted(read_json(a)), dotted(read_json(b))
    return [Change(key, one.get(key), two.get(key)) for key in one | two]


def _only_seeds_differ(diff: Diff, branch: str) -> bool:
    """Of all that the branch's scores depend on."""
    causes = {one.name for one in diff.params if one.name.startswith(f"{branch}.")}
    causes -= {key for key in causes if key.startswith(f"{branch}.export.")}
    scoring = [f"{stage}@{branch}" for stage in STAGES if stage not in ("export", "report")]
    reasons = {why for one in diff.stages if one.stage in scoring for why in one.because}
    # Exports have no stages, and name their data instead.
    files = {one.path for one in diff.inputs if one.path in reasons or not diff.stages}
    is_current = not any(set(stale) & set(scoring) for stale in diff.out_of_date.values())
    return is_current and bool(causes) and not files and all(k.endswith(".seed") for k in causes)
