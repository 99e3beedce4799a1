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
_MOST_EAGER_ROWS = 512  # with more, a matrix product is no quicker, and the logits leave the cache


def label_losses(logits: Tensor, labels: Tensor) -> Tensor:
    """Return each label's loss in nats, flat. An ignored label costs 0."""
    flat = logits.flatten(0, -2).float()
    if torch.compiler.is_compiling() and is_on_host(flat):  # cross_entropy's kernel is slow there
        own = flat.gather(1, labels.flatten().clamp_min(0)[:, None])[:, 0]
        return (flat.logsumexp(-1) - own).where(labels.flatten() != IGNORED, 0)
    return F.cross_entropy(flat, labels.flatten(), ignore_index=IGNORED, reduction="none")


def losses_through_head(head: Any, hidden: Tensor, labels: Tensor) -> Tensor:
    """Return `label_losses` of the head's logits, which are made a chunk at a time."""
    rows = _rows_at_once(head.out_features, hidden)
    chunks = zip(hidden.flatten(0, -2).split(rows), labels.flatten().split(rows), strict=True)
    return torch.cat([label_losses(head(x), own_labels) for x, own_labels in chunks])


def total_loss(head: Any, hidden: Tensor, labels: Tensor) -> Tensor:
    """Sum the labels' losses for training, keeping few logits for the backward pass."""
    rows = _rows_at_once(head.out_features, hidden)
    hidden = hidden.flatten(0, -2)
    labels = labels.flatten()
    # Compiled for a GPU, the loss is one kernel that keeps only the 16-bit logits.
    if len(labels) <= rows or (torch.compiler.is_compiling() and not is_on_host(hidden)):
        return _summed(head, hidden, labels)
    if is_on_host(hidden) and cast_type(hidden.device) != torch.float16:  # it has no loss scale
        return _in_chunks(hidden, head.weight, labels)
    recomputed = partial(checkpoint, _summed, head, use_reentrant=False, preserve_rng_state=False)
    chunks = zip(hidden.split(rows), labels.split(rows), strict=True)
    return torch.stack([recomputed(*chunk) for chunk in chunks]).sum()


def _summed(head: Any, hidden: Tensor, labels: Tensor) -> Tensor:
    return label_losses(head(hidden), labels).sum()


def _rows_at_once(vocab_size: int, hidden: Tensor) -> int:
    logits = _LOGITS_AT_ONCE if is_on_host(hidden) else LOGITS_AT_ONCE
    rows = max(1, logits // vocab_size)
    if is_on_host(hidden) and not torch.compiler.is_compiling():
        return min(rows, _MOST_EAGER_ROWS)
    return rows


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
        matrix = weight.to(hidden.dtype)
        rows = _rows_at_once(len(weight), hidden)
        total = torch.zeros(())
        weight_grad = torch.zeros_like(weight)
        hidden_grads = []
        for x, label in zip(hidden.split(rows), labels[:, None].split(rows), strict=True):
            logits = x @ matrix.T
            chances = logits.softmax(-1, dtype=torch.float32)
            # Through the likeliest token, since the label's own probability may underflow.
            log_sum = logits.amax(-1, True).float() - chances.amax(-1, True).log()
            total += (log_sum - logits.gather(1, label)).sum()
            # The gradient by the logits is the probabilities, less 1 at the label.
            chances.scatter_(1, label, chances.gather(1, label) - 1)
            logits_grad = chances.to(x.dtype)
            hidden_grads.append(logits_grad @ matrix)
            if x.dtype == weight.dtype:
                weight_grad.addmm_(logits_grad.T, x)
            else:
                weight_grad += logits_grad.T @ x
        ctx.save_for_backward(torch.cat(hidden_grads), weight_grad)
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor, Tensor, None]:  # type: ignore[override]
        hidden_grad, weight_grad = ctx.saved_tensors
        return hidden_grad * scale, weight_grad * scale, None
