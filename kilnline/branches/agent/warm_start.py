"""The small policy before REINFORCE: it has learned to write actions, and not which are good."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import Any

import torch
from torch.nn.functional import normalize

from kilnline.branches.agent.audit.drills import Drills
from kilnline.branches.agent.data.settings import AUDIT, VARIED
from kilnline.branches.agent.data.store import read_task
from kilnline.branches.agent.settings import SMALL_CONTEXT, ModelSettings, ReinforceSettings
from kilnline.config.runtime import Runtime
from kilnline.core.errors import KilnlineError
from kilnline.engine.checkpoints import Folders
from kilnline.engine.history import History
from kilnline.engine.loop import train
from kilnline.engine.objective import Batch
from kilnline.engine.settings import TrainSettings
from kilnline.lm.forward import Pass, own_logits
from kilnline.lm.models import build_model
from kilnline.lm.objective import LanguageObjective
from kilnline.tokens.bpe import load_tokenizer

_CHECKED_ROWS = 48
_LABEL = "warm start"
_KEYS = ("model.", "train.warm_", "train.precision", "train.seed")


class WithDrills(LanguageObjective):
    """A share of the rows are drills. They are mixed in, or the later would undo the earlier."""

    def __init__(
        self, model: Any, tokens: Path, settings: TrainSettings, drills: Drills, share: float
    ) -> None:
        super().__init__(model, tokens, settings)
        self._drills, self._share = drills, share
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
        """Also the share of right answers to each kind of drill."""
        rows = [self._drills.row(Random(at), self.tokens_per_row) for at in range(_CHECKED_ROWS)]
        tokens, positions, labels = torch.tensor(rows, device=self.model.device).unbind(1)
        logits = own_logits(self.model, tokens, positions, Pass.PACKED)[0]
        scores = super().validate()
        for kind, own in self._drills.labels.items():
            answers = labels.new_tensor(own)
            said, is_asked = answers[logits[..., answers].argmax(-1)], torch.isin(labels, answers)
            scores[kind] = round(float((said == labels)[is_asked].float().mean()), 6)
        return scores


@torch.no_grad()
def _start_comparing(model: Any, sizes: Mapping[int, int]) -> None:
    """Start from weights that already find repeats, which drills alone are slow to discover.

    One head copies the previous token, as in an induction circuit (Olsson et al., 2022). One
    attends to equal tokens and one to equal pairs, by having keys that are their queries
    (Trockman and Kolter, 2023). `sizes` gives number tokens, whose embeddings grow with them.
    """
    config, angles = model.config, model.model.rotary_emb.inv_freq
    half, table = len(angles), model.get_input_embeddings().weight
    # Position hardly turns these pairs of a head's dimensions, so they can compare content.
    count = min(int((angles < 0.004).sum()), config.hidden_size // 8)
    if min(config.num_hidden_layers, config.num_key_value_heads, count, half - 3) < 2:
        return
    slow = torch.cat([torch.arange(half - count, half) + offset for offset in (0, half)])
    code, second_code, previous, constant = torch.arange(4 * count).view(4, count)
    for part in (code, second_code):
        table[:, part] = 0.4 * count**0.5 * normalize(table[:, part])
    table[:, previous], table[:, constant] = 0, 0.4
    for size, token in sizes.items():
        table[token, -4:] = 1.8 * (size / max(sizes) - 0.5)
    first, second = (layer.self_attn for layer in model.model.layers[:2])
    # A weight of `unit` in both query and key gives a score of 1 for each code that matches.
    unit = float(table.square().mean().sqrt()) / 0.4 * ((2 * half) ** 0.5 / count) ** 0.5
    for attention, start, other, score in (
        (first, 2 * half, second_code, 4),
        (second, 0, previous, 8),
    ):
        for weight in (attention.q_proj.weight, attention.k_proj.weight):
            weight[start : start + 2 * half] = 0
            weight[start + slow, torch.cat([code, other])] = unit * score**0.5
    query, key, value = first.q_proj.weight, first.k_proj.weight, first.v_proj.weight
    query[: 2 * half] = key[: 2 * half] = value[:count] = 0
    for pair, score in enumerate((6, 4, 4, 4)):  # the keys are turned ahead by one position
        size = unit * (score / count) ** 0.5
        query[pair, constant] = size
        key[pair, constant] = size * angles[pair].cos()
        key[pair + half, constant] = size * angles[pair].sin()
    value[code, code], first.o_proj.weight[previous, code] = 1, 0.35


def warm_policy(
    shape: ModelSettings, settings: ReinforceSettings, runtime: Runtime, folders: Folders
) -> tuple[Any, History]:
    tokenizer, task = load_tokenizer(folders.tokenizer), read_task(folders.tokens)
    is_varied = (task.task, task.level) == (AUDIT, VARIED)
    drill_steps = settings.warm_drill_steps if is_varied and settings.warm_steps else 0

    def build(layers: int) -> Any:
        small = replace(shape, layers=layers).small_policy()
        return build_model(small, tokenizer, SMALL_CONTEXT, settings.seed)

    if not settings.warm_steps:
        return build(shape.layers), History()
    warm, checkpoints = settings.warm_start(drill_steps), folders.checkpoints("warm-start", _KEYS)
    if warm.batch_size < runtime.processes * runtime.nodes:
        raise KilnlineError("agent.train.warm_batch_size: less than a row a process. Raise it.")
    if not drill_steps:
        model = build(shape.layers)
        plain = LanguageObjective(model, folders.tokens, warm)
        return model, train(plain, warm, runtime, checkpoints, _LABEL)
    if shape.layers < 2:
        raise KilnlineError("agent.model.layers: drills need 2 or more. Raise it.")
    drilled, drills = build(shape.layers - 1), Drills(tokenizer)
    _start_comparing(drilled, drills.thousands)
    objective = WithDrills(drilled, folders.tokens, warm, drills, drill_steps / warm.steps)
    history = train(objective, warm, runtime, checkpoints, _LABEL)
    return _with_last_layer(drilled, build(shape.layers)), history


def _with_last_layer(drilled: Any, model: Any) -> Any:
    """REINFORCE trains the head and a new layer, which starts as the identity.

    The drills leave no attention head free to read an account. Freezing the layers below keeps
    what they taught, and halves the cost of a step.
    """
    model.load_state_dict(drilled.state_dict(), strict=False)
    for frozen in (model.get_input_embeddings(), *model.model.layers[:-1]):
        frozen.requires_grad_(False)
    return model
