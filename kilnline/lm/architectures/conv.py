"""Convolutions with a pointer. The class is in modeling_conv.py, which exports carry."""

from typing import Any

from torch import Tensor

from kilnline.lm.architectures import Apply, Architecture, Routing, modeling_conv
from kilnline.lm.cost import PAIR_BUCKETS, POINTER_SIZE
from kilnline.lm.settings import LmSettings
from kilnline.tokens.packed import IGNORED


def _config(settings: LmSettings, block_size: int) -> dict[str, Any]:
    return {
        "intermediate_size": settings.shape.mlp,
        "max_position_embeddings": block_size,
        "pair_buckets": PAIR_BUCKETS,
        "pointer_size": POINTER_SIZE,
    }


def _initialise(model: Any) -> None:
    model.embed_tokens.weight /= modeling_conv.EMBEDDING_SCALE
    model.embed_pairs.weight.zero_()


def hidden_states(
    model: Any, input_ids: Tensor, positions: Tensor, apply: Apply
) -> tuple[Tensor, list[Routing]]:
    x = model.embed(input_ids, positions)
    for layer in model.layers:
        x = apply(_block, layer, x, positions)
    return model.norm(x), []


def _block(layer: Any, x: Tensor, positions: Tensor) -> Tensor:
    return layer.forward(x, positions)  # `apply` stands in for the layer's hooks


def _with_pointer(
    model: Any,
    input_ids: Tensor,
    positions: Tensor,
    hidden: Tensor,
    labels: Tensor,
    head_losses: Tensor,
) -> Tensor:
    """Return each label's loss, flat. Unlike `forward`, it works out only the label's chance."""
    repeats, draws = model.pointer(hidden, positions)
    repeated = (repeats * (input_ids[:, None] == labels[..., None])).sum(-1)
    drawn = draws * (-head_losses).exp().view_as(labels)
    chances = repeated + drawn + modeling_conv.LEAST_PROBABILITY
    return (-chances.log() * (labels != IGNORED)).flatten()


ARCHITECTURE = Architecture(
    modeling_conv.ConvForCausalLM,
    _config,
    hidden_states,
    traced=None,
    initialise=_initialise,
    with_pointer=_with_pointer,
)
