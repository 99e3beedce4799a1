"""A language model's memory and work, from its transformers config alone."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from kilnline.core.plugins import is_plugin
from kilnline.engine.cost import Cost
from kilnline.lm.settings import ARCHITECTURES, SAMPLED, SHAPE_OPTIONS, LmSettings

LOGITS_AT_ONCE = 2**26  # on a GPU, where the loss is taken in chunks
SAMPLED_TOKENS = 512  # of the vocabulary for each row, under `train.loss: sampled`
MAMBA_STATE = 32
MAMBA_CHUNK = 64
POINTER_SIZE = 32  # of a conv model
PAIR_BUCKETS = 32_749  # likewise; a prime
SMALL_VOCABULARY = 2048  # up to here, a sample saves too little time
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
    is_sampled: bool = False  # whether training takes the loss over a sample of the vocabulary

    @property
    def logits(self) -> int:
        """The logits that training works out for each token."""
        return SAMPLED_TOKENS if self.is_sampled else self.vocab

    def with_loss(self, loss: str) -> "Dimensions":
        return self._replace(is_sampled=loss == SAMPLED and self.vocab > SMALL_VOCABULARY)

    @property
    def active_weights(self) -> int:
        """The weights that multiply each token."""
        outputs = self.logits  # here and below, in columns as wide as the model
        if self.kind == "mamba":
            layer = 3 * self.mlp + 2 * MAMBA_STATE + self.heads  # with the projections that select
        elif self.kind == "gru":
            layer = 7 * self.hidden + 2 * self.mlp
        elif self.kind == "conv":
            layer = 4 * self.mlp
            outputs += 3 * POINTER_SIZE
        else:
            layer = 4 * self.hidden + 3 * self.mlp
        return self.hidden * (self.layers * layer + outputs)

    @property
    def weights(self) -> int:
        embedded = self.pairs + (0 if self.is_tied else self.vocab)
        unsampled = self.vocab - self.logits
        idle_experts = 3 * self.layers * self.spare_mlp
        return self.active_weights + self.hidden * (embedded + unsampled + idle_experts)

    def mixing_flops(self, block: int) -> int:
        """Return a token's FLOPs in attention or a scan, both ways (Chowdhery et al., 2022)."""
        if self.kind == "gru":
            return 0
        if self.kind == "conv":
            return 12 * POINTER_SIZE * block
        if self.kind == "mamba":
            span = block if block <= MAMBA_CHUNK else MAMBA_CHUNK + 2 * MAMBA_STATE
            return 6 * self.layers * self.mlp * span
        return 12 * self.layers * self.hidden * block

    def layer_bytes(self, block: int, size: int) -> int:
        """Return what a layer keeps of a token for the backward pass, at `size` bytes a number."""
        hidden = self.hidden
        mlp = self.mlp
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
    """Read the sizes from any model's config, in which families use different names for them."""

    def first(default: int, *names: str) -> int:
        return next((config[name] for name in names if type(config.get(name)) is int), default)

    kind = _KINDS.get(config.get("model_type", ""), "llama")
    hidden = first(0, "hidden_size", "n_embd", "d_model")
    mlp = first(4 * hidden, "intermediate_size", "n_inner", "ffn_dim")
    spare = 0
    routes = 1
    experts = first(0, "num_experts", "num_local_experts")
    if experts:
        kind = "moe"
        routes = first(1, "num_experts_per_tok")
        expert_width = first(mlp, "moe_intermediate_size")
        mlp = routes * expert_width
        spare = (experts - routes) * expert_width
    if kind == "mamba":
        mlp = first(2, "expand") * hidden
    layers = first(1, "num_hidden_layers", "n_layer", "num_layers")
    heads = first(1, "num_attention_heads", "num_heads", "n_head")
    vocab = first(0, "vocab_size")
    is_tied = bool(config.get("tie_word_embeddings"))
    pairs = first(PAIR_BUCKETS if kind == "conv" else 0, "pair_buckets")
    return Dimensions(kind, vocab, hidden, mlp, layers, heads, spare, routes, is_tied, pairs)


def mamba_expansion(settings: LmSettings) -> int:
    """A Mamba block has no MLP, so it is widened to hold about a llama block's weights."""
    shape = settings.shape
    return settings.options.get("expand", max(1, round(4 / 3 + shape.mlp / shape.hidden)))


def planned_dimensions(settings: LmSettings, vocab_size: int) -> Dimensions | None:
    """Return the sizes that the model will have, or None for a plug-in, which alone knows them."""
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
    """Estimate a training step on rows of `block` tokens, at `size` bytes a number.

    `whole_logits` is how many of a row's tokens have their logits held at once, as in a model's own
    pass. With 0, the loss is taken in chunks.
    """
    layer = model.layer_bytes(block, size)
    kept = 4 * model.hidden * model.layers + layer if recomputes else layer * model.layers
    # A layer's gradients take up to as much again as it kept.
    row_bytes = block * (kept + layer + 16 * model.hidden)
    scratch = 0
    if model.kind == "moe":
        scratch = 30 * size * model.hidden * (model.mlp + model.spare_mlp)
    flops = block * (6 * model.active_weights + model.mixing_flops(block))
    cost = Cost(model.weights, model.weights, flops, row_bytes, scratch)
    rows = model.pairs + model.vocab * (1 if model.is_tied else 2)
    cost = replace(cost, embedded=rows * model.hidden)
    if model.is_sampled:  # these few logits are always held whole
        whole_logits = block
    if whole_logits:
        return replace(cost, row_bytes=row_bytes + _LOGIT_BYTES * whole_logits * model.logits)
    return replace(
        cost,
        chunked_row_bytes=_LOGIT_BYTES * block * model.vocab,
        chunk_bytes=_LOGIT_BYTES * LOGITS_AT_ONCE,
    )


def decoding_bytes(model: Dimensions, tokens: int) -> int:
    """Estimate the memory to decode one row in float32, with the model's own pass and cache."""
    if model.kind == "mamba":  # transformers 5.17's scan; later ones take a third
        return 4 * model.mlp * (tokens * 48 + 3 * model.layers * MAMBA_STATE)
    passing = 12 * model.hidden + 4 * model.mlp + 2 * model.heads * tokens
    return 4 * (tokens * (4 * model.layers * model.hidden + passing) + 2 * model.vocab)
