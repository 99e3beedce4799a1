"""A residual GRU (Cho et al., 2014). Its class is in modeling_gru.py, which exports carry."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from kilnline.lm.architectures import (
    Apply,
    Architecture,
    Routing,
    Traced,
    modeling_gru,
    text_mask,
    traced_norm,
)

_SATURATED = 1e4  # a gate's input at which it is fully open


def prepare(positions: Tensor) -> dict[str, Any]:
    """Pack the batch's documents ahead of the step, since cuDNN wants their lengths on the host."""
    documents = modeling_gru.document_order(positions == 0)
    return {"documents": PackedSequence(documents.data, documents.batch_sizes)}


def hidden_states(
    model: Any, input_ids: Tensor, positions: Tensor, apply: Apply, documents: Any = None
) -> tuple[Tensor, list[Routing]]:
    x = model.get_input_embeddings()(input_ids)
    documents = documents or prepare(positions)["documents"]
    for layer in model.layers:
        x, _ = apply(_block, layer, x, documents)
    return model.norm(x), []


def _block(layer: Any, x: Tensor, documents: Any) -> tuple[Tensor, Tensor]:
    return layer.forward(x, None, documents)  # `apply` stands in for the layer's hooks


def traced(model: Any) -> Traced:
    return Traced(model.layers, model.norm, _step, {"hidden": (model.config.hidden_size,)})


def _step(layer: Any, x: Tensor, mask: Tensor, hidden: Tensor) -> tuple[Tensor, ...]:
    """ONNX's own GRU, with one more input: on padding it makes the update gate keep the state."""
    gru = layer.gru
    batch, length, width = x.shape

    def reordered(weight: Tensor) -> Tensor:
        reset, update, new = weight.chunk(3)
        return torch.cat([update, reset, new])[None]

    keep = torch.cat([torch.full((1, width, 1), _SATURATED), torch.zeros(1, 2 * width, 1)], dim=1)
    inputs = torch.cat([traced_norm(layer.gru_norm, x), 1 - text_mask(mask, x)], dim=-1)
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
    active = layer.act_fn(layer.up_proj(traced_norm(layer.mlp_norm, x)))
    return x + layer.down_proj(active), last[0]


ARCHITECTURE = Architecture(
    modeling_gru.GruForCausalLM,
    lambda settings, _: {"intermediate_size": settings.shape.mlp},
    hidden_states,
    traced,
    compiles=False,
    prepare=prepare,
)
