"""What llama and moe share: attention over packed documents, on transformers' own weights."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb, repeat_kv

from kilnline.engine.devices import is_on_host
from kilnline.lm.architectures import (
    CONSTANT_ENTRY,
    PAST,
    Traced,
    rms_norm,
    same_document_past,
    traced_norm,
)
from kilnline.lm.settings import LmSettings

Tensor = torch.Tensor
# In bfloat16 on a CPU the fused kernel is several times slower than two matrix products, until
# rows are so long that their scores take much memory. In float32 it is a fifth faster.
_LONGEST_PLAIN_ROW = 1024
_WIDEST_BAND = 8  # compiled for a CPU, a band of so many keys is quicker than a row's products
_QUERIES_AT_ONCE = 128
_FAST_ANGLE = 0.05  # radians a position; a rotary pair that turns more tells neighbours apart
_PAIR_SCORE = 2.0  # what each such pair adds to the score of the position that a head looks at


class AttentionContext(NamedTuple):
    cos: Tensor
    sin: Tensor
    visible: Tensor
    band: Tensor | None


def short_documents(positions: Tensor) -> dict[str, Any]:
    """If every document is short, as a scene's are, return the `band` for `banded_attention`.

    It is (width, tokens): for each distance back, whether a token's document reaches that far.
    """
    width = 2 * (int(positions.max()) // 2 + 1)  # each new width is compiled again
    if width > _WIDEST_BAND:
        return {}
    return {"band": torch.arange(width)[:, None] <= positions.flatten()}


def attention_context(
    rotary: Any, positions: Tensor, band: Tensor | None = None
) -> AttentionContext:
    # Rotary attention sees only distances, so a document need not restart its angles.
    index = torch.arange(positions.shape[1], device=positions.device)
    angles = (index[:, None] * rotary.inv_freq.float())[:, None]
    return AttentionContext(angles.cos(), angles.sin(), same_document_past(positions), band)


def attention_config(settings: LmSettings, block_size: int) -> dict[str, Any]:
    return {
        "intermediate_size": settings.shape.mlp,
        "num_attention_heads": settings.shape.heads,
        "num_key_value_heads": settings.shape.heads,
        "max_position_embeddings": block_size,
    }


def look_back(model: Any) -> None:
    """Point the first layer's heads at the tokens one and two places back, by turns.

    Every model learns such heads, but slowly. Their keys and queries read the constant entry of
    the embeddings, so only the rotary angles tell positions apart.
    """
    attention = model.model.layers[0].self_attn
    angles = model.model.rotary_emb.inv_freq
    fast = angles[angles > _FAST_ANGLE]
    size = (_PAIR_SCORE / attention.scaling) ** 0.5 / CONSTANT_ENTRY
    # (heads, the two halves that rotate together, fast pairs, width)
    halves = (-1, 2, attention.head_dim // 2)
    keys = attention.k_proj.weight.unflatten(0, halves)[:, :, : len(fast)]
    queries = attention.q_proj.weight.unflatten(0, halves)[:, :, : len(fast)]
    keys.zero_()
    queries.zero_()
    keys[:, 0, :, 0] = size
    for head, query in enumerate(queries):
        distance = 1 + head % 2
        query[0, :, 0] = size * torch.cos(-distance * fast)
        query[1, :, 0] = size * torch.sin(-distance * fast)


def attended(layer: Any, x: Tensor, context: AttentionContext) -> Tensor:
    """The first half of a decoder layer. (batch, length, width) in and out."""
    return x + _attend(layer.self_attn, rms_norm(layer.input_layernorm, x), context)


def _attend(layer: Any, x: Tensor, context: AttentionContext) -> Tensor:
    fused = torch.cat([layer.q_proj.weight, layer.k_proj.weight, layer.v_proj.weight])
    groups = layer.num_key_value_groups
    # q, k and v become (batch, length, heads, size).
    if groups == 1:
        q, k, v = F.linear(x, fused).unflatten(-1, (3, -1, layer.head_dim)).unbind(2)
    else:  # grouped-query attention (Ainslie et al., 2023)
        heads = F.linear(x, fused).unflatten(-1, (groups + 2, -1, layer.head_dim))
        q = heads[:, :, :groups].flatten(2, 3)
        k, v = heads[:, :, groups:].repeat_interleave(groups, 3).unbind(2)
    if hasattr(layer, "q_norm"):
        q = rms_norm(layer.q_norm, q)
        k = rms_norm(layer.k_norm, k)
    q = _rotated(q, context).to(v.dtype)
    k = _rotated(k, context).to(v.dtype)
    is_fused_on_host = is_on_host(x) and torch.compiler.is_compiling()
    if context.band is not None and is_fused_on_host and v.dtype == torch.float32:
        return layer.o_proj(banded_attention(q, k, v, context.band).flatten(2))
    q, k, v = (part.transpose(1, 2) for part in (q, k, v))
    if is_on_host(x) and v.dtype == torch.bfloat16 and x.shape[1] <= _LONGEST_PLAIN_ROW:
        mixed = _plain_attention(q, k, v, context.visible)
    else:
        mixed = F.scaled_dot_product_attention(q, k, v, attn_mask=context.visible)
    return layer.o_proj(mixed.transpose(1, 2).flatten(2))


def _plain_attention(q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> Tensor:
    """Attend in chunks of queries. Each chunk skips the later keys, which it may not see anyway."""
    q = q * q.shape[-1] ** -0.5
    # Adding a mask costs nothing in the backward pass, unlike `torch.where` on the scores.
    mask = torch.where(visible, 0.0, -1e30).to(q.dtype)
    mixed = []
    for start in range(0, q.shape[2], _QUERIES_AT_ONCE):
        end = start + _QUERIES_AT_ONCE
        scores = q[:, :, start:end] @ k[:, :, :end].mT
        scores += mask[:, :, start:end, :end]
        mixed.append(scores.softmax(-1) @ v[:, :, :end])
    return torch.cat(mixed, dim=2)


def banded_attention(q: Tensor, k: Tensor, v: Tensor, band: Tensor) -> Tensor:
    """Attend to the last few keys only. All are (batch, length, heads, size)."""
    width, tokens = band.shape

    def earlier(x: Tensor) -> list[Tensor]:
        padded = F.pad(x.flatten(0, 1), (0, 0, 0, 0, width - 1, 0))
        return [padded[width - 1 - back :][:tokens] for back in range(width)]

    scores = torch.stack([(q.flatten(0, 1) * keys).sum(-1) for keys in earlier(k)])
    weights = (scores * q.shape[-1] ** -0.5).where(band[..., None], -1e30).softmax(0)
    parts = [weights[back, ..., None] * values for back, values in enumerate(earlier(v))]
    return sum(parts[1:], parts[0]).view(q.shape)


def _rotated(x: Tensor, context: AttentionContext) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    cos = context.cos
    sin = context.sin
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def traced_attention(model: Any, feed_forward: Callable[[Any, Tensor], Tensor]) -> Traced:
    inner = model.model
    shape = (model.config.num_key_value_heads, PAST, inner.layers[0].self_attn.head_dim)
    step = partial(_step, inner.rotary_emb, feed_forward)
    return Traced(inner.layers, inner.norm, step, {"key": shape, "value": shape}, "past_key_values")


def _step(
    rotary: Any,
    feed_forward: Callable[..., Tensor],
    layer: Any,
    x: Tensor,
    mask: Tensor,
    keys: Tensor,
    values: Tensor,
) -> tuple[Tensor, ...]:
    """Run one layer on new tokens. Return its output, and the keys and values with theirs."""
    attention = layer.self_attn
    inputs = traced_norm(layer.input_layernorm, x)
    q, k, v = (
        projection(inputs).unflatten(-1, (-1, attention.head_dim)).transpose(1, 2)
        for projection in (attention.q_proj, attention.k_proj, attention.v_proj)
    )
    if hasattr(attention, "q_norm"):
        q = traced_norm(attention.q_norm, q)
        k = traced_norm(attention.k_norm, k)
    new = torch.arange(x.shape[1]) + keys.shape[2]
    positions = (mask.cumsum(1) - 1).index_select(1, new)
    angles = positions[..., None].float() * rotary.inv_freq.repeat(2)
    scale = rotary.attention_scaling
    q, k = apply_rotary_pos_emb(q, k, angles.cos() * scale, angles.sin() * scale)
    keys = torch.cat([keys, k], dim=2)
    values = torch.cat([values, v], dim=2)
    visible = (torch.arange(mask.shape[1]) <= new[:, None]) & (mask[:, None, None] > 0)
    k = repeat_kv(keys, attention.num_key_value_groups)
    v = repeat_kv(values, attention.num_key_value_groups)
    scores = (q * attention.scaling @ k.mT).masked_fill(~visible, -1e30)
    x = x + attention.o_proj((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))
    inputs = traced_norm(layer.post_attention_layernorm, x)
    return x + feed_forward(layer.mlp, inputs), keys, values
