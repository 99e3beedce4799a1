"""Every kept run, group of seeds and sweep as the rows of one table, newest first."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from kilnline.compare.links import Side
from kilnline.config.layers import AUTO
from kilnline.core.errors import KilnlineError
from kilnline.core.yaml_files import read_yaml
from kilnline.runs.records import SWEEPS
from kilnline.runs.results import Group, Result, grouped, is_seed_key
from kilnline.runs.summaries import DAMAGE, Summary, chosen_params, describe_damage, run_summaries
from kilnline.runs.sweep import SWEEP_FILE, Sweep, read_sweep

_KINDS = ("run", "group", "sweep")  # of equally new rows, a later kind stands higher
_UNDATED = datetime.min.replace(tzinfo=UTC)

Changes = dict[str, str]  # by dotted key, the values that differ from the project's


@dataclass(frozen=True)
class Entry:
    """One branch of a run, of a group of seeds or of a sweep."""

    kind: Literal["run", "group", "sweep"]
    name: str
    branch: str | None = None
    finished: datetime | None = None
    deployment: str | None = None
    changes: Changes = field(default_factory=dict)
    scores: Group | None = None  # None without a score, or if its runs' scores do not compare
    sweep: str | None = None  # the one that it is, or is a part of
    is_part: bool = False  # of a sweep that has a row of its own
    has_report: bool = False
    runs: tuple[str, ...] = ()  # those of its runs that are kept and readable
    planned: int = 1  # its runs, with those that failed, were deleted or have yet to end
    damage: str | None = None

    @property
    def remark(self) -> str:
        """Say what a row of several runs is."""
        if self.kind == "run":
            return ""
        if self.damage:
            return self.kind
        kept = len(self.runs)
        count = str(kept) if kept == self.planned else f"{kept} of {self.planned}"
        return f"{count} seeds" if self.kind == "group" else f"sweep, {count} runs"

    @property
    def side(self) -> Side | None:
        """What ticking the row adds to a comparison, if it can be ticked."""
        if self.kind == "sweep" or not self.runs:
            return None
        return Side(self.kind, self.name)

    @property
    def scale(self) -> tuple[str | None, str | None] | None:
        """The score's metric and held-out data. Two scores compare only if these are equal."""
        return (self.scores.scored[0].metric, self.scores.held_out) if self.scores else None


@dataclass(frozen=True)
class Overview:
    entries: list[Entry]
    notes: list[str]


def overview(root: Path) -> Overview:
    summaries = {summary.name: summary for summary in run_summaries(root)}
    notes = []
    try:
        changes_of = _against_project(root)
    except KilnlineError as error:
        notes.append(f"{error} Until then, each run shows only the overrides that it was given.")
        changes_of = _overrides
    changes = {name: changes_of(summary) for name, summary in summaries.items()}

    entries = []
    sweep_of: dict[str, str | None] = {}
    for file in sorted((root / SWEEPS).glob(f"[!.]*/{SWEEP_FILE}")):
        try:
            own = _sweep_entries(read_sweep(file), summaries, changes)
        except DAMAGE as error:
            damage = describe_damage(error).replace(str(file), file.name)
            own = [Entry("sweep", file.parent.name, damage=damage)]
        entries += own
        sweep_of |= {run: entry.sweep for entry in own for run in entry.runs}
    for name, summary in summaries.items():
        entries += _run_entries(summary, changes[name], sweep_of.get(name))
    entries.sort(key=_recency, reverse=True)
    return Overview(entries, notes)


def _recency(entry: Entry) -> tuple[datetime, int]:
    return entry.finished or _UNDATED, _KINDS.index(entry.kind)


def _against_project(root: Path) -> Callable[[Summary], Changes]:
    """Return a function that sets a run's params.yaml against the project's, as that is now."""
    raw = read_yaml(root / "params.yaml")
    if not isinstance(raw, dict):
        raise KilnlineError("params.yaml has no keys. Restore it.")
    project_params = functools.cache(functools.partial(chosen_params, raw))

    def changes(summary: Summary) -> Changes:
        project = project_params(tuple(result.branch for result in summary.results))
        return {
            key: summary.params.get(key, AUTO)
            for key in summary.params | project
            if summary.params.get(key) != project.get(key)
        }

    return changes


