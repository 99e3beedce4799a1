"""A language model's memory and work, from its transformers config alone."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from kilnline.core.plugins import is_plugin
from kilnline.engine.cost import Cost
from kilnline.lm.settings import ARCHITECTURES, SHAPE_OPTIONS, LmSettings

LOGITS_AT_ONCE = 2**26  # on a GPU, where the loss is taken in chunks
MAMBA_STATE, MAMBA_CHUNK = 32, 64
POINTER_SIZE, PAIR_BUCKETS = 32, 32_749  # a conv model's; the second is prime
_LOGIT_BYTES = 16  # itself, its log-probability and their gradients
_KINDS = {kind: name for name, kind in ARCHITECTURES.items()}


class Dimensions(NamedTuple):
    kind: str  # a built-in architecture; any other model is taken for a llama
    vocab: int
    hidden: int
    mlp: int  # that one token passes; in a mamba, the inner width
    layers: int
    heads: int
    spare_mlp: int = 0  # the width of the experts that a token does not pass
    routes: int = 1  # experts that it does
    is_tied: bool = False
    pairs: int = 0  # rows of a table of token pairs

    @property
    def active_weights(self) -> int:
        """Those that multiply each token."""
        hidden, mlp = self.hidden, self.mlp
        mamba = 3 * mlp + 2 * MAMBA_STATE + self.heads  # with the projections that select
        others = {"mamba": mamba, "gru": 7 * hidden + 2 * mlp, "conv": 4 * mlp}
        layers = self.layers * others.get(self.kind, 4 * hidden + 3 * mlp)
        return hidden * (layers + self.vocab + 3 * POINTER_SIZE * (self.kind == "conv"))

    @property
    def weights(self) -> int:
        embedded = self.pairs + (0 if self.is_tied else self.vocab)
        return self.active_weights + self.hidden * (embedded + 3 * self.layers * self.spare_mlp)

    def mixing_flops(self, block: int) -> int:
        """Forward and backward for each token, beyond the weights' (Chowdhery et al., 2022)."""
        if self.kind == "conv":
            return 12 * POINTER_SIZE * block
        scan = self.mlp * (min(block, MAMBA_CHUNK) + 2 * MAMBA_STATE * (block > MAMBA_CHUNK))
        products = {"mamba": scan, "gru": 0}.get(self.kind, 2 * self.hidden * block)
        return 6 * self.layers * products

    def layer_bytes(self, block: int, size: int) -> int:
        """What one layer keeps of a token for the backward pass, with numbers of `size` bytes."""
        hidden, mlp = self.hidden, self.mlp
        if self.kind == "mamba":
            scan = self.heads * (12 + size) * (MAMBA_CHUNK + block // MAMBA_CHUNK)
            return (8 + 4 * size) * hidden + (16 + 12 * size) * mlp + scan
        if self.kind == "gru":
            return (56 + 4 * size) * hidden + 2 * size * mlp
        if self.kind == "conv":  # with its share of the pointer's scores
            return 40 * hidden + 4 * size * mlp + 12 * block // self.layers
        routed = (20 + 3 * size * self.routes) * hidden + size * mlp if self.kind == "moe" else 0
        return (18 + 10 * size) * hidden + 4 * size * mlp + routed + size * block


def dimensions_of(config: Mapping[str, Any]) -> Dimensions:
    def first(default: int, *names: str) -> int:
        return next((config[name] for name in names if type(config.get(name)) is int), default)

    kind = _KINDS.get(config.get("model_type", ""), "llama")
    hidden = first(0, "hidden_size", "n_embd", "d_model")
    mlp, spare, routes = first(4 * hidden, "intermediate_size", "n_inner", "ffn_dim"), 0, 1
    if experts := first(0, "num_experts", "num_local_experts"):
        routes, each = first(1, "num_experts_per_tok"), first(mlp, "moe_intermediate_size")
        kind, mlp, spare = "moe", routes * each, (experts - routes) * each
    if kind == "mamba":
        mlp = first(2, "expand") * hidden
    layers = first(1, "num_hidden_layers", "n_layer", "num_layers")
    heads = first(1, "num_attention_heads", "num_heads", "n_head")
    vocab, is_tied = first(0, "vocab_size"), bool(config.get("tie_word_embeddings"))
    pairs = first(PAIR_BUCKETS * (kind == "conv"), "pair_buckets")
    return Dimensions(kind, vocab, hidden, mlp, layers, heads, spare, routes, is_tied, pairs)


def mamba_expansion(settings: LmSettings) -> int:
    """A Mamba block has no MLP, so it is widened to hold about a llama block's weights."""
    shape = settings.shape
    return settings.options.get("expand", max(1, round(4 / 3 + shape.mlp / shape.hidden)))


def planned_dimensions(settings: LmSettings, vocab_size: int) -> Dimensions | None:
    """Before the model is built. Only a plug-in itself knows its size."""
    if is_plugin(settings.architecture):
        return None
    config = dict(zip(SHAPE_OPTIONS, settings.shape, strict=True))
    config |= {"vocab_size": vocab_size, "expand": mamba_expansion(settings)}
    if settings.architecture == "moe":
        active = settings.options.get("num_experts_per_tok", settings.active_experts)
        config |= {"num_experts": settings.experts, "num_experts_per_tok": active}
        config["moe_intermediate_size"] = settings.shape.mlp // active
    return dimensions_of(
        {"model_type": ARCHITECTURES[settings.architecture]} | config | settings.options
    )


def language_cost(
    model: Dimensions, block: int, size: int, *, recomputes: bool, whole_logits: int = 0
) -> Cost:
    """A model's own pass holds the logits of `whole_logits` tokens a row, and not in chunks."""
    layer = model.layer_bytes(block, size)
    kept = 4 * model.hidden * model.layers + layer if recomputes else layer * model.layers
    # A layer's gradients take up to as much again as it kept.
    row_bytes = block * (kept + layer + 16 * model.hidden)
    scratch = 30 * size * model.hidden * (model.mlp + model.spare_mlp) * (model.kind == "moe")
    flops = block * (6 * model.active_weights + model.mixing_flops(block))
    cost = Cost(model.weights, model.weights, flops, row_bytes, scratch)
    rows = model.pairs + model.vocab * (1 if model.is_tied else 2)
    cost = replace(cost, embedded=rows * model.hidden)
    if whole_logits:
        return replace(cost, row_bytes=row_bytes + _LOGIT_BYTES * whole_logits * model.vocab)
    chunked = _LOGIT_BYTES * block * model.vocab, _LOGIT_BYTES * LOGITS_AT_ONCE
    return replace(cost, chunked_row_bytes=chunked[0], chunk_bytes=chunked[1])


def decoding_bytes(model: Dimensions, tokens: int) -> int:
    """For one row in float32, with its cache, through the model's own pass."""
    if model.kind == "mamba":  # transformers 5.17's scan; later ones take a third
        return 4 * model.mlp * (tokens * 48 + 3 * model.layers * MAMBA_STATE)
    passing = 12 * model.hidden + 4 * model.mlp + 2 * model.heads * tokens
    return 4 * (tokens * (4 * model.layers * model.hidden + passing) + 2 * model.vocab)
