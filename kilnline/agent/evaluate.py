"""The evaluate stage: the task's own scores, and then the user's."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from kilnline.agent.audit.evaluate import evaluate_cases
from kilnline.agent.chat import load_chat_tokenizer
from kilnline.agent.data.settings import AUDIT
from kilnline.agent.data.store import read_task
from kilnline.agent.environments import open_environment
from kilnline.agent.settings import EvaluateSettings
from kilnline.agent.text.evaluate import evaluate_episodes
from kilnline.core.runtime import Runtime
from kilnline.engine.devices import pick_device
from kilnline.lm.models import load_model
from kilnline.scoring.evaluation import Evaluation
from kilnline.scoring.metrics import with_extra_metrics


def evaluate(
    dataset: Path, model: Path, settings: EvaluateSettings, runtime: Runtime
) -> tuple[Evaluation, dict[str, Any]]:
    task, device = read_task(dataset), pick_device(runtime.device)
    score = evaluate_cases if task.task == AUDIT else evaluate_episodes
    with open_environment(task, runtime) as environment:
        evaluation, metrics, observed, said = score(environment, dataset, model, settings, device)
    if task.task != AUDIT:  # an episode that may go on for longer can earn more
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
