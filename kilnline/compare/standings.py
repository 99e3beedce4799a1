"""The order of a sweep's rows, which only scores on the same held-out examples may decide."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kilnline.project.layout import Layout
from kilnline.runs.results import Group, Result, grouped, kept_folder
from kilnline.runs.sweep import Sweep
from kilnline.scoring.evaluation import Evaluation, read_evaluation
from kilnline.scoring.held_out import Shared, held_out_id, shared_examples


@dataclass(frozen=True)
class Standings:
    """One branch of a sweep."""

    groups: list[Group]  # with the scores that they are ranked by, and best first if they are
    is_ranked: bool
    note: str | None = None  # if its runs were scored on different held-out data


def kept_evaluation(root: Path, result: Result) -> Evaluation | None:
    """Read a run's evaluation. Returns None if it has no score, or was deleted."""
    folder = kept_folder(root, result)
    if folder is None or result.metric is None:
        return None
    return read_evaluation(Layout(folder, result.branch).evaluation)


def with_held_out(root: Path, result: Result) -> Result:
    """Fill in `held_out` from the kept run, where a sweep of an earlier release stored none."""
    if result.held_out:
        return result
    evaluation = kept_evaluation(root, result)
    return replace(result, held_out=held_out_id(evaluation)) if evaluation else result


def standings(root: Path, sweep: Sweep, branch: str) -> Standings:
    """Order the groups by their own scores, or else by those on the examples that all share."""
    results = [with_held_out(root, result) for result in sweep.results if result.branch == branch]
    scored = [result for result in results if result.value is not None]
    if len({result.held_out for result in scored if result.held_out}) < 2:
        return Standings(grouped(results), is_ranked=True)
    evaluations = list(filter(None, (kept_evaluation(root, result) for result in scored)))
    shared = shared_examples(evaluations) if len(evaluations) == len(scored) else None
    if shared is None or not shared.can_rank:
        return _unranked(branch, results, shared)
    scores = dict(zip((result.run for result in scored), shared.scores(), strict=True))
    rescored = [
        replace(result, metric=shared.label, value=scores.get(result.run)) for result in results
    ]
    note = (
        f"{branch}: The runs were scored on different held-out data, so their own scores do not "
        f"compare. They are ranked on the {shared.count:,} examples that all of them share."
    )
    return Standings(grouped(rescored), is_ranked=True, note=note)


def _unranked(branch: str, results: Sequence[Result], shared: Shared | None) -> Standings:
    """List rows with the same held-out data together, in the order in which they were run."""
    in_order = sorted(results, key=lambda result: in_number_order(result.run))
    sets = list(dict.fromkeys(result.held_out for result in in_order if result.held_out))

    def place(group: Group) -> int:
        return sets.index(group.held_out) if group.held_out in sets else len(sets)

    reason = "on different held-out data"
    if shared and shared.conflict:
        reason = f"with a different {shared.conflict}"
    note = (
        f"{branch}: The runs were scored {reason}, so their scores do not compare and they get no "
        "rank. Only rows with the same held-out data compare with each other."
    )
    return Standings(sorted(grouped(results), key=place), is_ranked=False, note=note)


def in_number_order(name: str) -> tuple[int, str]:
    """Return a key that sorts NAME-2 before NAME-10."""
    return len(name), name
