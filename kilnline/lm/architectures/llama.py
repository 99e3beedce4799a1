"""Llama (Touvron et al., 2023): rotary attention and a gated MLP."""

from typing import Any

from torch import Tensor
from transformers import LlamaForCausalLM

from kilnline.lm.architectures import (
    Apply,
    Architecture,
    Routing,
    rms_norm,
)
from kilnline.lm.architectures.attention import (
    AttentionContext,
    attended,
    attention_config,
    attention_context,
    look_back,
    short_documents,
    traced_attention,
)


def hidden_states(
    model: Any, input_ids: Tensor, positions: Tensor, apply: Apply, band: Tensor | None = None
) -> tuple[Tensor, list[Routing]]:
    x = model.get_input_embeddings()(input_ids)
    context = attention_context(model.model.rotary_emb, positions, band)
    for layer in model.model.layers:
        x = apply(_block, layer, x, context)
    return rms_norm(model.model.norm, x), []


def before_last_mlp(
    model: Any, input_ids: Tensor, positions: Tensor, band: Tensor | None = None
) -> Tensor:
    """Run the model up to its last attention, after which tokens no longer see each other."""
    x = model.get_input_embeddings()(input_ids)
    context = attention_context(model.model.rotary_emb, positions, band)
    *earlier, last = model.model.layers
    for layer in earlier:
        x = _block(layer, x, context)
    return attended(last, x, context)


def from_last_mlp(model: Any, x: Tensor) -> Tensor:
    return rms_norm(model.model.norm, _fed_forward(model.model.layers[-1], x))


def _block(layer: Any, x: Tensor, context: AttentionContext) -> Tensor:
    return _fed_forward(layer, attended(layer, x, context))


def _fed_forward(layer: Any, x: Tensor) -> Tensor:
    return x + layer.mlp(rms_norm(layer.post_attention_layernorm, x))


ARCHITECTURE = Architecture(
    LlamaForCausalLM,
    attention_config,
    hidden_states,
    traced=lambda model: traced_attention(model, lambda mlp, x: mlp(x)),
    prepare=short_documents,
    halves=(before_last_mlp, from_last_mlp),
    look_back=look_back,
)
