"""A residual GRU language model for transformers.

Exports carry a copy of this file, so it imports nothing from kilnline.
"""

from typing import Any, cast

import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from transformers import DynamicCache, GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.activations import ACT2FN
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import CausalLMOutputWithPast


class GruConfig(PretrainedConfig):
    model_type = "kilnline_gru"

    def __init__(
        self,
        vocab_size: int = 512,
        hidden_size: int = 128,
        intermediate_size: int = 384,
        num_hidden_layers: int = 3,
        hidden_act: str = "gelu",
        dropout: float = 0.0,
        tie_word_embeddings: bool = False,
        **options: Any,
    ) -> None:
        self.vocab_size = vocab_size
        self.hidden_size = hidden_size
        self.intermediate_size = intermediate_size
        self.num_hidden_layers = num_hidden_layers
        self.hidden_act = hidden_act
        self.dropout = dropout
        self.tie_word_embeddings = tie_word_embeddings
        super().__init__(**options)


def document_order(starts: torch.Tensor) -> nn.utils.rnn.PackedSequence:
    """The flat token indices of a batch, packed as one sequence for each document."""
    begins = starts.flatten().nonzero().flatten().tolist()
    indices = torch.arange(starts.numel(), device=starts.device)
    return pack_sequence(list(indices.tensor_split(begins[1:])), enforce_sorted=False)


class GruBlock(GradientCheckpointingLayer):
    def __init__(self, config: GruConfig) -> None:
        super().__init__()
        width = config.hidden_size
        self.gru_norm = nn.RMSNorm(width, eps=1e-6)
        self.gru = nn.GRU(width, width, batch_first=True)
        self.out_proj = nn.Linear(width, width, bias=False)
        self.mlp_norm = nn.RMSNorm(width, eps=1e-6)
        self.up_proj = nn.Linear(width, config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, width, bias=False)
        self.act_fn = ACT2FN[config.hidden_act]
        self.dropout = nn.Dropout(config.dropout)

    def forward(
        self,
        x: torch.Tensor,
        state: torch.Tensor | None = None,
        documents: nn.utils.rnn.PackedSequence | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The block's output and the GRU's state at every token. `documents` each start at zero."""
        inputs = self.gru_norm(x).float()
        # A recurrence piles up rounding. The meta device has no autocast to switch off.
        with torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False):
            if documents is None:
                states, _ = self.gru(inputs, state)
            else:
                packed, _ = self.gru(documents._replace(data=inputs.flatten(0, 1)[documents.data]))
                states = packed.data[documents.data.argsort()].view_as(inputs)
        x = x + self.dropout(self.out_proj(states))
        update = self.down_proj(self.act_fn(self.up_proj(self.mlp_norm(x))))
        return x + self.dropout(update), states


class GruForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = GruConfig
    supports_gradient_checkpointing = True
    _tied_weights_keys = {"lm_head.weight": "embed_tokens.weight"}  # noqa: RUF012

    def __init__(self, config: GruConfig) -> None:
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(GruBlock(config) for _ in range(config.num_hidden_layers))
        self.norm = nn.RMSNorm(config.hidden_size, eps=1e-6)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def forward(
        self,
        input_ids: torch.Tensor | None = None,
        attention_mask: torch.Tensor | None = None,
        past_key_values: DynamicCache | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int = 0,
        cache: DynamicCache | None = None,
        inputs_embeds: torch.Tensor | None = None,
        labels: torch.Tensor | None = None,
        output_hidden_states: bool | None = None,
        **options: Any,
    ) -> CausalLMOutputWithPast:
        """States are cached as keys, so that `generate` treats them as it does attention's.

        As in transformers' own models, `labels` are shifted here, and the hidden states are the
        embeddings and each block's output, the last one after the final norm.
        """
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("Pass exactly one of input_ids and inputs_embeds.")
        cache = past_key_values if cache is None else cache  # the name differs by release
        if cache is None and use_cache:
            cache = DynamicCache()
        is_continued = cache is not None and cache.get_seq_length() > 0
        documents = None
        if attention_mask is not None and not is_continued and not attention_mask.all():
            # Left padding is a document of its own, so that it leaves no trace in the state.
            after_padding = attention_mask.diff(prepend=attention_mask[:, :1] - 1) > 0
            documents = document_order(after_padding)
        x = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        if output_hidden_states is None:
            output_hidden_states = self.config.output_hidden_states
        block_inputs = []
        for index, layer in enumerate(self.layers):
            if output_hidden_states:
                block_inputs.append(x)
            state = None
            if is_continued:
                state = cast(Any, cache).layers[index].keys[:, 0, -1][None].contiguous()
            x, states = layer(x, state, documents)
            if cache is not None:
                cache.update(states[:, None], states[:, None, :, :1], index)
        logits = self.lm_head(self.norm(x[:, -logits_to_keep:]))
        loss = None
        if labels is not None:
            loss = self.loss_function(logits, labels, self.config.vocab_size, **options)
        hidden_states: Any = (*block_inputs, self.norm(x)) if output_hidden_states else None
        return CausalLMOutputWithPast(loss, logits, cache, hidden_states)
