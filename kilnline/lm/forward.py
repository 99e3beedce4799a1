"""The forward pass over rows of packed documents, which must not see each other.

What is trained and scored must be what is exported. So a shortcut is taken only for a model on
which it gives the logits that the model's own pass gives each document alone.
"""

import copy
import inspect
from collections.abc import Callable
from enum import Enum
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from kilnline.engine.sharding import gathered
from kilnline.lm.architectures import Architecture, Routing, architecture_of, measure_routing
from kilnline.lm.loss import label_losses

_TOLERANCE = 2e-4  # of a position's logits, relative to their norm
_ONE_TIE_IN = 512  # rounding may send a token in so many to another of two equally good experts
_SHORT_DOCUMENTS = (3, 1, 2)


class Pass(Enum):
    FUSED = "the fused pass"
    PACKED = "the model's own pass"
    APART = "the model's own pass, on one document a row"


@torch.no_grad()
def choose_pass(model: Any, block_size: int, *, training: bool) -> Pass:
    """Return the quickest pass that is right for this model. The fused one has no dropout."""
    architecture = architecture_of(model.config.to_dict())
    if architecture:
        trial = perturbed_copy(model).train(training)
        input_ids, positions = probe_row(trial, block_size)
        expected, _ = own_logits(trial, input_ids, positions, Pass.APART)
        if architecture.with_pointer:
            expected = label_losses(expected, input_ids)
        if gives(partial(_fused_outputs, architecture, trial, input_ids, positions), expected):
            return Pass.FUSED
    return choose_own_pass(model, block_size)


@torch.no_grad()
def choose_own_pass(model: Any, block_size: int) -> Pass:
    """Return PACKED if the model tells documents apart by their positions, or else APART."""
    inputs = (perturbed_copy(model), *probe_row(model, block_size))
    expected, _ = own_logits(*inputs, Pass.APART)
    if gives(lambda: own_logits(*inputs, Pass.PACKED)[0], expected):
        return Pass.PACKED
    return Pass.APART


def own_logits(
    model: Any, input_ids: Tensor, positions: Tensor, kind: Pass
) -> tuple[Tensor, list[Routing]]:
    """Return `forward`'s logits, (batch, length, vocabulary), and each MoE layer's routing."""
    if kind is Pass.PACKED:
        logits, routers = _called(model, input_ids=input_ids, position_ids=positions)
    else:
        logits, routers = _one_document_a_row(model, input_ids.flatten(), positions.flatten())
    routings = [routing_of(router, model.config) for router in routers]
    return logits.reshape(*input_ids.shape, -1), routings


def routing_of(router_logits: Tensor, config: Any) -> Routing:
    """Measure one layer's routing from its router's logits, (tokens, experts)."""
    probabilities = router_logits.float().softmax(-1)
    chosen = probabilities.topk(config.num_experts_per_tok).indices
    return measure_routing(probabilities, chosen)


def accepted_inputs(model: Any, **inputs: Any) -> dict[str, Any]:
    """Keep the inputs that `forward` takes: a hand-written one may take only `input_ids`."""
    parameters = inspect.signature(model.forward).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in inputs.items() if takes_any or name in parameters}


def has_routers(config: Any) -> bool:
    return hasattr(config, "router_aux_loss_coef") and hasattr(config, "num_experts_per_tok")


def recomputed(block: Callable[..., Any], *inputs: Any) -> Any:
    """Call `block` without keeping its activations, which the backward pass makes again."""
    return gathered(partial(checkpoint, block, use_reentrant=False), *inputs)


@torch.no_grad()
def perturbed_copy(model: Any) -> Any:
    """Return a copy with noise on every weight.

    A new model's blocks start as the identity, which would hide any difference between passes.
    """
    trial = copy.deepcopy(model).eval()
    generator = torch.Generator().manual_seed(0)
    for weight in trial.parameters():
        spread = 0.5 * weight.shape[-1] ** -0.5 if weight.ndim > 1 else 0.1
        weight += spread * torch.randn(weight.shape, generator=generator).to(weight)
    return trial


def probe_row(model: Any, block_size: int) -> tuple[Tensor, Tensor]:
    """Return random tokens and positions, each (1, block): short documents, then a long one."""
    generator = torch.Generator().manual_seed(0)
    vocab_size = model.config.get_text_config().vocab_size
    input_ids = torch.randint(vocab_size, (1, block_size), generator=generator)
    positions = torch.cat([torch.arange(size) for size in (*_SHORT_DOCUMENTS, block_size)])
    return input_ids.to(model.device), positions[None, :block_size].to(model.device)


def gives(shortcut: Callable[[], Tensor], expected: Tensor) -> bool:
    """Whether the shortcut runs, and returns the expected logits."""
    try:
        return same_logits(shortcut(), expected)
    except Exception:  # it assumes a layout or an argument that this model lacks
        return False


def same_logits(found: Tensor, expected: Tensor) -> bool:
    if found.shape != expected.shape:
        return False
    errors = (found.float() - expected).norm(dim=-1) / expected.float().norm(dim=-1)
    is_close = errors <= _TOLERANCE  # and NaN is not
    return int((~is_close).sum()) <= errors.numel() // _ONE_TIE_IN


def _fused_outputs(fused: Architecture, model: Any, input_ids: Tensor, positions: Tensor) -> Tensor:
    """Return the fused pass's logits or, if it has none, its losses with the input as labels."""
    hidden = fused.hidden_states(model, input_ids, positions, gathered)[0]
    logits = model.lm_head(hidden)
    if fused.with_pointer:
        head_losses = label_losses(logits, input_ids)
        return fused.with_pointer(model, input_ids, positions, hidden, input_ids, head_losses)
    return logits


def _called(model: Any, **inputs: Any) -> tuple[Tensor, list[Tensor]]:
    """Return the logits, (tokens, vocabulary), and each router's, (tokens, experts)."""
    is_routed = has_routers(model.config)
    if is_routed:
        inputs["output_router_logits"] = True
    output = model(**accepted_inputs(model, use_cache=False, **inputs))
    routers = output.get("router_logits") if is_routed else None
    return output["logits"].flatten(0, 1), list(routers or ())


@torch.compiler.disable
def _one_document_a_row(
    model: Any, tokens: Tensor, positions: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """Return what `_called` does for flat tokens, giving each document a row of its own.

    Documents whose lengths round up to the same power of two share a batch. Their padding follows
    them, where it changes nothing in a causal model.
    """
    starts = torch.nonzero(positions == 0)[:, 0]
    lengths = starts.diff(append=starts.new_tensor([len(tokens)]))
    buckets = lengths.cpu().clamp_min(4).float().log2().ceil().to(tokens.device)
    places = []  # for each batch, where its tokens lie in `tokens`
    outputs = []
    for bucket in buckets.unique():
        own_starts = starts[buckets == bucket]
        own_lengths = lengths[buckets == bucket]
        columns = torch.arange(int(own_lengths.max()), device=tokens.device)
        indices = (own_starts[:, None] + columns).clamp_max(len(tokens) - 1)
        is_text = (columns < own_lengths[:, None]).flatten()
        logits, routers = _called(model, input_ids=tokens[indices])
        places.append(indices.flatten()[is_text])
        outputs.append([output[is_text] for output in (logits, *routers)])
    logits, *routers = (torch.cat(parts) for parts in zip(*outputs, strict=True))
    return logits[torch.cat(places).argsort()], routers
