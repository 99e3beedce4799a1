"""The evaluate stage: the task's own scores, and then the user's."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from kilnline.branches.agent.aids import aids_of
from kilnline.branches.agent.audit.evaluate import evaluate_cases
from kilnline.branches.agent.chat import load_chat_tokenizer
from kilnline.branches.agent.data.settings import AUDIT, PROMPTS
from kilnline.branches.agent.data.store import (
    Task,
    read_examples,
    read_task,
)
from kilnline.branches.agent.environments import open_environment
from kilnline.branches.agent.prompts.evaluate import evaluate_rows
from kilnline.branches.agent.reporting import tie_warning
from kilnline.branches.agent.saved import trained_with
from kilnline.branches.agent.settings import EvaluateSettings
from kilnline.branches.agent.text.evaluate import evaluate_episodes
from kilnline.branches.agent.unseen import Overlap
from kilnline.config.runtime import Runtime
from kilnline.core.locations import BUILTIN
from kilnline.core.plugins import is_plugin
from kilnline.engine.devices import pick_device
from kilnline.lm.models import load_model
from kilnline.scoring.evaluation import Cell, Evaluation
from kilnline.scoring.lineage import read_lineage
from kilnline.scoring.metrics import with_extra_metrics

_FEWEST_HELD_OUT = 6  # episodes, which every run has


def evaluate(
    dataset: Path, model: Path, settings: EvaluateSettings, runtime: Runtime
) -> tuple[Evaluation, dict[str, Any]]:
    task = read_task(dataset)
    device = pick_device(runtime.device)
    lineage = read_lineage(model, trained_with(model)["model"]["chat_model"])
    overlap = Overlap(dataset, lineage)
    stored = read_examples(dataset, "held_out")
    held_out = overlap.unseen(stored)
    if task.task == PROMPTS:
        scored = evaluate_rows(dataset, held_out, model, settings, device)
    else:
        with open_environment(task, runtime) as environment:
            if task.task == AUDIT:
                scored = evaluate_cases(
                    environment, task, held_out, overlap, model, settings, device
                )
            else:
                scored = evaluate_episodes(environment, held_out, model, settings, device)
    evaluation, metrics, observed, said = scored

    examples = {AUDIT: "cases", PROMPTS: "rows"}.get(task.task, "episodes")
    dropped = len(stored) - len(held_out)
    repeats = overlap.repeats(held_out)
    sentences = [aids_of(model, task).sentence(), tie_warning(model), evaluation.verdict]
    sentences += lineage.sentences(dropped, len(stored), examples)
    if repeats:
        sentences.append(
            f"{repeats:,} of the {len(held_out):,} held-out {examples} begin as a training one "
            "does, so the score may show only what the policy learned, and not how it generalises."
        )
    metrics |= {"held_out_as_in_training": repeats, **lineage.metrics(dropped)}
    conditions = evaluation.conditions if task.task == PROMPTS else _conditions(task, stored)
    verdict = " ".join(sentence for sentence in sentences if sentence)
    evaluation = replace(evaluation, verdict=verdict, conditions=conditions)
    return with_extra_metrics(
        evaluation,
        metrics,
        settings.metrics,
        model=lambda: load_model(model).to(device),
        tokenizer=lambda: load_chat_tokenizer(model),
        observations=lambda: observed,
        answers=lambda: said,
    )


def _conditions(task: Task, held_out: list[Any]) -> dict[str, Cell]:
    """Return what two runs must share for their scores to compare.

    Examples are matched by how they begin, which says nothing of how they are rewarded.
    """
    conditions: dict[str, Cell] = {}
    if task.source == BUILTIN or is_plugin(task.source):  # a server's address tells nothing
        conditions["environment"] = task.source
    if task.task != AUDIT:
        conditions["turn limit"] = task.max_turns
    if task.task != AUDIT and task.repeatable:  # so that an edit of the rewards shows
        returns = [episode.total for episode in held_out[:_FEWEST_HELD_OUT]]
        conditions["reward for the same random play"] = " ".join(f"{total:g}" for total in returns)
    return conditions
