"""A language model of short convolutions and MLPs, which copies words through a pointer.

A model that trains for minutes gets little from attention but the last few tokens and repeated
words. Here those come cheaply: from causal convolutions, from hashed embeddings of token pairs
(Huang et al., 2025), and from a pointer sentinel (Merity et al., 2016).

Exports carry a copy of this file, so it imports nothing from kilnline.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import DynamicCache, GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.cache_utils import DynamicLayer
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import CausalLMOutputWithPast

Recall = Callable[[Tensor], Tensor]  # puts the earlier tokens' values before the new tokens'

EMBEDDING_SCALE = 3.0  # stored this much smaller, embeddings learn this much faster
LEAST_PROBABILITY = 1e-30  # keeps logarithms and their gradients finite
_PAIR_HASH = 1_000_003
_SENTINEL_LEAD = 6.0  # at first, the vocabulary outweighs a few hundred places to point at


class ConvConfig(PretrainedConfig):
    model_type = "kilnline_conv"

    def __init__(
        self,
        vocab_size: int = 512,
        hidden_size: int = 128,
        intermediate_size: int = 384,
        num_hidden_layers: int = 3,
        pair_buckets: int = 8192,
        pointer_size: int = 32,
        max_position_embeddings: int = 256,
        dropout: float = 0.0,
        tie_word_embeddings: bool = False,
        **options: Any,
    ) -> None:
        if min(pair_buckets, pointer_size) < 1:
            raise ValueError("pair_buckets and pointer_size must be at least 1")
        self.vocab_size = vocab_size
        self.hidden_size = hidden_size
        self.intermediate_size = intermediate_size
        self.num_hidden_layers = num_hidden_layers
        self.pair_buckets = pair_buckets
        self.pointer_size = pointer_size
        self.max_position_embeddings = max_position_embeddings
        self.dropout = dropout
        self.tie_word_embeddings = tie_word_embeddings
        super().__init__(**options)


def nothing_earlier(values: Tensor) -> Tensor:
    return values


def _shifted(values: Tensor, back: int, length: int) -> Tensor:
    """For each of the last `length` tokens, the values of the token `back` before it."""
    earlier = values[:, :-back][:, -length:]
    return F.pad(earlier, (0, 0, length - earlier.shape[1], 0))


def _in_document(values: Tensor, back: int, positions: Tensor) -> Tensor:
    return _shifted(values, back, positions.shape[1]) * (positions >= back)[..., None]


class ConvBlock(GradientCheckpointingLayer):
    def __init__(self, config: ConvConfig) -> None:
        super().__init__()
        width = config.hidden_size
        self.norm = nn.RMSNorm(width, eps=1e-6)
        self.taps = nn.ParameterList(0.3 * torch.randn(width) for _ in range(2))
        self.up_proj = nn.Linear(width, config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, width, bias=False)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, positions: Tensor, recall: Recall = nothing_earlier) -> Tensor:
        mixed = self.norm(x)
        seen = recall(mixed)
        for back, tap in enumerate(self.taps, 1):
            mixed = mixed + tap * _in_document(seen, back, positions)
        active = F.relu(self.up_proj(mixed))  # squared, after So et al. (2021)
        return x + self.dropout(self.down_proj(active * active))


class Pointer(nn.Module):
    def __init__(self, config: ConvConfig) -> None:
        super().__init__()
        self.size = config.pointer_size
        self.config = config
        self.proj = nn.Linear(config.hidden_size, 3 * self.size, bias=False)
        self.sentinel = nn.Parameter(torch.zeros(config.hidden_size))

    def forward(
        self, hidden: Tensor, positions: Tensor, recall: Recall = nothing_earlier
    ) -> tuple[Tensor, Tensor]:
        """The chance of repeating each token so far, and of drawing from the vocabulary instead.

        A token scores by what it is, and by how much the context before it is like the present.
        """
        projected = self.proj(hidden)
        context, query, _ = projected.split(self.size, -1)
        contexts, _, keys = recall(projected).split(self.size, -1)
        seen = keys.shape[1]
        keys = torch.cat([_shifted(contexts, 1, seen), keys], -1)
        scores = (torch.cat([context, query], -1) * self.size**-0.5) @ keys.mT
        index = torch.arange(seen, device=hidden.device)
        distance = index[-hidden.shape[1] :, None] - index
        reach = positions.clamp_max(self.config.max_position_embeddings)
        is_visible = (distance >= 0) & (distance < reach[..., None])
        sentinel = (hidden * self.sentinel).sum(-1, keepdim=True) + _SENTINEL_LEAD
        scores = torch.cat([scores.float().where(is_visible, -torch.inf), sentinel.float()], -1)
        chances = scores.softmax(-1)
        return chances[..., :-1], chances[..., -1]


class ConvForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = ConvConfig
    supports_gradient_checkpointing = True
    _tied_weights_keys = {"lm_head.weight": "embed_tokens.weight"}  # noqa: RUF012

    def __init__(self, config: ConvConfig) -> None:
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.embed_pairs = nn.Embedding(config.pair_buckets, config.hidden_size)
        # Two blocks hold about the weights of one transformer layer.
        self.layers = nn.ModuleList(ConvBlock(config) for _ in range(2 * config.num_hidden_layers))
        self.norm = nn.RMSNorm(config.hidden_size, eps=1e-6)
        self.pointer = Pointer(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """Embed each token and its pair with the one before. `tokens` may start with old ones."""
        own = tokens[:, -positions.shape[1] :]
        before = _in_document(tokens[..., None], 1, positions)[..., 0]
        pairs = (before * _PAIR_HASH + own) % self.config.pair_buckets
        return EMBEDDING_SCALE * (self.embed_tokens(own) + self.embed_pairs(pairs))

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: DynamicCache | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int = 0,
        cache: DynamicCache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        output_hidden_states: bool | None = None,
        **options: Any,
    ) -> CausalLMOutputWithPast:
        """The logits are log-probabilities. Position 0 starts a document.

        As in transformers' own models, `labels` are shifted here, and the hidden states are the
        embeddings and each block's output, the last one after the final norm.
        """
        if input_ids is None or inputs_embeds is not None:
            raise ValueError(
                "This model cannot take inputs_embeds, since it hashes pairs of token ids and "
                "copies earlier ids. Pass input_ids."
            )
        cache = past_key_values if cache is None else cache  # the name differs by release
        if cache is None and use_cache:
            cache = DynamicCache()
        tokens = _recall(cache, 0, input_ids[..., None])[..., 0]
        if position_ids is None:
            mask = torch.ones_like(tokens) if attention_mask is None else attention_mask
            position_ids = (mask.cumsum(1) - 1)[:, -input_ids.shape[1] :]
        x = self.embed(tokens, position_ids)
        if output_hidden_states is None:
            output_hidden_states = self.config.output_hidden_states
        block_inputs = []
        for index, layer in enumerate(self.layers, 2):
            if output_hidden_states:
                block_inputs.append(x)
            x = layer(x, position_ids, partial(_recall, cache, index))
        hidden = self.norm(x)
        kept = slice(-logits_to_keep, None)
        repeats, draws = self.pointer(hidden, position_ids, partial(_recall, cache, 1))
        chances = draws[:, kept, None] * self.lm_head(hidden[:, kept]).float().softmax(-1)
        repeats = repeats[:, kept]
        chances = chances.scatter_add(-1, tokens[:, None].expand_as(repeats), repeats)
        logits = (chances + LEAST_PROBABILITY).log()
        loss = None
        if labels is not None:
            loss = self.loss_function(logits, labels, self.config.vocab_size, **options)
        hidden_states: Any = (*block_inputs, hidden) if output_hidden_states else None
        return CausalLMOutputWithPast(loss, logits, cache, hidden_states)


def _recall(cache: Any, index: int, values: Tensor) -> Tensor:
    """Values are cached as keys, so that `generate` treats them as it does attention's."""
    if cache is None:
        return values
    while len(cache.layers) <= index:  # `generate` makes only one for each of the config's layers
        cache.layers.append(DynamicLayer())
    return cache.update(values[:, None], values[:, None, :, :1], index)[0][:, 0]