def _overrides(summary: Summary) -> Changes:
    parts = (override.partition("=") for override in summary.overrides)
    return {key: value for key, _, value in parts}


def _bearing_on(branch: str, summary: Summary, changes: Changes) -> Changes:
    """Leave out the keys of the run's other branches, unless this one starts from their model."""
    others = {result.branch for result in summary.results}
    while branch in others:
        others.remove(branch)
        branch = summary.params.get(f"{branch}.model.checkpoint", "").partition("@")[0]
    return {key: value for key, value in changes.items() if key.partition(".")[0] not in others}


def _run_entries(summary: Summary, changes: Changes, sweep: str | None) -> list[Entry]:
    finished = _time(summary)
    if summary.damage:
        return [Entry("run", summary.name, finished=finished, damage=summary.damage)]
    run = Entry(
        "run",
        summary.name,
        finished=finished,
        deployment=summary.deployment,
        sweep=sweep,
        is_part=sweep is not None,
        runs=(summary.name,),
    )
    entries = [
        replace(
            run,
            branch=result.branch,
            changes=_bearing_on(result.branch, summary, changes),
            scores=_best_group([result]),
            has_report=result.branch in summary.reports,
        )
        for result in summary.results
    ]
    return entries or [run]


def _sweep_entries(
    sweep: Sweep, summaries: Mapping[str, Summary], changes: Mapping[str, Changes]
) -> list[Entry]:
    """Return the rows of a sweep and of its groups of seeds. `--seeds` alone makes one group."""

    def entry(
        kind: Literal["group", "sweep"], name: str, stored: Sequence[Result], planned: int
    ) -> Entry:
        branch = stored[0].branch
        kept = _still_kept(stored, summaries)
        runs = [summaries[result.run] for result in kept]
        return Entry(
            kind,
            name,
            branch=branch,
            finished=max(filter(None, map(_time, runs)), default=None),
            deployment=runs[0].deployment if runs else None,
            changes=_merged([_bearing_on(branch, run, changes[run.name]) for run in runs]),
            scores=_best_group(kept),
            sweep=sweep.name,
            runs=tuple(run.name for run in runs),
            planned=planned,
        )

    entries = []
    for branch in sweep.branches:
        groups = sweep.groups(branch)
        if [group.name for group in groups] == [sweep.name]:
            entries.append(entry("group", sweep.name, groups[0].results, sweep.planned))
            continue
        stored = [result for result in sweep.results if result.branch == branch]
        entries.append(entry("sweep", sweep.name, stored, sweep.planned))
        for group in groups:
            part = entry("group", group.name, group.results, len(group.results))
            if part.planned > 1 and part.runs:
                entries.append(replace(part, is_part=True))
    return entries


def _still_kept(stored: Sequence[Result], summaries: Mapping[str, Summary]) -> list[Result]:
    """Return a sweep's results as its runs have them, without runs that were since replaced."""
    kept = []
    for result in stored:
        summary = summaries.get(result.run)
        if result.error or summary is None or result.finished not in (None, summary.finished):
            continue
        kept += [
            replace(own, group=result.group, values=result.values)
            for own in summary.results
            if own.branch == result.branch
        ]
    return kept


def _best_group(results: Sequence[Result]) -> Group | None:
    """Return the group of seeds that scored best, unless the scores are of different data."""
    scales = {(result.metric, result.held_out) for result in results if result.value is not None}
    return grouped(results)[0] if len(scales) == 1 else None


def _merged(changes: Sequence[Changes]) -> Changes:
    """List each key's values among several runs. The seeds go without saying."""
    merged = {}
    for key in dict.fromkeys(key for own in changes for key in own):
        values = {own.get(key) for own in changes}
        if len(values) == 1:
            merged[key] = changes[0][key]
        elif not is_seed_key(key):
            merged[key] = f"({len(values)} values)"
    return merged


def _time(summary: Summary) -> datetime | None:
    return datetime.fromisoformat(summary.finished).astimezone(UTC) if summary.finished else None
