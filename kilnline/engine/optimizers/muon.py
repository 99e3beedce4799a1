"""Muon (Jordan et al., 2024) for the hidden matrices, and AdamW for the other weights."""

from collections import defaultdict
from typing import Any

import torch
from torch.optim import Optimizer

from kilnline.engine.objective import Objective
from kilnline.engine.optimizers import momenta, trained_weights
from kilnline.engine.optimizers.adamw import adamw
from kilnline.engine.precision import has_native_bfloat16
from kilnline.engine.settings import TrainSettings
from kilnline.engine.sharding import local, map_matrices, ranks_of

DEFAULT_LR = 1.2e-2
WIDTH_EXPONENT = 0.5  # an update's largest singular value grows with the root of the width
# Minimax odd quintics (Amsel et al., 2025). In turn they bring singular values between 0.035 and
# 1.9 to within about 15% of 1, in three steps where Newton-Schulz usually takes five.
_POLYNOMIALS = ((3.9487, -2.9089, 0.5518), (3.3184, -2.4885, 0.5100), (2.3007, -1.6689, 0.4188))
_LARGEST_SINGULAR_VALUE = 1.9
_ADAMW_RMS = 0.2  # the usual size of an element of AdamW's update
_NUMBERS_AT_ONCE = 2**25  # bounds the scratch memory


def build(objective: Objective, settings: TrainSettings, lr: float) -> list[Optimizer]:
    weights = trained_weights(objective)
    hidden = {id(weight) for weight in objective.hidden_matrices()}
    matrices = [weight for weight in weights if id(weight) in hidden]
    others = [weight for weight in weights if id(weight) not in hidden]
    optimizers: list[Optimizer] = []
    if matrices:
        options = {"lr": lr, "weight_decay": settings.weight_decay, "momentum": settings.momentum}
        optimizers.append(Muon(matrices, options))
    if others:
        optimizers.append(adamw(others, settings, lr))
    return optimizers


class Muon(Optimizer):
    """Orthogonalised momentum, scaled to AdamW's step size so that both share one learning rate.

    That scale is from Liu et al. (2025).
    Unlike `torch.optim.Muon` it takes stacks of expert matrices, batches matrices of one shape,
    and iterates in float32 where bfloat16 is emulated.
    """

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            batches = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None:
                    batches[weight.shape].append(weight)
            for weights in batches.values():
                count = max(1, _NUMBERS_AT_ONCE // weights[0].numel()) * ranks_of(weights[0])
                for start in range(0, len(weights), count):
                    self._update(weights[start : start + count], group)

    def _update(self, weights: list[Any], group: dict[str, Any]) -> None:
        """Take a step on matrices of one shape, which are orthogonalised as one stack."""
        lr = group["lr"]
        shape = weights[0].shape
        dtype = torch.bfloat16 if has_native_bfloat16(weights[0].device) else torch.float32
        directions = []
        for weight, momentum in zip(weights, momenta(self, weights), strict=True):
            momentum.lerp_(weight.grad, 1 - group["momentum"])
            nesterov = weight.grad.lerp_(momentum, group["momentum"])
            directions.append(nesterov.to(dtype))
        updates = map_matrices(orthogonalise, torch.stack(directions))
        size = lr * _ADAMW_RMS * max(shape[-2:]) ** 0.5
        for weight, update in zip(weights, local(updates), strict=True):
            weight.mul_(1 - lr * group["weight_decay"])
            local(weight.grad).copy_(update)  # as a buffer of the weight's type
            weight.sub_(weight.grad, alpha=size)


def orthogonalise(x: torch.Tensor) -> torch.Tensor:
    """Push the singular values of each matrix in a stack towards 1."""
    is_tall = x.shape[-2] > x.shape[-1]
    for step, (a, b, c) in enumerate(_POLYNOMIALS):
        gram = x.mT @ x if is_tall else x @ x.mT
        if step == 0:
            # The Gram matrix bounds the largest singular value more tightly than x's own norm.
            # Its norm sums fourth powers, which underflow for a dead layer: hence the floor.
            bound = gram.float().norm(dim=(-2, -1), keepdim=True).clamp_min(1e-14)
            scale = (_LARGEST_SINGULAR_VALUE**2 / bound).to(x.dtype)
            gram *= scale
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal(dim1=-2, dim2=-1).add_(a)
        if step == 0:
            factor *= scale.sqrt()
        x = x @ factor if is_tall else factor @ x
    return x
