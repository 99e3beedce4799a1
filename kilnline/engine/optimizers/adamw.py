"""AdamW (Loshchilov and Hutter, 2019), fused."""

from torch import nn
from torch.optim import AdamW, Optimizer

from kilnline.engine.objective import Objective
from kilnline.engine.optimizers import decay_groups, trained_weights
from kilnline.engine.settings import TrainSettings

DEFAULT_LR = 6e-3
WIDTH_EXPONENT = 1.0  # Yang et al. (2022)


def build(objective: Objective, settings: TrainSettings, lr: float) -> list[Optimizer]:
    return [adamw(trained_weights(objective), settings, lr)]


def adamw(weights: list[nn.Parameter], settings: TrainSettings, lr: float) -> Optimizer:
    betas = (settings.beta1, settings.second_beta)
    groups = decay_groups(weights, settings.weight_decay)
    has_kernel = not any(weight.is_meta for weight in weights)
    return AdamW(groups, lr, betas, settings.epsilon, fused=has_kernel)
