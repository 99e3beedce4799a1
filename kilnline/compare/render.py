"""A diff as tables, for a terminal, a pull request or a page."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from statistics import stdev
from typing import Any

from kilnline.compare.contents import Merges
from kilnline.compare.diff import BranchDiff, Diff
from kilnline.compare.scores import Scores, Verdict
from kilnline.compare.version import MissingArtifact, Version
from kilnline.compare.weights import Weights
from kilnline.core.errors import listed
from kilnline.engine.history import TRAINING, TRAINING_FILE
from kilnline.report.charts import Figure
from kilnline.report.curves import Curves, overlaid_losses
from kilnline.report.page import Section, comparison_page
from kilnline.scoring.evaluation import Cell, Table
from kilnline.scoring.seeds import FEWEST_SEEDS
from kilnline.scoring.tables import escape_markdown, format_cell, plain_table, titled_markdown

_MOST_SHAPES = 20
_CLAIMS: dict[Verdict, str] = {
    "better": "{b} is better than {a}",
    "worse": "{b} is worse than {a}",
    "within noise": "{b} is within noise of {a}",
    "unproven": "{b} looks {looks} than {a}, but that may be luck",
    "luck of the seed": "{b} differs from {a} only by the luck of the seed",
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


def as_page(diff: Diff, a: Version, b: Version) -> str:
    causes = _cause_tables(diff)
    sections = [Section("What changed", summary=causes)] if causes else []
    for branch in (name for name in a.branches if name in b.branches):
        inside = diff.branches.get(branch, BranchDiff())
        scores, others = [*_score_tables(branch, inside)], [*_content_tables(branch, inside)]
        sections.append(Section(branch, [], scores, loss_charts(branch, [a, b]), others))
    return comparison_page(_title(diff), sections, answers=_answers(diff), notes=_notes(diff))


def loss_charts(branch: str, versions: Sequence[Version]) -> list[Figure]:
    """The training loss, then the validation loss, with a line for each seed of each version."""
    curves = [Curves(version.label, style, []) for style, version in enumerate(versions)]
    for own, version in zip(curves, versions, strict=True):
        for run in version.by_seed(branch).values():
            with suppress(MissingArtifact):  # the diff names it
                if folder := run.locate(f"data/{branch}/model"):
                    own.trainings.append(TRAINING.read(folder / TRAINING_FILE))
    return overlaid_losses(curves)


def _title(diff: Diff) -> str:
    return f"From {diff.a} (a) to {diff.b} (b)"


def _answers(diff: Diff) -> list[str]:
    """A sentence for each branch whose scores differ."""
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
    otherwise = "No scores differ, or a side has none yet." if _tables(diff) else "Nothing differs."
    return [*answers.values()] or [otherwise]


def _answer(a: str, b: str, scores: Scores) -> str:
    """With the figures that were judged. A headline may cover examples that one side lacks."""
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
    return notes + [
        f"{one.path} of {one.version} is missing and was not compared. Get it with: {one.command}"
        for one in diff.missing
    ]


def _tables(diff: Diff) -> list[Table]:
    tables = _cause_tables(diff)
    for pair in diff.branches.items():
        tables += [*_score_tables(*pair), *_content_tables(*pair)]
    return tables


def _cause_tables(diff: Diff) -> list[Table]:
    tables = [
        Table(
            "Params",
            ["key", "a", "b"],
            [[one.name, _as_typed(one.a), _as_typed(one.b)] for one in diff.params],
        ),
        Table("Code and data", ["changed", "kind"], [[one.path, one.kind] for one in diff.inputs]),
        Table(
            "Stages",
            ["stage", "outputs", "because of"],
            [[one.stage, one.outputs, listed(one.because) or None] for one in diff.stages],
        ),
    ]
    return [table for table in tables if table.rows]


def _content_tables(branch: str, diff: BranchDiff) -> Iterator[Table]:
    if diff.counts is not None:
        rows: list[list[Cell]] = [
            [one.split, one.group, one.a, one.b, f"{one.b - one.a:+,}"]
            for one in diff.counts
            if one.a != one.b
        ]
        totals = sum(one.a for one in diff.counts), sum(one.b for one in diff.counts)
        rows.append(["all", "all", *totals, f"{totals[1] - totals[0]:+,}"])
        yield Table(f"{branch}: examples", ["split", "type", "a", "b", "change"], rows)
    if diff.merges:
        yield _merge_table(branch, diff.merges)
    if diff.tokenizer:
        rows = [[one.name, _as_cell(one.a), _as_cell(one.b)] for one in diff.tokenizer]
        yield Table(f"{branch}: tokenizer", ["statistic", "a", "b"], rows)
    if diff.weights:
        yield from _weight_tables(branch, diff.weights)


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
        rows: list[list[Cell]] = [
            [one.name, _as_cell(one.a), _as_cell(one.b)] for one in weights.shapes[:_MOST_SHAPES]
        ]
        if (more := len(weights.shapes) - _MOST_SHAPES) > 0:
            rows.append([f"and {more:,} more", None, None])
        title = f"{branch}: shapes ({weights.a:,} to {weights.b:,} weights)"
        yield Table(title, ["tensor", "a", "b"], rows)
    if weights.layers:
        rows = [[layer.name, layer.weights, layer.relative_change] for layer in weights.layers]
        yield Table(f"{branch}: weights", ["layer", "weights", "relative change"], rows)


def _score_tables(branch: str, diff: BranchDiff) -> Iterator[Table]:
    if diff.metrics:
        cells = [[one.name, _as_cell(one.a), _as_cell(one.b)] for one in diff.metrics]
        yield Table(f"{branch}: the scores in git", ["metric", "a", "b"], cells)
    if (scores := diff.scores) is None:
        return
    direction = "lower" if scores.b.lower_is_better else "higher"
    sides = (("a", scores.a, scores.by_seed["a"]), ("b", scores.b, scores.by_seed["b"]))
    rows: list[list[Cell]] = [
        [side, headline.name, headline.value, len(own), _spread(own)]
        for side, headline, own in sides
    ]
    columns = ["side", "score", "value", "seeds", "sd"]
    caveat = "" if scores.same_held_out else "; each on its own data, so they do not compare"
    yield Table(f"{branch}: headline ({direction} is better{caveat})", columns, rows)
    if scores.extra:
        rows = [[one.name, one.a, one.b] for one in scores.extra]
        yield Table(f"{branch}: extra metrics{caveat}", ["metric", "a", "b"], rows)
    rows = []
    for one in scores.deltas:
        bounds = None if one.low is None else f"{one.low:+.3g} to {one.high:+.3g}"
        rows.append([one.group, one.pairs, one.a, one.b, f"{one.delta:+.3g}", bounds, one.verdict])
    has_seeds = min(map(len, scores.by_seed.values())) >= FEWEST_SEEDS
    covered = "seeds and examples" if has_seeds else "examples"
    left_out = f" ({scores.unpaired:,} that only one side has are left out)" * bool(scores.unpaired)
    yield Table(
        f"{branch}: {scores.metric} on shared examples{left_out}",
        ["type", "pairs", "a", "b", "b - a", f"95% interval over {covered}", "b is"],
        rows or [["none", 0, None, None, None, None, "too few pairs"]],
    )


def _spread(headlines: Sequence[float | None]) -> float | None:
    defined = [value for value in headlines if value is not None]
    return stdev(defined) if len(defined) > 1 else None


def _as_typed(value: Any) -> str:
    """A param in full, as params.yaml would hold it."""
    if value is None:
        return "auto"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _as_cell(value: Any) -> Cell:
    return json.dumps(value) if isinstance(value, list) else value
