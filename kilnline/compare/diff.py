"""Everything that differs between two versions, as data. `--json` prints it."""

from dataclasses import dataclass, field
from pathlib import Path

from kilnline.compare.causes import (
    ITS_COMMAND,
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
from kilnline.scoring.evaluation import Evaluation, read_evaluation

DIFF = Format("kilnline-diff", 1)
_SCORED_STAGES = ("ingest", "tokenizer", "tokenize", "train", "evaluate")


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
        out_of_date={},
        notes=[*a.notes, *b.notes],
    )
    for side in (a, b):
        if stale := stale_stages(side):
            diff.out_of_date[side.label] = stale
    if a.repeats or b.repeats:
        diff.notes.append("Scores use every seed. All other tables use a side's first seed.")
    artifacts = _Artifacts(a, b)
    for branch in shared_branches(a, b):
        inside = _compare_branch(artifacts, branch, _only_seeds_differ(diff, branch))
        if inside != BranchDiff():
            diff.branches[branch] = inside
    diff.missing = artifacts.missing
    return diff


def shared_branches(a: Version, b: Version) -> list[str]:
    return [branch for branch in a.branches if branch in b.branches]


@dataclass
class _Artifacts:
    """Finds the outputs of two versions, and notes those that would have to be fetched."""

    a: Version
    b: Version
    missing: list[Missing] = field(default_factory=list)

    def differing(self, path: str) -> tuple[Path, Path] | None:
        """Return both sides' copies of an output, unless they are equal or one is not there."""
        if self.a.stages or self.b.stages:
            old_hash = self.a.output_hash(path)
            new_hash = self.b.output_hash(path)
            if not (old_hash and new_hash) or old_hash == new_hash:
                return None
        elif (path, self.a.data_hashes.get(path)) in self.b.data_hashes.items():  # two exports
            return None
        old = self._locate(self.a, path)
        new = self._locate(self.b, path)
        return (old, new) if old and new else None

    def evaluations(self, branch: str) -> tuple[list[Evaluation], list[Evaluation]]:
        """Return an evaluation for each seed of a, and of b. Equal outputs are not read."""
        if self.a.repeats or self.b.repeats:
            return self._seeds_evaluations(self.a, branch), self._seeds_evaluations(self.b, branch)
        pair = self.differing(f"data/{branch}/evaluation")
        if pair is None:
            return [], []
        return [read_evaluation(pair[0])], [read_evaluation(pair[1])]

    def _seeds_evaluations(self, side: Version, branch: str) -> list[Evaluation]:
        evaluations = []
        for run in side.by_seed(branch).values():
            folder = self._locate(run, f"data/{branch}/evaluation")
            if folder:
                evaluations.append(read_evaluation(folder))
        return evaluations

    def _locate(self, version: Version, path: str) -> Path | None:
        try:
            return version.locate(path)
        except MissingArtifact as missing:
            self.missing.append(Missing(missing.version, missing.path, missing.command))
            return None


def _compare_branch(artifacts: _Artifacts, branch: str, only_seeds: bool) -> BranchDiff:
    inside = BranchDiff()
    datasets = artifacts.differing(f"data/{branch}/dataset")
    if datasets:
        inside.counts = compare_counts(*datasets)
    tokenizers = artifacts.differing(f"data/{branch}/tokenizer")
    if tokenizers:
        inside.merges = compare_merges(*tokenizers)
    statistics = artifacts.differing(f"reports/{branch}/TOKENIZER_STATS.json")
    if statistics:
        inside.tokenizer = _side_by_side(*statistics)
    models = artifacts.differing(f"data/{branch}/model")
    if models:
        weights = compare_weights(*models)
        if weights.shapes or any(layer.relative_change != 0 for layer in weights.layers):
            inside.weights = weights

    old, new = artifacts.evaluations(branch)
    if old and new:
        if old != new:
            comparisons = artifacts.a.chosen_from * artifacts.b.chosen_from
            inside.scores = compare_scores(old, new, only_seeds=only_seeds, comparisons=comparisons)
    elif any(missing.path == f"data/{branch}/evaluation" for missing in artifacts.missing):
        metrics = artifacts.differing(f"reports/{branch}/metrics.json")
        if metrics:
            inside.metrics = _side_by_side(*metrics)
    return inside


def _side_by_side(a: Path, b: Path) -> list[Change]:
    """Return every value of two JSON files by its dotted key, whether it changed or not."""
    old = dotted(read_json(a))
    new = dotted(read_json(b))
    return [Change(key, old.get(key), new.get(key)) for key in old | new]


def _only_seeds_differ(diff: Diff, branch: str) -> bool:
    """Whether seeds are the only difference in all that the branch's scores depend on.

    That includes the user's own stages, and any branch whose export this one starts from.
    """
    evaluate = f"evaluate@{branch}"
    if any(evaluate in stale for stale in diff.out_of_date.values()):
        return False
    reasons = _reasons_behind(diff, branch)
    # Exports have no stages to give reasons, so any change in their data counts.
    has_other_inputs = any(change.path in reasons or not diff.stages for change in diff.inputs)
    if has_other_inputs or ITS_COMMAND in reasons:
        return False
    keys = []
    for change in diff.params:
        is_own = change.name.startswith(f"{branch}.")
        if change.name in reasons or (is_own and not change.name.startswith(f"{branch}.export.")):
            keys.append(change.name)
    return bool(keys) and all(key.endswith(".seed") for key in keys)


def _reasons_behind(diff: Diff, branch: str) -> set[str]:
    """Collect why the branch's stages up to `evaluate` differ, and why the stages before do."""
    because = {change.stage: change.because for change in diff.stages}
    pending = [f"{stage}@{branch}" for stage in _SCORED_STAGES]
    reasons = set()
    while pending:
        own = because.pop(pending.pop(), [])
        reasons.update(own)
        pending += own
    return reasons
