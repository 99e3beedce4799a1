"""Decoding many short prompts with a llama, in as few operations as give the same logits.

Norm gains are folded into the matrices, the first layer's projections are a table, and the last
layer computes only keys and values for all but a prompt's last token.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

Tensor = torch.Tensor


class _Layer(NamedTuple):
    query: Tensor
    key_value: Tensor
    output: Tensor
    gate: Tensor
    up: Tensor
    down: Tensor


def can_fold(model: Any) -> bool:
    """Whether this is a llama as we build them, on a device that has complex numbers."""
    config = model.config
    return (
        type(model).__module__ == "transformers.models.llama.modeling_llama"
        and config.num_key_value_heads == config.num_attention_heads
        and config.head_dim * config.num_attention_heads == config.hidden_size
        and (config.hidden_act, config.rope_parameters["rope_type"]) == ("silu", "default")
        and not (config.attention_bias or config.mlp_bias)
        and model.device.type != "mps"
    )


class FoldedLlama:
    """A copy of a model's weights, arranged for `LlamaDecoder`."""

    @torch.no_grad()
    def __init__(self, model: Any) -> None:
        inner = model.model
        self.heads = model.config.num_attention_heads
        self.epsilon = model.config.rms_norm_eps
        self.frequencies = inner.rotary_emb.inv_freq.float()
        self.layers = [self._folded(layer) for layer in inner.layers]
        self.embedding = inner.embed_tokens.weight.detach().float()
        self.head = model.lm_head.weight.float() * inner.norm.weight
        # The first layer's projections depend on the token alone, so they are tables.
        normed = self.normed(self.embedding)
        self.first_query = normed @ self.layers[0].query
        self.first_key_value = normed @ self.layers[0].key_value

    def normed(self, x: Tensor) -> Tensor:
        """Apply RMS norm without its gain, which is folded into the matrices that follow."""
        squares = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_()
        return x * (squares / x.shape[-1] + self.epsilon).rsqrt_()

    def _folded(self, layer: Any) -> _Layer:
        def paired(weight: Tensor) -> Tensor:
            """Rows that rotate together side by side, so that they read as complex numbers."""
            return weight.unflatten(0, (self.heads, 2, -1)).transpose(1, 2).flatten(0, 2)

        attention = layer.self_attn
        mlp = layer.mlp
        attention_gain = layer.input_layernorm.weight
        mlp_gain = layer.post_attention_layernorm.weight
        matrices = (
            paired(attention.q_proj.weight) * attention_gain,
            torch.cat([paired(attention.k_proj.weight), attention.v_proj.weight]) * attention_gain,
            attention.o_proj.weight,
            mlp.gate_proj.weight * mlp_gain,
            mlp.up_proj.weight * mlp_gain,
            mlp.down_proj.weight,
        )
        return _Layer(*(matrix.float().T.contiguous() for matrix in matrices))


class LlamaDecoder:
    """As `Decoder`, for at most `advances` further tokens."""

    def __init__(self, model: FoldedLlama, prompts: Tensor, mask: Tensor, advances: int) -> None:
        self._model = model
        self._length = 0
        room = prompts.shape[1] + advances
        # Rotary attention sees only distances, so padding need not shift the angles.
        angles = torch.arange(room, device=prompts.device)[:, None, None] * model.frequencies
        self._turns = torch.polar(torch.ones_like(angles), angles)
        self._padding = torch.where(F.pad(mask, (0, advances), value=True), 0.0, -1e30)
        self._future = torch.full((room, room), -1e30, device=prompts.device).triu(1)
        self._caches: list[Tensor] = []  # (rows, tokens, keys and values, heads, width)
        self._room = room
        self.logits = self._feed(prompts)

    def advance(self, tokens: Tensor) -> None:
        if self._caches[0].shape[1] < self._room:  # the caches are still the prompts' size
            self.keep(torch.arange(len(tokens), device=tokens.device))
        self.logits = self._feed(tokens[:, None])

    def keep(self, rows: Tensor) -> None:
        """Continue with these rows only, in caches that have room for all tokens to come."""
        for at, cache in enumerate(self._caches):
            self._caches[at] = cache.new_empty(len(rows), self._room, *cache.shape[2:])
            self._caches[at][:, : cache.shape[1]] = cache.index_select(0, rows)
        self._padding = self._padding[rows]
        self.logits = self.logits[rows]

    @torch.no_grad()
    def _feed(self, tokens: Tensor) -> Tensor:
        """Take (rows, new tokens), and return the next token's logits, (rows, vocabulary)."""
        model = self._model
        start = self._length
        end = start + tokens.shape[1]
        self._length = end
        bias = (self._padding[:, None, :end] + self._future[start:end, :end])[:, None]
        x = F.embedding(tokens, model.embedding)
        for index, layer in enumerate(model.layers):
            # Past the last layer's keys and values, only the last token matters.
            is_last = index == len(model.layers) - 1
            asked = slice(-1, None) if is_last else slice(None)
            if index == 0:
                key_value = F.embedding(tokens, model.first_key_value)
                query = F.embedding(tokens[:, asked], model.first_query)
            else:
                normed = model.normed(x)
                key_value = normed @ layer.key_value
                query = normed[:, asked].contiguous() @ layer.query
            cache = self._remember(index, key_value, start, end)
            query = query.unflatten(-1, (model.heads, -1))
            _rotate(query, self._turns[start:end][asked])
            attended = _attend(query, cache, bias[:, :, asked])

            x = x[:, asked].contiguous()
            stream = x.flatten(0, 1)  # a view, through which `x` is updated in place
            stream.addmm_(attended.reshape_as(stream), layer.output)
            normed = model.normed(stream)
            active = F.silu(normed @ layer.gate, inplace=True)
            active.mul_(normed @ layer.up)
            stream.addmm_(active, layer.down)
        return F.linear(model.normed(x[:, -1]), model.head)

    def _remember(self, layer: int, fresh: Tensor, start: int, end: int) -> Tensor:
        """Rotate the new keys, cache them with their values, and return all that are cached."""
        fresh = fresh.unflatten(-1, (2, self._model.heads, -1))
        _rotate(fresh[:, :, 0], self._turns[start:end])
        if start:
            self._caches[layer][:, start:end] = fresh
        else:
            self._caches.append(fresh)
        return self._caches[layer][:, :end]


def _attend(query: Tensor, cache: Tensor, bias: Tensor) -> Tensor:
    """Return the attention's output, in the shape of `query`: (rows, tokens, heads, width)."""
    _, tokens, heads, width = query.shape
    if tokens > 1:
        key, value = cache.permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(query.transpose(1, 2), key, value, bias)
        return mixed.transpose(1, 2)
    # One product for all heads wastes arithmetic, yet is quicker than many tiny ones.
    key, value = cache.flatten(3).unbind(2)
    apart = (query * torch.eye(heads, device=query.device)[..., None]).flatten(2)
    weights = torch.baddbmm(bias[:, 0], apart, key.mT, alpha=width**-0.5).softmax(-1)
    return (weights @ value).unflatten(2, (heads, width)).diagonal(dim1=1, dim2=2).mT


def _rotate(x: Tensor, turns: Tensor) -> None:
    """Apply rotary positions in place, as one product of complex numbers."""
    torch.view_as_complex(x.unflatten(-1, (-1, 2))).mul_(turns)
