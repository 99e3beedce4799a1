"""The small policy before REINFORCE: it has learned to write actions, and not which are good."""

from dataclasses import replace
from pathlib import Path
from random import Random
from typing import Any

import torch

from kilnline.branches.agent.aids import drill_steps_for
from kilnline.branches.agent.audit.drills import Drills
from kilnline.branches.agent.audit.induction import start_comparing
from kilnline.branches.agent.data.store import read_task
from kilnline.branches.agent.settings import SMALL_CONTEXT, ModelSettings, ReinforceSettings
from kilnline.config.runtime import Runtime
from kilnline.core.errors import KilnlineError
from kilnline.engine.checkpoints import Folders
from kilnline.engine.history import History
from kilnline.engine.loop import train
from kilnline.engine.objective import Batch
from kilnline.lm.forward import Pass, own_logits
from kilnline.lm.models import build_model
from kilnline.lm.objective import LanguageObjective
from kilnline.lm.settings import LmTrainSettings
from kilnline.tokens.bpe import load_tokenizer

_CHECKED_ROWS = 48
_LABEL = "warm start"
_KEYS = ("model.", "train.warm_", "train.precision", "train.seed")


class WithDrills(LanguageObjective):
    """A share of the rows are drills. They are mixed in, or the later would undo the earlier."""

    def __init__(
        self, model: Any, tokens: Path, settings: LmTrainSettings, drills: Drills, share: float
    ) -> None:
        super().__init__(model, tokens, settings)
        self._drills = drills
        self._share = share
        self.compiles = False
        self.most_useful_epochs = round(self.most_useful_epochs / (1 - share))

    def batch(self, step: int, rows: range) -> Batch:
        batch = super().batch(step, rows)
        for at, row in enumerate(rows):
            rng = Random(f"{self.settings.seed} {step} {row}")
            if rng.random() < self._share:
                drill = self._drills.row(rng, self.tokens_per_row)
                for name, values in zip(("input_ids", "positions", "labels"), drill, strict=True):
                    batch[name][at] = torch.tensor(values)
        return batch

    def validate(self) -> dict[str, float]:
        """Add the share of right answers to each kind of drill."""
        rows = [self._drills.row(Random(at), self.tokens_per_row) for at in range(_CHECKED_ROWS)]
        tokens, positions, labels = torch.tensor(rows, device=self.model.device).unbind(1)
        logits = own_logits(self.model, tokens, positions, Pass.PACKED)[0]
        scores = super().validate()
        for kind, kind_labels in self._drills.labels.items():
            answers = labels.new_tensor(kind_labels)
            said = answers[logits[..., answers].argmax(-1)]
            is_asked = torch.isin(labels, answers)
            scores[kind] = round(float((said == labels)[is_asked].float().mean()), 6)
        return scores


def warm_policy(
    shape: ModelSettings, settings: ReinforceSettings, runtime: Runtime, folders: Folders
) -> tuple[Any, History]:
    """Build the small policy, and train it on random legal actions and any drills."""
    tokenizer = load_tokenizer(folders.tokenizer)
    task = read_task(folders.tokens)
    drill_steps = drill_steps_for(task, settings.warm_steps, settings.warm_drill_steps)

    def build(layers: int) -> Any:
        small = replace(shape, layers=layers).small_policy()
        return build_model(small, tokenizer, SMALL_CONTEXT, settings.seed)

    if not settings.warm_steps:
        return build(shape.layers), History()
    warm = settings.warm_start(drill_steps)
    checkpoints = folders.checkpoints("warm-start", _KEYS)
    if warm.batch_size < runtime.processes * runtime.nodes:
        raise KilnlineError("agent.train.warm_batch_size: less than a row a process. Raise it.")
    if not drill_steps:
        model = build(shape.layers)
        plain = LanguageObjective(model, folders.tokens, warm)
        return model, train(plain, warm, runtime, checkpoints, _LABEL)
    if shape.layers < 2:
        raise KilnlineError("agent.model.layers: drills need 2 or more. Raise it.")
    drilled = build(shape.layers - 1)
    drills = Drills(tokenizer)
    start_comparing(drilled, drills.thousands)
    objective = WithDrills(drilled, folders.tokens, warm, drills, drill_steps / warm.steps)
    history = train(objective, warm, runtime, checkpoints, _LABEL)
    return _with_last_layer(drilled, build(shape.layers)), history


def _with_last_layer(drilled: Any, model: Any) -> Any:
    """Load the drilled layers into a model with one more, which starts as the identity.

    REINFORCE trains that layer and the head, since the drills leave no attention head free to read
    an account. Freezing the layers below keeps what they taught, and halves the cost of a step.
    """
    model.load_state_dict(drilled.state_dict(), strict=False)
    for frozen in (model.get_input_embeddings(), *model.model.layers[:-1]):
        frozen.requires_grad_(False)
    return model
