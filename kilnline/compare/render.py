"""A diff as tables, for a terminal, a pull request or a page."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from statistics import stdev
from typing import Any

from kilnline.compare.causes import Change
from kilnline.compare.contents import Count, Merges
from kilnline.compare.diff import BranchDiff, Diff, shared_branches
from kilnline.compare.scores import Scores, Verdict
from kilnline.compare.version import MissingArtifact, Version
from kilnline.compare.weights import Weights
from kilnline.core.errors import listed
from kilnline.engine.history import TRAINING, TRAINING_FILE
from kilnline.report.charts import Figure
from kilnline.report.curves import Curves, Training, colour_of, overlaid_losses, told_apart
from kilnline.report.page import Section, comparison_page
from kilnline.scoring.evaluation import Cell, Table
from kilnline.scoring.seeds import FEWEST_SEEDS
from kilnline.scoring.tables import Link, escape_markdown, format_cell, plain_table, titled_markdown

_MOST_SHAPES = 20
_CLAIMS: dict[Verdict, str] = {
    "better": "{b} is better than {a}",
    "worse": "{b} is worse than {a}",
    "within noise": "{b} is within noise of {a}",
    "unproven": "{b} looks {looks} than {a}, but that may be seed variance",
    "luck of the seed": "{b} differs from {a} only by seed variance",
    "same": "{b} scored the same as {a} on every example that they share",
    "too few pairs": "{a} and {b} share too few held-out examples for a verdict",
}


def as_text(diff: Diff) -> str:
    parts = [*map(format_cell, (*_answers(diff), *_notes(diff))), f"a: {diff.a}\nb: {diff.b}"]
    return "\n\n".join([*parts, *map(plain_table, _tables(diff))])


def as_markdown(diff: Diff) -> str:
    answers = (f"**{escape_markdown(answer)}**" for answer in _answers(diff))
    parts = [f"## {escape_markdown(_title(diff))}", *answers, *map(escape_markdown, _notes(diff))]
    return "\n\n".join([*parts, *map(titled_markdown, _tables(diff))])


def as_page(diff: Diff, a: Version, b: Version, links: Sequence[Link] = ()) -> str:
    causes = _cause_tables(diff)
    sections = [Section("What changed", summary=causes)] if causes else []
    for branch in shared_branches(a, b):
        inside = diff.branches.get(branch, BranchDiff())
        section = Section(
            branch,
            summary=list(_score_tables(branch, inside)),
            charts=loss_charts(branch, [a, b]),
            tables=list(_content_tables(branch, inside)),
        )
        sections.append(section)
    return comparison_page(
        _title(diff), sections, answers=_answers(diff), notes=_notes(diff), links=links
    )


def loss_charts(branch: str, versions: Sequence[Version]) -> list[Figure]:
    """Chart the training loss, then the validation loss, with a line for each version."""
    styles = told_apart(colour_of(version.label) for version in versions)
    curves = [
        Curves(version.label, style, _trainings(version, branch))
        for style, version in zip(styles, versions, strict=True)
    ]
    return overlaid_losses(curves)


def _trainings(version: Version, branch: str) -> list[Training]:
    trainings: list[Training] = []
    for run in version.by_seed(branch).values():
        with suppress(MissingArtifact):  # the diff names it
            folder = run.locate(f"data/{branch}/model")
            if folder:
                trainings.append(TRAINING.read(folder / TRAINING_FILE))
    return trainings


def _title(diff: Diff) -> str:
    return f"From {diff.a} (a) to {diff.b} (b)"


def _answers(diff: Diff) -> list[str]:
    """Return a sentence for each branch whose scores differ."""
    answers = {}
    for branch, inside in diff.branches.items():
        if inside.scores:
            answers[branch] = _answer(diff.a, diff.b, inside.scores)
        elif inside.metrics:
            answers[branch] = (
                "Only the scores in git are here. They allow no verdict, and do not compare if "
                "the held-out data changed."
            )
    if len(answers) > 1:
        return [f"{branch}: {answer}" for branch, answer in answers.items()]
    if answers:
        return list(answers.values())
    for change in diff.params:
        if change.name == "branches" and not set(change.a or ()) & set(change.b or ()):
            return [f"{diff.a} and {diff.b} have no branch in common, so no scores compare."]
    return ["No scores differ, or a side has none yet." if _tables(diff) else "Nothing differs."]


def _answer(a: str, b: str, scores: Scores) -> str:
    """State the verdict, with the scores on the shared examples that it rests on.

    The headlines would mislead, since they may cover examples that one side lacks.
    """
    if scores.conflict:
        return (
            f"{a} and {b} were scored with a different {scores.conflict}, so their scores do not "
            "compare."
        )
    if not scores.deltas:
        return f"{a} and {b} share no held-out example, so their scores do not compare."
    overall = scores.deltas[0]
    claim = _CLAIMS[overall.verdict].format(a=a, b=b, looks=scores.looks)
    change = f"{scores.metric} went from {format_cell(overall.a)} to {format_cell(overall.b)}"
    if scores.unpaired:
        change += f" on the {overall.pairs:,} held-out examples that they share"
    answer = f"{claim}: {change}."
    if scores.looks and overall.verdict not in ("better", "worse", "unproven"):
        answer += f" If anything, {b} looks {scores.looks}."
    return answer


def _notes(diff: Diff) -> list[str]:
    notes = [
        f"{branch}: {inside.scores.note}"
        for branch, inside in diff.branches.items()
        if inside.scores and inside.scores.deltas
    ]
    notes += [
        f"{branch}: The sides were not scored on the same held-out data in the same way, so their "
        "headlines and validation curves do not compare."
        for branch, inside in diff.branches.items()
        if inside.scores and not inside.scores.same_held_out
    ]
    notes += [
        f"In {label}, {', '.join(stages)} did not yet run on the present params, code and data."
        for label, stages in diff.out_of_date.items()
    ]
    notes += diff.notes
    for missing in diff.missing:
        notes.append(
            f"{missing.path} of {missing.version} is missing and was not compared. Get it with: "
            f"{missing.command}"
        )
    return notes


def _tables(diff: Diff) -> list[Table]:
    tables = _cause_tables(diff)
    for branch, inside in diff.branches.items():
        tables += _score_tables(branch, inside)
        tables += _content_tables(branch, inside)
    return tables


def _cause_tables(diff: Diff) -> list[Table]:
    params: list[list[Cell]] = [
        [change.name, _as_typed(change.a), _as_typed(change.b)] for change in diff.params
    ]
    inputs: list[list[Cell]] = [[change.path, change.kind] for change in diff.inputs]
    stages: list[list[Cell]] = [
        [change.stage, change.outputs, listed(change.because) or None] for change in diff.stages
    ]
    tables = [
        Table("Params", ["key", "a", "b"], params),
        Table("Code and data", ["changed", "kind"], inputs),
        Table("Stages", ["stage", "outputs", "because of"], stages),
    ]
    return [table for table in tables if table.rows]


def _content_tables(branch: str, diff: BranchDiff) -> Iterator[Table]:
    if diff.counts is not None:
        yield _count_table(branch, diff.counts)
    if diff.merges:
        yield _merge_table(branch, diff.merges)
    if diff.tokenizer:
        yield Table(f"{branch}: tokenizer", ["statistic", "a", "b"], _change_rows(diff.tokenizer))
    if diff.weights:
        yield from _weight_tables(branch, diff.weights)


def _count_table(branch: str, counts: Sequence[Count]) -> Table:
    changed = [count for count in counts if count.a != count.b]
    total = Count("all", "all", sum(count.a for count in counts), sum(count.b for count in counts))
    rows: list[list[Cell]] = [
        [count.split, count.group, count.a, count.b, f"{count.b - count.a:+,}"]
        for count in [*changed, total]
    ]
    return Table(f"{branch}: examples", ["split", "type", "a", "b", "change"], rows)


def _merge_table(branch: str, merges: Merges) -> Table:
    rows: list[list[Cell]] = [
        [name, len(pairs), listed(["+".join(pair) for pair in pairs]) or None]
        for name, pairs in (("added", merges.added), ("lost", merges.lost))
    ]
    return Table(
        f"{branch}: {merges.a:,} to {merges.b:,} merges", ["merges", "count", "first"], rows
    )


def _weight_tables(branch: str, weights: Weights) -> Iterator[Table]:
    if weights.shapes:
        rows = _change_rows(weights.shapes[:_MOST_SHAPES])
        more = len(weights.shapes) - _MOST_SHAPES
        if more > 0:
            rows.append([f"and {more:,} more", None, None])
        title = f"{branch}: shapes ({weights.a:,} to {weights.b:,} weights)"
        yield Table(title, ["tensor", "a", "b"], rows)
    if weights.layers:
        rows = [[layer.name, layer.weights, layer.relative_change] for layer in weights.layers]
        yield Table(f"{branch}: weights", ["layer", "weights", "relative change"], rows)


def _score_tables(branch: str, diff: BranchDiff) -> Iterator[Table]:
    if diff.metrics:
        yield Table(
            f"{branch}: the scores in git", ["metric", "a", "b"], _change_rows(diff.metrics)
        )
    scores = diff.scores
    if scores is None:
        return
    direction = "lower" if scores.b.lower_is_better else "higher"
    caveat = "" if scores.same_held_out else "; each on its own data, so they do not compare"
    rows: list[list[Cell]] = []
    for side, headline in (("a", scores.a), ("b", scores.b)):
        by_seed = scores.by_seed[side]
        rows.append([side, headline.name, headline.value, len(by_seed), _spread(by_seed)])
    columns = ["side", "score", "value", "seeds", "sd"]
    yield Table(f"{branch}: headline ({direction} is better{caveat})", columns, rows)
    if scores.extra:
        rows = _change_rows(scores.extra)
        yield Table(f"{branch}: extra metrics{caveat}", ["metric", "a", "b"], rows)
    yield _delta_table(branch, scores)


def _delta_table(branch: str, scores: Scores) -> Table:
    rows: list[list[Cell]] = []
    for delta in scores.deltas:
        change = f"{delta.delta:+.3g}"
        bounds = None if delta.low is None else f"{delta.low:+.3g} to {delta.high:+.3g}"
        rows.append([delta.group, delta.pairs, delta.a, delta.b, change, bounds, delta.verdict])
    if not rows:
        rows.append(["none", 0, None, None, None, None, "too few pairs"])
    title = f"{branch}: {scores.metric} on shared examples"
    if scores.unpaired:
        title += f" ({scores.unpaired:,} that only one side has are left out)"
    has_seeds = min(map(len, scores.by_seed.values())) >= FEWEST_SEEDS
    covered = "seeds and examples" if has_seeds else "examples"
    columns = ["type", "pairs", "a", "b", "b - a", f"95% interval over {covered}", "b is"]
    return Table(title, columns, rows)


def _change_rows(changes: Sequence[Change]) -> list[list[Cell]]:
    return [[change.name, _as_cell(change.a), _as_cell(change.b)] for change in changes]


def _spread(headlines: Sequence[float | None]) -> float | None:
    defined = [value for value in headlines if value is not None]
    return stdev(defined) if len(defined) > 1 else None


def _as_typed(value: Any) -> str:
    """Write a param in full, as params.yaml would hold it."""
    if value is None:
        return "auto"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _as_cell(value: Any) -> Cell:
    return json.dumps(value) if isinstance(value, list) else value
