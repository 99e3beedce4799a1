"""`train.loss`: a function of the user's that training minimises in place of cross-entropy."""

import torch
from torch import Tensor

from kilnline.core.plugins import Plugin
from kilnline.engine.precision import without_autocast
from kilnline.lm.loss import label_losses
from kilnline.tokens.packed import IGNORED


@torch.compiler.disable  # the number of tokens differs from step to step
def scored_only(values: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Drop prompts and padding: (..., width) and (...) become (tokens, width) and (tokens,)."""
    is_scored = labels != IGNORED
    return values[is_scored], labels[is_scored]


@torch.compiler.disable
def own_total(plugin: Plugin, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return the sums over these tokens of the plug-in's loss and of plain cross-entropy.

    `logits` are (tokens, vocabulary) and `targets` (tokens,). The second sum has no gradient.
    """
    logits = logits.float()
    with without_autocast(logits.device):
        cross_entropy = label_losses(logits.detach(), targets).sum()
        if not len(targets):  # a micro-batch of prompts alone, for which it need not be ready
            return logits.sum(), cross_entropy
        losses = plugin(logits, targets)
    if not isinstance(losses, Tensor) or losses.shape != targets.shape:
        found = f"the shape {tuple(losses.shape)}" if isinstance(losses, Tensor) else repr(losses)
        raise plugin.error(
            f"returned {found} for {len(targets)} tokens. Return a tensor with one loss a token, "
            'as F.cross_entropy does with reduction="none".'
        )
    if not losses.requires_grad:
        raise plugin.error(
            "returned losses without a gradient. Compute them from `logits` with torch, and "
            "without detach() or item()."
        )
    return losses.sum(), cross_entropy
