"""Each architecture as one traceable step: new tokens and old state -> logits and new state.

transformers' own forward passes cannot serve. They keep state in objects, choose paths by length,
and continue a Mamba scan or route to experts in ways that a trace would freeze.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

Tensor = torch.Tensor
PAST = "past"  # the axis of a state that grows with the text
_SATURATED = 1e4  # a gate's input at which it is fully open


class State(NamedTuple):
    input_name: str
    output_name: str
    shape: tuple[int | str, ...]  # after the batch axis


class Stepper(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self._step: Callable[..., tuple[Tensor, ...]]
        match model.config.model_type:
            case "mamba2":
                self._body, self._step = [model.backbone.layers, model.backbone.norm_f], _mamba
                mixer = model.backbone.layers[0].mixer
                prefix, shapes = "past", _mamba_shapes(mixer)
            case "kilnline_gru":
                self._body, self._step = [model.layers, model.norm], _gru
                prefix, shapes = "past", {"hidden": (model.config.hidden_size,)}
            case _:
                self._body, self._step = [model.model.layers, model.model.norm], self._attention
                head = model.model.layers[0].self_attn.head_dim
                shape = (model.config.num_attention_heads, PAST, head)
                prefix, shapes = "past_key_values", {"key": shape, "value": shape}
        self._per_layer = len(shapes)
        self.states = [
            State(f"{prefix}.{layer}.{name}", f"present.{layer}.{name}", shape)
            for layer in range(model.config.num_hidden_layers)
            for name, shape in shapes.items()
        ]

    def forward(self, input_ids: Tensor, attention_mask: Tensor, past: list[Tensor]) -> Any:
        """`attention_mask` covers the old and new tokens, and is 0 on left padding."""
        layers, norm = self._body
        x, present = self.model.get_input_embeddings()(input_ids), []
        for at, layer in enumerate(layers):
            own = past[at * self._per_layer : (at + 1) * self._per_layer]
            x, *state = self._step(layer, x, attention_mask, *own)
            present += state
        return self.model.lm_head(_normed(norm, x)), *present

    def _attention(
        self, layer: Any, x: Tensor, mask: Tensor, keys: Tensor, values: Tensor
    ) -> tuple[Tensor, ...]:
        attention, inputs = layer.self_attn, _normed(layer.input_layernorm, x)
        q, k, v = (
            projection(inputs).unflatten(-1, (-1, attention.head_dim)).transpose(1, 2)
            for projection in (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        if hasattr(attention, "q_norm"):
            q, k = _normed(attention.q_norm, q), _normed(attention.k_norm, k)
        new = torch.arange(x.shape[1]) + keys.shape[2]
        positions = (mask.cumsum(1) - 1).index_select(1, new)
        angles = positions[..., None].float() * self.model.model.rotary_emb.inv_freq.repeat(2)
        q, k = apply_rotary_pos_emb(q, k, angles.cos(), angles.sin())
        keys, values = torch.cat([keys, k], dim=2), torch.cat([values, v], dim=2)
        visible = (torch.arange(mask.shape[1]) <= new[:, None]) & (mask[:, None, None] > 0)
        scores = (q * attention.scaling @ keys.mT).masked_fill(~visible, -1e30)
        x = x + attention.o_proj((scores.softmax(-1) @ values).transpose(1, 2).flatten(2))
        inputs, mlp = _normed(layer.post_attention_layernorm, x), layer.mlp
        return x + (_experts(mlp, inputs) if hasattr(mlp, "experts") else mlp(inputs)), keys, values


def _normed(norm: Any, x: Tensor) -> Tensor:
    epsilon = norm.eps if hasattr(norm, "eps") else norm.variance_epsilon
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + epsilon) * norm.weight


def _experts(block: Any, x: Tensor) -> Tensor:
    """Every expert runs on every token, and those not chosen get a weight of zero."""
    router, experts = block.gate, block.experts
    probabilities = F.linear(x, router.weight).softmax(-1)
    top, chosen = probabilities.topk(router.top_k, dim=-1)
    if router.norm_topk_prob:
        top = top / top.sum(-1, keepdim=True)
    weights = (probabilities * 0).scatter(-1, chosen, top)
    both = F.linear(x, experts.gate_up_proj.flatten(0, 1)).unflatten(-1, (router.num_experts, -1))
    gate, up = both.chunk(2, dim=-1)
    return (F.silu(gate) * up * weights[..., None]).flatten(2) @ experts.down_proj.mT.flatten(0, 1)


def _is_text(mask: Tensor, x: Tensor) -> Tensor:
    """(batch, length, 1): 1 at each new token that is not padding."""
    new = torch.arange(x.shape[1]) + (mask.shape[1] - x.shape[1])
    return mask.index_select(1, new)[..., None].float()


def _mamba_shapes(mixer: Any) -> dict[str, tuple[int | str, ...]]:
    return {
        "conv": (mixer.conv_dim, mixer.conv_kernel_size - 1),
        "ssm": (mixer.num_heads, mixer.head_dim, mixer.ssm_state_size),
    }


def _mamba(layer: Any, x: Tensor, mask: Tensor, window: Tensor, ssm: Tensor) -> tuple[Tensor, ...]:
    """The quadratic form of the scan, as in training, plus what the old state still adds."""
    mixer, is_text = layer.mixer, _is_text(mask, x)
    width, size = mixer.intermediate_size, mixer.ssm_state_size
    projected = mixer.in_proj(_normed(layer.norm, x) * is_text)
    gate, signal, step = projected.split([width, mixer.conv_dim, mixer.num_heads], dim=-1)
    window = torch.cat([window, signal.mT], dim=-1)
    signal = F.conv1d(window, mixer.conv1d.weight, mixer.conv1d.bias, groups=mixer.conv_dim)
    values, write, read = (F.silu(signal.mT) * is_text).split([width, size, size], dim=-1)
    values = values.unflatten(-1, (mixer.num_heads, -1)).transpose(1, 2)
    write, read = write[:, None], read[:, None]
    step = F.softplus(step + mixer.dt_bias).mT[..., None]
    # Summed in double precision: differences of these sums are small beside the sums.
    log_decay = (step * -mixer.A_log.exp()[:, None, None]).double().cumsum(2)
    decay = (log_decay - log_decay.mT).float().clamp(-60, 0).exp().tril()
    carried, written = log_decay.float().exp(), values * step
    scanned = (read @ write.mT * decay) @ written + read @ ssm.mT * carried
    scanned = (scanned + values * mixer.D[:, None, None]).transpose(1, 2).flatten(2)
    ssm = ssm * carried[:, :, -1:] + (written.mT * decay[:, :, -1:]) @ write
    x = x + mixer.out_proj(_normed(mixer.norm, scanned * F.silu(gate)))
    return x, window[..., 1 - mixer.conv_kernel_size :], ssm


def _gru(layer: Any, x: Tensor, mask: Tensor, hidden: Tensor) -> tuple[Tensor, ...]:
    """ONNX's own GRU, with one more input: on padding it makes the update gate keep the state."""
    gru, (batch, length, width) = layer.gru, x.shape

    def reordered(weight: Tensor) -> Tensor:
        reset, update, new = weight.chunk(3)
        return torch.cat([update, reset, new])[None]

    keep = torch.cat([torch.full((1, width, 1), _SATURATED), torch.zeros(1, 2 * width, 1)], dim=1)
    inputs = torch.cat([_normed(layer.gru_norm, x), 1 - _is_text(mask, x)], dim=-1)
    states, last = torch.onnx.ops.symbolic_multi_out(
        "GRU",
        [
            inputs.transpose(0, 1),
            torch.cat([reordered(gru.weight_ih_l0), keep], dim=-1),
            reordered(gru.weight_hh_l0),
            torch.cat([reordered(gru.bias_ih_l0), reordered(gru.bias_hh_l0)], dim=-1),
            None,
            hidden[None],
        ],
        {"hidden_size": width, "linear_before_reset": 1},
        dtypes=[x.dtype, x.dtype],
        shapes=[(length, 1, batch, width), (1, batch, width)],
    )
    x = x + layer.out_proj(states[:, 0].transpose(0, 1))
    return x + layer.down_proj(F.gelu(layer.up_proj(_normed(layer.mlp_norm, x)))), last[0]
