"""The evaluate stage: the task's own scores, and then the user's."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from kilnline.agent.audit.evaluate import evaluate_cases
from kilnline.agent.chat import load_chat_tokenizer
from kilnline.agent.data.settings import AUDIT
from kilnline.agent.data.store import read_cases, read_episodes, read_task
from kilnline.agent.environments import open_environment
from kilnline.agent.saved import trained_with
from kilnline.agent.settings import EvaluateSettings
from kilnline.agent.text.evaluate import evaluate_episodes
from kilnline.agent.unseen import Overlap
from kilnline.core.runtime import Runtime
from kilnline.engine.devices import pick_device
from kilnline.lm.models import load_model
from kilnline.scoring.evaluation import Evaluation
from kilnline.scoring.lineage import read_lineage
from kilnline.scoring.metrics import with_extra_metrics


def evaluate(
    dataset: Path, model: Path, settings: EvaluateSettings, runtime: Runtime
) -> tuple[Evaluation, dict[str, Any]]:
    task, device = read_task(dataset), pick_device(runtime.device)
    lineage = read_lineage(model, trained_with(model)["model"]["chat_model"])
    overlap = Overlap(dataset, lineage)
    is_audit = task.task == AUDIT
    stored: list[Any] = (read_cases if is_audit else read_episodes)(dataset, "held_out")
    held_out = overlap.unseen(stored)
    with open_environment(task, runtime) as environment:
        if is_audit:
            scored = evaluate_cases(environment, task, held_out, overlap, model, settings, device)
        else:
            scored = evaluate_episodes(environment, held_out, model, settings, device)
    evaluation, metrics, observed, said = scored

    examples = "cases" if is_audit else "episodes"
    dropped = len(stored) - len(held_out)
    repeats = overlap.repeats(held_out)
    sentences = [evaluation.verdict, *lineage.sentences(dropped, len(stored), examples)]
    if repeats:
        sentences.append(
            f"{repeats:,} of the {len(held_out):,} held-out {examples} begin as a training one "
            "does, so the score may show only what the policy learned, and not how it generalises."
        )
    metrics |= {"held_out_as_in_training": repeats, **lineage.metrics(dropped)}
    evaluation = replace(evaluation, verdict=" ".join(sentences))
    if not is_audit:  # an episode that may go on for longer can earn more
        evaluation = replace(evaluation, conditions={"turn limit": task.max_turns})
    return with_extra_metrics(
        evaluation,
        metrics,
        settings.metrics,
        model=lambda: load_model(model).to(device),
        tokenizer=lambda: load_chat_tokenizer(model),
        observations=lambda: observed,
        answers=lambda: said,
    )
