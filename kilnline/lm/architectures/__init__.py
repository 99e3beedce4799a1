"""The built-in architectures. Each module here holds one, as its `ARCHITECTURE`."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from kilnline.lm.settings import ARCHITECTURES, LmSettings

Tensor = torch.Tensor
Apply = Callable[..., Any]  # calls a block on its inputs, and may recompute it for the gradient
PAST = "past"  # the axis of a traced state that grows with the text
PLUGIN_KEY = "kilnline_plugin"  # in the config of a model that a plug-in built
CONSTANT_ENTRY = 2.0  # under `init: bigram`, entry 0 of every embedding once it is normalised


class Routing(NamedTuple):
    balance: Tensor  # 1 when load and probability are even; grows as they gather on few experts
    load: Tensor  # each expert's share of the routed tokens


class Traced(NamedTuple):
    """A model as steps that ONNX can trace."""

    layers: Any
    norm: Any  # before the head
    step: Callable[..., tuple[Tensor, ...]]  # (layer, x, mask, *old state) -> (x, *new state)
    states: dict[str, tuple[int | str, ...]]  # each layer's, with shapes after the batch axis
    prefix: str = "past"


@dataclass(frozen=True)
class Architecture:
    model_class: Any
    config: Callable[[LmSettings, int], dict[str, Any]]  # its own keys, given the block size
    # The fused pass: (model, input_ids, positions, apply) -> what goes into the head, and each
    # MoE layer's routing. Position 0 starts a document. It must equal the model's own pass.
    hidden_states: Callable[..., tuple[Tensor, list[Routing]]]
    traced: Callable[[Any], Traced] | None
    compiles: bool = True
    # From positions that are still on the host, more keyword arguments for `hidden_states`.
    prepare: Callable[[Tensor], dict[str, Any]] = lambda _: {}
    # The fused pass in two parts, of which only scored tokens need the second.
    halves: tuple[Callable[..., Tensor], Callable[..., Tensor]] | None = None
    initialise: Callable[[Any], None] = lambda _: None  # follows the common initialisation
    look_back: Callable[[Any], None] = lambda _: None  # follows `init: bigram`
    # For a model that can also copy a token: (model, input_ids, positions, hidden states, labels,
    # each label's loss under the head alone) -> each label's loss. Both losses are flat.
    with_pointer: Callable[..., Tensor] | None = None


def built_in(name: str) -> Architecture:
    return importlib.import_module(f"{__name__}.{name}").ARCHITECTURE


def architecture_of(config: Any) -> Architecture | None:
    """Return the built-in architecture of a config's dict, or None for any other model."""
    names = {kind: name for name, kind in ARCHITECTURES.items()}
    name = None if config.get(PLUGIN_KEY) else names.get(config.get("model_type"))
    return built_in(name) if name else None


def same_document_past(positions: Tensor) -> Tensor:
    """(batch, 1, query, key): true where the key is the query or before it in its document."""
    index = torch.arange(positions.shape[1], device=positions.device)
    distance = index[:, None] - index
    return ((distance >= 0) & (distance <= positions[:, :, None]))[:, None]


def rms_norm(norm: Any, x: Tensor) -> Tensor:
    return F.rms_norm(x.float(), norm.weight.shape, norm.weight.float(), norm.variance_epsilon)


def measure_routing(probabilities: Tensor, chosen: Tensor) -> Routing:
    """Take a router's probabilities, (tokens, experts), and its choices, (tokens, top k)."""
    experts = probabilities.shape[-1]
    is_chosen = chosen[..., None] == torch.arange(experts, device=chosen.device)
    load = is_chosen.sum((0, 1)) / chosen.numel()
    return Routing(experts * (load * probabilities.mean(0)).sum(), load)


def traced_norm(norm: Any, x: Tensor) -> Tensor:
    """Apply RMS norm in plain operations, which ONNX can trace."""
    epsilon = norm.eps if hasattr(norm, "eps") else norm.variance_epsilon
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + epsilon) * norm.weight


def text_mask(mask: Tensor, x: Tensor) -> Tensor:
    """(batch, length, 1): 1 at each new token that is not padding."""
    new = torch.arange(x.shape[1]) + (mask.shape[1] - x.shape[1])
    return mask.index_select(1, new)[..., None].float()
