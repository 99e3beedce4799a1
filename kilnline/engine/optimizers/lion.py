"""Lion (Chen et al., 2023)."""

from typing import Any

import torch
from torch.optim import Optimizer

from kilnline.engine.objective import Objective
from kilnline.engine.optimizers import decay_groups, momenta, trained_weights
from kilnline.engine.settings import TrainSettings

DEFAULT_LR = 2e-3
WIDTH_EXPONENT = 1.0  # as AdamW's


def build(objective: Objective, settings: TrainSettings, lr: float) -> list[Optimizer]:
    betas = (settings.beta1, settings.second_beta)
    groups = decay_groups(trained_weights(objective), settings.weight_decay)
    return [Lion(groups, {"lr": lr, "betas": betas})]


class Lion(Optimizer):
    """Steps by the sign of an interpolated momentum."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            beta1, beta2 = group["betas"]
            for weight, momentum in zip(weights, momenta(self, weights), strict=True):
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                direction = momentum.lerp(weight.grad, 1 - beta1).sign_()
                weight.sub_(direction, alpha=group["lr"])
                momentum.lerp_(weight.grad, 1 - beta2)
