"""Cross-entropy through the head, without holding a large vocabulary's logits whole."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from kilnline.engine.devices import is_on_host
from kilnline.engine.precision import cast_type
from kilnline.lm.cost import LOGITS_AT_ONCE
from kilnline.tokens.packed import IGNORED

Tensor = torch.Tensor
_LOGITS_AT_ONCE = 2**22  # about what a CPU's last cache holds


def label_losses(logits: Tensor, labels: Tensor) -> Tensor:
    """Nats for each label, flat. An ignored label costs 0."""
    flat = logits.flatten(0, -2).float()
    if torch.compiler.is_compiling() and is_on_host(flat):  # cross_entropy's kernel is slow there
        own = flat.gather(1, labels.flatten().clamp_min(0)[:, None])[:, 0]
        return (flat.logsumexp(-1) - own).where(labels.flatten() != IGNORED, 0)
    return F.cross_entropy(flat, labels.flatten(), ignore_index=IGNORED, reduction="none")


def losses_through_head(head: Any, hidden: Tensor, labels: Tensor) -> Tensor:
    """`label_losses` of the head's logits."""
    rows = _rows_at_once(head, hidden)
    pieces = zip(hidden.flatten(0, -2).split(rows), labels.flatten().split(rows), strict=True)
    return torch.cat([label_losses(head(x), own) for x, own in pieces])


def total_loss(head: Any, hidden: Tensor, labels: Tensor) -> Tensor:
    hidden, labels, rows = hidden.flatten(0, -2), labels.flatten(), _rows_at_once(head, hidden)
    # Compiled for a GPU, the loss is one kernel that keeps only the 16-bit logits.
    if len(labels) <= rows or (torch.compiler.is_compiling() and not is_on_host(hidden)):
        return _summed(head, hidden, labels)
    if is_on_host(hidden) and cast_type(hidden.device) != torch.float16:  # it has no loss scale
        return _in_chunks(hidden, head.weight, labels)
    again = partial(checkpoint, _summed, head, use_reentrant=False, preserve_rng_state=False)
    chunks = zip(hidden.split(rows), labels.split(rows), strict=True)
    return torch.stack([again(*chunk) for chunk in chunks]).sum()


def _summed(head: Any, hidden: Tensor, labels: Tensor) -> Tensor:
    return label_losses(head(hidden), labels).sum()


def _rows_at_once(head: Any, hidden: Tensor) -> int:
    return max(1, (_LOGITS_AT_ONCE if is_on_host(hidden) else LOGITS_AT_ONCE) // head.out_features)


@torch.compiler.disable
def _in_chunks(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    dtype = cast_type(hidden.device)
    scored = torch.nonzero(labels != IGNORED)[:, 0]
    with torch.autocast("cpu", enabled=False):
        return _ChunkedLoss.apply(hidden[scored].to(dtype), weight, labels[scored])


class _ChunkedLoss(torch.autograd.Function):
    """Each chunk's gradients are taken at once, while its logits are still in the cache."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
        matrix, rows = weight.to(hidden.dtype), max(1, _LOGITS_AT_ONCE // len(weight))
        total, by_weight, by_hidden = torch.zeros(()), torch.zeros_like(weight), []
        for x, label in zip(hidden.split(rows), labels[:, None].split(rows), strict=True):
            logits = x @ matrix.T
            error = logits.softmax(-1, dtype=torch.float32)
            # Through the likeliest token, since the label's own probability may underflow.
            log_sum = logits.amax(-1, True).float() - error.amax(-1, True).log()
            total += (log_sum - logits.gather(1, label)).sum()
            error = error.scatter_(1, label, error.gather(1, label) - 1).to(x.dtype)
            by_hidden.append(error @ matrix)
            if x.dtype == weight.dtype:
                by_weight.addmm_(error.T, x)
            else:
                by_weight += error.T @ x
        ctx.save_for_backward(torch.cat(by_hidden), by_weight)
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor, Tensor, None]:  # type: ignore[override]
        by_hidden, by_weight = ctx.saved_tensors
        return by_hidden * scale, by_weight * scale, None
