"""Accuracy on minimal pairs and multiple choice: a model picks the likeliest choice."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from kilnline.branches.text.likelihood import continuations, total_losses
from kilnline.branches.text.questions import Question
from kilnline.scoring.evaluation import Cell, Table
from kilnline.scoring.shares import wilson

Scores = dict[str, Any]
_BY_LENGTH = "accuracy_by_length"
_TIE = 1e-6  # of a loss: equal texts in different batches round differently


def score_questions(
    model: Any, tokenizer: Tokenizer, questions: Sequence[Question], context: int, *, shown: bool
) -> Scores:
    """A space parts a question from each choice, and no chat template is applied."""
    pairs = [(one.text, " " * bool(one.text) + text) for one in questions for text in one.choices]
    losses = total_losses(model, continuations(tokenizer, pairs), context, "choices", shown=shown)
    ends = np.cumsum([len(one.choices) for one in questions])[:-1]
    answers = [one.answer for one in questions]
    right = np.array([*map(_credit, np.split(losses, ends), answers)])
    chance = np.array([1 / len(one.choices) for one in questions])
    scores = _accuracy(right) | {"chance": float(chance.mean()), "count": len(questions)}
    if questions[0].text:  # longer choices are less likely, so many report this one too
        lengths = [len(text) for one in questions for text in one.choices]
        by_length = np.array([*map(_credit, np.split(losses / lengths, ends), answers)])
        scores |= _accuracy(by_length, _BY_LENGTH)
    groups = np.array([one.group for one in questions])
    if len(names := sorted(set(groups.tolist()))) > 1:
        scores["groups"] = {
            name: _accuracy(right[own]) | {"chance": chance[own].mean(), "count": int(own.sum())}
            for name in names
            for own in [groups == name]
        }
    return scores


def accuracy_table(title: str, scores: Mapping[str, Scores]) -> Table:
    """A row for each model."""
    has_lengths = _BY_LENGTH in next(iter(scores.values()))
    rows: list[list[Cell]] = []
    for name, one in scores.items():
        rows.append([name, one["count"], one["chance"], one["accuracy"], _interval(one)])
        rows[-1] += [one[_BY_LENGTH], _interval(one, _BY_LENGTH)] if has_lengths else []
    columns = ["model", "rows", "chance", "accuracy", "95% interval"]
    return Table(title, columns + ["by length", "95% interval"] * has_lengths, rows)


def group_tables(title: str, scores: Mapping[str, Scores]) -> list[Table]:
    """A row for each group, if the file has groups."""
    rows: list[list[Cell]] = []
    for group, first in next(iter(scores.values())).get("groups", {}).items():
        rows.append([group, first["count"], first["chance"]])
        for one in scores.values():
            rows[-1] += [one["groups"][group]["accuracy"], _interval(one["groups"][group])]
    columns = [
        "group",
        "rows",
        "chance",
        *(cell for name in scores for cell in (name, "95% interval")),
    ]
    return [Table(f"{title}, by group", columns, rows)] if rows else []


def against_chance(location: str, scores: Scores) -> str:
    low, high, chance = scores["accuracy_low"], scores["accuracy_high"], scores["chance"]
    side = "above" if low > chance else "below" if high < chance else "within noise of"
    return (
        f"On {location} its accuracy is {scores['accuracy']:.3f} ({_interval(scores)}), {side} "
        f"chance ({chance:.3f})."
    )


def _credit(losses: np.ndarray, answer: int) -> float:
    """Choices that tie share the credit, as a draw among them would."""
    is_best = losses <= losses.min() * (1 + _TIE)
    return float(is_best[answer] / is_best.sum())


def _accuracy(right: np.ndarray, name: str = "accuracy") -> Scores:
    low, high = wilson(right)
    return {name: float(right.mean()), f"{name}_low": low, f"{name}_high": high}


def _interval(scores: Scores, name: str = "accuracy") -> str:
    return f"{scores[f'{name}_low']:.3f} to {scores[f'{name}_high']:.3f}"
