"""Qwen3-MoE: top-k routing, with each layer's own balance loss (Fedus et al., 2022)."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import Qwen3MoeForCausalLM

from kilnline.engine.devices import is_on_host
from kilnline.engine.precision import cast_type, without_autocast
from kilnline.lm.architectures import (
    Apply,
    Architecture,
    Routing,
    measure_routing,
    rms_norm,
)
from kilnline.lm.architectures.attention import (
    AttentionContext,
    attended,
    attention_config,
    attention_context,
    look_back,
    traced_attention,
)
from kilnline.lm.settings import LmSettings

_TILES_AN_EXPERT = 4  # on average, so that padding adds at most a quarter


def config(settings: LmSettings, block_size: int) -> dict[str, Any]:
    active = settings.options.get("num_experts_per_tok", settings.active_experts)
    return attention_config(settings, block_size) | {
        "num_experts": settings.experts,
        "num_experts_per_tok": active,
        # transformers' grouped matrix product needs multiples of 8.
        "moe_intermediate_size": max(8, settings.shape.mlp // active // 8 * 8),
        # Renormalising a single expert's weight would leave the router no gradient.
        "norm_topk_prob": active > 1,
        "router_aux_loss_coef": settings.balance_weight,
    }


def hidden_states(
    model: Any, input_ids: Tensor, positions: Tensor, apply: Apply
) -> tuple[Tensor, list[Routing]]:
    x = model.get_input_embeddings()(input_ids)
    context = attention_context(model.model.rotary_emb, positions)
    routings = []
    for layer in model.model.layers:
        x, routing = apply(_block, layer, x, context)
        if routing is not None:
            routings.append(routing)
    return rms_norm(model.model.norm, x), routings


def _block(layer: Any, x: Tensor, context: AttentionContext) -> tuple[Tensor, Routing | None]:
    x = attended(layer, x, context)
    inputs = rms_norm(layer.post_attention_layernorm, x)
    if not hasattr(layer.mlp, "experts"):  # options can make some layers dense
        return x + layer.mlp(inputs), None
    update, routing = _route(layer.mlp, inputs)
    return x + update, routing


def _route(block: Any, x: Tensor) -> tuple[Tensor, Routing]:
    gate = block.gate
    tokens = x.flatten(0, 1)
    with without_autocast(x.device):  # rounding would reorder close experts
        probabilities = F.linear(tokens.float(), gate.weight).softmax(-1)
    weights, chosen = probabilities.topk(gate.top_k, dim=-1)
    if gate.norm_topk_prob:
        weights = weights / weights.sum(-1, keepdim=True)
    run_experts = _run_on_host if is_on_host(x) else _run_experts
    outputs = run_experts(block.experts, tokens, chosen)
    mixed = (outputs * weights[..., None]).sum(1).view_as(x)
    return mixed, measure_routing(probabilities, chosen)


def _run_experts(experts: Any, tokens: Tensor, chosen: Tensor) -> Tensor:
    """Pass each token through each of its experts, dropping none: (tokens, top k, width)."""
    owners, order = chosen.flatten().sort(stable=True)
    numbers = torch.arange(experts.num_experts, device=owners.device)
    ends = torch.searchsorted(owners, numbers, right=True)
    x = tokens.to(cast_type(tokens.device)).index_select(0, order // chosen.shape[1])
    if is_on_host(x):
        outputs = one_by_one(experts, x, ends)
    elif _has_grouped_products(experts, x):
        outputs = grouped(experts, x, ends)
    else:
        outputs = in_tiles(experts, x, ends, owners)
    return outputs.index_select(0, order.argsort()).unflatten(0, chosen.shape)


_run_on_host = torch.compiler.disable(_run_experts)


def _has_grouped_products(experts: Any, x: Tensor) -> bool:
    """Whether torch has a sound kernel for them here, which only Hopper has.

    On older cards it loops, and the host waits. On Blackwell an expert without tokens gets wrong
    gradients (pytorch issue 172439).
    """
    is_aligned = not any(side % 8 for side in experts.down_proj.shape[1:])
    has_kernel = x.is_cuda and torch.cuda.get_device_capability(x.device)[0] == 9
    return has_kernel and is_aligned and x.dtype == torch.bfloat16


# Three ways to one result. `x` is sorted by expert, and `ends` are where each one's rows end.
def one_by_one(experts: Any, x: Tensor, ends: Tensor) -> Tensor:
    counts = ends.diff(prepend=ends.new_zeros(1)).tolist()
    work = zip(x.split(counts), experts.gate_up_proj, experts.down_proj, strict=True)
    return torch.cat([_mlp(experts, F.linear, rows, gate_up, down) for rows, gate_up, down in work])


def grouped(experts: Any, x: Tensor, ends: Tensor) -> Tensor:
    def product(x: Tensor, matrices: Tensor) -> Tensor:
        return F.grouped_mm(x, matrices.to(x.dtype).mT, offs=ends.int())

    return _mlp(experts, product, x, experts.gate_up_proj, experts.down_proj)


def in_tiles(experts: Any, x: Tensor, ends: Tensor, owners: Tensor) -> Tensor:
    """Each expert's rows are padded to whole tiles (Gale et al., 2022), so shapes are fixed."""
    side = -(-len(x) // (8 * _TILES_AN_EXPERT * len(ends))) * 8  # rounded up to a multiple of 8
    counts = ends.diff(prepend=ends.new_zeros(1))
    tiles = (counts + side - 1) // side
    last_tiles = tiles.cumsum(0)
    total = len(x) // side + len(ends)  # enough tiles for any routing
    shifts = (last_tiles - tiles) * side - (ends - counts)
    slots = torch.arange(len(x), device=x.device) + shifts[owners]
    padded = x.new_zeros(total * side, x.shape[1]).index_copy(0, slots, x)
    users = torch.searchsorted(last_tiles[:-1], torch.arange(total, device=x.device), right=True)

    def product(x: Tensor, matrices: Tensor) -> Tensor:
        return x @ matrices.to(x.dtype).index_select(0, users).mT

    # Each tile's copy of its matrix is made again for the backward pass, and not kept.
    forgetful = partial(checkpoint, product, use_reentrant=False, preserve_rng_state=False)
    tiled = padded.unflatten(0, (total, side))
    outputs = _mlp(experts, forgetful, tiled, experts.gate_up_proj, experts.down_proj)
    return outputs.flatten(0, 1).index_select(0, slots)


def _mlp(experts: Any, product: Any, x: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    gate, up = product(x, gate_up).chunk(2, dim=-1)
    return product(experts.act_fn(gate) * up, down)


def _traced_experts(block: Any, x: Tensor) -> Tensor:
    """Every expert runs on every token, and those not chosen get a weight of zero."""
    if not hasattr(block, "experts"):
        return block(x)
    router = block.gate
    experts = block.experts
    probabilities = F.linear(x, router.weight).softmax(-1)
    top, chosen = probabilities.topk(router.top_k, dim=-1)
    if router.norm_topk_prob:
        top = top / top.sum(-1, keepdim=True)
    weights = (probabilities * 0).scatter(-1, chosen, top)
    both = F.linear(x, experts.gate_up_proj.flatten(0, 1)).unflatten(-1, (router.num_experts, -1))
    gate, up = both.chunk(2, dim=-1)
    active = experts.act_fn(gate) * up * weights[..., None]
    return active.flatten(2) @ experts.down_proj.mT.flatten(0, 1)


ARCHITECTURE = Architecture(
    Qwen3MoeForCausalLM,
    config,
    hidden_states,
    traced=lambda model: traced_attention(model, _traced_experts),
    look_back=look_back,
)
