"""What besides reward shaped a policy, which its report and its card state before any score."""

from pathlib import Path
from typing import NamedTuple

from kilnline.branches.agent.audit.induction import has_room
from kilnline.branches.agent.data.settings import AUDIT, VARIED
from kilnline.branches.agent.data.store import Task
from kilnline.branches.agent.saved import BEFORE, trained_with
from kilnline.lm.models import load_model


class Aids(NamedTuple):
    demonstration_steps: int = 0
    drill_steps: int = 0  # with any, REINFORCE also leaves the drilled layers frozen
    has_set_heads: bool = False
    has_fitted_tokens: bool = False

    def sentence(self) -> str:
        """Name every aid, or return nothing if the policy had none."""
        aids = []
        if self.has_set_heads:
            aids.append("three attention heads and parts of the embeddings that were set by hand")
        if self.drill_steps:
            aids.append(f"{self.drill_steps:,} steps of supervised drills in comparing")
            aids.append("frozen embeddings and layers, all but the last, during REINFORCE")
        if self.has_fitted_tokens:
            aids.append("a tokenizer that was made to fit the task's names and amounts")
        if self.demonstration_steps:
            aids.append(
                f"a warm start of {self.demonstration_steps:,} steps on demonstrations of random "
                "actions, which show their format and no answers"
            )
        if not aids:
            return ""
        return f"Besides reward, this policy had help: {'; '.join(aids)}."


def is_varied_audit(task: Task) -> bool:
    return (task.task, task.level) == (AUDIT, VARIED)


def drill_steps_for(task: Task, warm_steps: int, warm_drill_steps: int) -> int:
    """Return the steps of drills that a run takes. They are part of the varied warm start only."""
    return warm_drill_steps if is_varied_audit(task) and warm_steps else 0


def aids_of(output: Path, task: Task) -> Aids:
    """Return the aids that a train stage's output really had, which may be fewer than it asked."""
    params = trained_with(output)
    if params["model"]["chat_model"]:
        return Aids()
    warm_steps = params["train"]["warm_steps"]
    asked_drills = params["train"].get("warm_drill_steps", 0)  # the first release had none
    drill_steps = drill_steps_for(task, warm_steps, asked_drills)
    has_set_heads = False
    if drill_steps:
        drilled_layers = params["model"]["layers"] - 1
        has_set_heads = has_room(load_model(output / BEFORE), drilled_layers)
    has_fitted_tokens = is_varied_audit(task) and asked_drills > 0
    return Aids(warm_steps, drill_steps, has_set_heads, has_fitted_tokens)
