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
_INTERVAL = "95% interval"
_TIE = 1e-6  # of a loss: equal texts in different batches round differently


def score_questions(
    model: Any, tokenizer: Tokenizer, questions: Sequence[Question], context: int, *, shown: bool
) -> Scores:
    """Return a model's accuracy, over all questions and by group.

    A space parts a question from each choice, and no chat template is applied.
    """
    pairs = []
    for question in questions:
        space = " " if question.text else ""
        pairs += [(question.text, space + choice) for choice in question.choices]
    losses = total_losses(model, continuations(tokenizer, pairs), context, "choices", shown=shown)
    right = _credits(losses, questions)
    chance = np.array([1 / len(question.choices) for question in questions])
    scores = _summary(right, chance)
    if any(question.text for question in questions):
        # Longer choices are less likely, so many also report the loss for each character.
        lengths = [len(choice) for question in questions for choice in question.choices]
        scores |= _accuracy(_credits(losses / lengths, questions), _BY_LENGTH)
    groups = np.array([question.group for question in questions])
    names = sorted(set(groups.tolist()))
    if len(names) > 1:
        scores["groups"] = {
            name: _summary(right[groups == name], chance[groups == name]) for name in names
        }
    return scores


def accuracy_table(title: str, scores: Mapping[str, Scores]) -> Table:
    """Return a table with a row for each model."""
    has_lengths = _BY_LENGTH in next(iter(scores.values()))
    columns = ["model", "rows", "chance", "accuracy", _INTERVAL]
    if has_lengths:
        columns += ["by length", _INTERVAL]
    rows = []
    for name, own in scores.items():
        row: list[Cell] = [name, own["count"], own["chance"], own["accuracy"], _interval(own)]
        if has_lengths:
            row += [own[_BY_LENGTH], _interval(own, _BY_LENGTH)]
        rows.append(row)
    return Table(title, columns, rows)


def group_tables(title: str, scores: Mapping[str, Scores]) -> list[Table]:
    """Return a table with a row for each group, or no table if the file has no groups."""
    groups = next(iter(scores.values())).get("groups")
    if not groups:
        return []
    columns = ["group", "rows", "chance"]
    for name in scores:
        columns += [name, _INTERVAL]
    rows = []
    for group, of_first_model in groups.items():
        row: list[Cell] = [group, of_first_model["count"], of_first_model["chance"]]
        for own in scores.values():
            row += [own["groups"][group]["accuracy"], _interval(own["groups"][group])]
        rows.append(row)
    return [Table(f"{title}, by group", columns, rows)]


def against_chance(location: str, scores: Scores) -> str:
    """Say in a sentence whether an accuracy differs from guessing."""
    chance = scores["chance"]
    if scores["accuracy_low"] > chance:
        side = "above"
    elif scores["accuracy_high"] < chance:
        side = "below"
    else:
        side = "within noise of"
    return (
        f"On {location} its accuracy is {scores['accuracy']:.3f} ({_interval(scores)}), {side} "
        f"chance ({chance:.3f})."
    )


def _credits(losses: np.ndarray, questions: Sequence[Question]) -> np.ndarray:
    """Return each question's credit from 0 to 1, given the losses of all choices in a row.

    Choices that tie share the credit, as a draw among them would.
    """
    ends = np.cumsum([len(question.choices) for question in questions])
    shares = []
    for own, question in zip(np.split(losses, ends[:-1]), questions, strict=True):
        is_best = own <= own.min() * (1 + _TIE)
        shares.append(is_best[question.answer] / is_best.sum())
    return np.array(shares)


def _summary(right: np.ndarray, chance: np.ndarray) -> Scores:
    return _accuracy(right) | {"chance": float(chance.mean()), "count": len(right)}


def _accuracy(right: np.ndarray, name: str = "accuracy") -> Scores:
    low, high = wilson(right)
    return {name: float(right.mean()), f"{name}_low": low, f"{name}_high": high}


def _interval(scores: Scores, name: str = "accuracy") -> str:
    return f"{scores[f'{name}_low']:.3f} to {scores[f'{name}_high']:.3f}"
