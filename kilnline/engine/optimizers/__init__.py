"""Optimisers, by name. A built-in one is a module with `DEFAULT_LR`, `WIDTH_EXPONENT`, `build`."""

import importlib
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from kilnline.core.plugins import is_plugin, load_plugin
from kilnline.engine.objective import Objective
from kilnline.engine.settings import TrainSettings

_PLUGIN_LR = 6e-3  # AdamW's, which most optimisers are scaled to match
_TUNED_WIDTH = 128  # at which each default rate was found
_SHORTEST_TIMESCALE = 40  # in steps; weights that fade sooner hold too little to learn


def peak_lr(settings: TrainSettings) -> float:
    if settings.lr is not None:
        return settings.lr
    return _PLUGIN_LR if is_plugin(settings.optimizer) else _built_in(settings).DEFAULT_LR


def rate_for_width(settings: TrainSettings, width: int) -> float:
    """The default rate, lowered so that a step changes a wider layer's output no more."""
    if is_plugin(settings.optimizer):
        return _PLUGIN_LR
    share = min(1.0, _TUNED_WIDTH / width) ** _built_in(settings).WIDTH_EXPONENT
    return float(f"{_built_in(settings).DEFAULT_LR * share:.2g}")


def weight_decay(settings: TrainSettings, objective: Objective) -> float:
    """Return `weight_decay`, or more if the data is small enough to be learnt by heart.

    A weight is an average of its last 1 / (rate * decay) updates. The best such timescale is about
    the same number of epochs for any amount of data (Wang and Aitchison, 2024).
    """
    if not settings.max_timescale:
        return settings.weight_decay
    steps_an_epoch = objective.rows_per_epoch / settings.batch_size
    steps = max(settings.max_timescale * steps_an_epoch, _SHORTEST_TIMESCALE)
    needed = 1 / (peak_lr(settings) * steps)
    return max(settings.weight_decay, float(f"{needed:.2g}"))


def build_optimizers(objective: Objective, settings: TrainSettings) -> list[Optimizer]:
    if not is_plugin(settings.optimizer):
        settings = replace(settings, weight_decay=weight_decay(settings, objective))
        return _built_in(settings).build(objective, settings, peak_lr(settings))
    plugin = load_plugin(settings.optimizer, "train.optimizer")
    optimizer = plugin(objective.model, peak_lr(settings))
    if not isinstance(optimizer, Optimizer):
        raise plugin.error(f"returned {type(optimizer).__name__}. Return a torch.optim.Optimizer.")
    in_model = {id(weight) for weight in objective.model.parameters()}
    optimised = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
    if not optimised <= in_model:
        raise plugin.error("optimises weights that are not the model's. Use model.parameters().")
    return [optimizer]


def trained_weights(objective: Objective) -> list[nn.Parameter]:
    return [weight for weight in objective.model.parameters() if weight.requires_grad]


def decay_groups(weights: list[nn.Parameter], decay: float) -> list[dict[str, Any]]:
    """Group the weights so that norms, biases and other vectors are not decayed."""
    return [
        {"params": [weight for weight in weights if weight.ndim > 1], "weight_decay": decay},
        {"params": [weight for weight in weights if weight.ndim <= 1], "weight_decay": 0.0},
    ]


def momenta(optimizer: Optimizer, weights: Iterable[nn.Parameter]) -> list[torch.Tensor]:
    """Return each weight's momentum buffer, which starts at zero."""
    for weight in weights:
        if not optimizer.state[weight]:
            optimizer.state[weight]["momentum"] = torch.zeros_like(weight)
    return [optimizer.state[weight]["momentum"] for weight in weights]


def _built_in(settings: TrainSettings) -> Any:
    return importlib.import_module(f"{__name__}.{settings.optimizer}")
