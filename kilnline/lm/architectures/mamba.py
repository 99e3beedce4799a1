"""Mamba-2 (Dao and Gu, 2024) over packed documents, on a transformers layer's own weights.

The scan is chunked: within a chunk it is a few matrix products, in which a document boundary is
just a mask, and only a state passes between chunks.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Mamba2ForCausalLM

from kilnline.lm.architectures import (
    Apply,
    Architecture,
    Routing,
    Traced,
    rms_norm,
    same_document_past,
    text_mask,
    traced_norm,
)
from kilnline.lm.cost import MAMBA_CHUNK, MAMBA_STATE, mamba_expansion
from kilnline.lm.settings import LmSettings

_LEAST_LOG_DECAY = -30  # a smaller decay leads to denormal numbers, which CPUs handle slowly


def config(settings: LmSettings, block_size: int) -> dict[str, Any]:
    shape = settings.shape
    expand = mamba_expansion(settings)
    heads = settings.options.get("num_heads", shape.heads)
    return {
        "expand": expand,
        "num_heads": heads,
        "head_dim": expand * shape.hidden // heads,
        "state_size": MAMBA_STATE,
        "n_groups": 1,
        "chunk_size": 32,
    }


def hidden_states(
    model: Any, input_ids: Tensor, positions: Tensor, apply: Apply
) -> tuple[Tensor, list[Routing]]:
    x = model.get_input_embeddings()(input_ids)
    length = input_ids.shape[1]
    chunk = min(length, MAMBA_CHUNK)
    padding = -length % chunk
    x = F.pad(x, (0, 0, 0, padding))
    positions = F.pad(positions, (0, padding))
    visible = same_document_past(positions.reshape(-1, chunk))
    for layer in model.backbone.layers:
        x = apply(_block, layer, x, positions, visible)
    return rms_norm(model.backbone.norm_f, x[:, :length]), []


def _block(layer: Any, x: Tensor, positions: Tensor, visible: Tensor) -> Tensor:
    return x + _mix(layer.mixer, rms_norm(layer.norm, x), positions, visible)


def _mix(mixer: Any, x: Tensor, positions: Tensor, visible: Tensor) -> Tensor:
    """Run a Mamba-2 mixer on (batch, length, width). `visible` is (chunks, 1, query, key).

    In the paper's letters, `values` is x, `write` is B, `read` is C and `step` is delta.
    """
    # Weights are split, not their products, whose wide gradients would have to be joined again.
    width = mixer.intermediate_size
    convolution = mixer.conv1d
    sizes = [width, 2 * mixer.ssm_state_size]
    projections = mixer.in_proj.weight.split([width, *sizes, mixer.num_heads])
    gate, *signals, step = (F.linear(x, weight) for weight in projections)
    filters = zip(convolution.weight.split(sizes), convolution.bias.split(sizes), strict=True)
    values, access = (
        mixer.act(_convolved(signal, weight, bias, positions)).to(gate.dtype)
        for signal, (weight, bias) in zip(signals, filters, strict=True)
    )
    # From here on a row is a chunk: (chunks, heads, tokens, width).
    chunks = (len(visible), visible.shape[-1])
    write, read = access.reshape(*chunks, -1).chunk(2, dim=-1)
    values = values.reshape(*chunks, mixer.num_heads, -1).transpose(1, 2)
    step = F.softplus(step.float() + mixer.dt_bias).reshape(*chunks, -1).transpose(1, 2)
    log_decay = (step * -mixer.A_log.exp()[:, None]).cumsum(-1)
    decay = _decay_between(log_decay) * visible
    skip = torch.eye(chunks[1], device=x.device) * mixer.D[:, None, None]
    weights = (read @ write.mT)[:, None] * decay * step[..., None, :] + skip
    scanned = weights.to(values.dtype) @ values
    if len(visible) > len(x):  # a row has several chunks, so states pass between them
        written = (write[:, None] * (decay[:, :, -1] * step)[..., None]).to(values.dtype)
        states = _states_before(written.mT @ values, log_decay[..., -1], positions)
        began_earlier = positions.reshape(chunks) > torch.arange(chunks[1], device=x.device)
        carried = log_decay.clamp_min(_LEAST_LOG_DECAY).exp() * began_earlier[:, None]
        scanned = scanned + (read[:, None] * carried[..., None]).to(values.dtype) @ states
    scanned = scanned.transpose(1, 2).reshape_as(gate)
    return mixer.out_proj(rms_norm(mixer.norm, scanned * F.silu(gate)))


def _decay_between(log_decay: Tensor) -> Tensor:
    """Return the decay between each two places, (..., later, earlier), from running sums."""
    return (log_decay[..., :, None] - log_decay[..., None, :]).clamp(_LEAST_LOG_DECAY, 0).exp()


def _states_before(added: Tensor, log_decay: Tensor, positions: Tensor) -> Tensor:
    """Return each chunk's first state from what each adds: (chunks, heads, state, width)."""
    rows = len(positions)
    count = len(added) // rows
    size = positions.shape[1] // count
    # Only chunks that end in the same document pass their states on.
    same = same_document_past(positions[:, size - 1 :: size] // size)
    decay = _decay_between(log_decay.unflatten(0, (rows, count)).mT.cumsum(-1)) * same
    shifted = F.pad(decay[:, :, :-1], (0, 0, 1, 0)).to(added.dtype)
    states = shifted @ added.flatten(2).unflatten(0, (rows, count)).transpose(1, 2)
    return states.transpose(1, 2).reshape_as(added)


def _convolved(signal: Tensor, weight: Tensor, bias: Tensor, positions: Tensor) -> Tensor:
    """The causal depthwise convolution, blind to earlier documents."""
    # Stacked, since the compiler would inline a transpose and load each tap with a stride.
    taps = torch.stack(weight[:, 0].unbind(1)[::-1])
    total = signal * taps[0] + bias
    for lag in range(1, len(taps)):
        earlier = F.pad(signal, (0, 0, lag, 0))[:, : signal.shape[1]]
        total = total + earlier * (positions >= lag)[..., None].to(signal.dtype) * taps[lag]
    return total


def traced(model: Any) -> Traced:
    layers = model.backbone.layers
    mixer = layers[0].mixer
    states: dict[str, tuple[int | str, ...]] = {
        "conv": (mixer.conv_dim, mixer.conv_kernel_size - 1),
        "ssm": (mixer.num_heads, mixer.head_dim, mixer.ssm_state_size),
    }
    return Traced(layers, model.backbone.norm_f, _step, states)


def _step(layer: Any, x: Tensor, mask: Tensor, window: Tensor, ssm: Tensor) -> tuple[Tensor, ...]:
    """The scan as in one chunk, plus what the old state still adds."""
    mixer = layer.mixer
    is_text = text_mask(mask, x)
    width = mixer.intermediate_size
    size = mixer.ssm_state_size
    projected = mixer.in_proj(traced_norm(layer.norm, x) * is_text)
    gate, signal, step = projected.split([width, mixer.conv_dim, mixer.num_heads], dim=-1)
    window = torch.cat([window, signal.mT], dim=-1)
    signal = F.conv1d(window, mixer.conv1d.weight, mixer.conv1d.bias, groups=mixer.conv_dim)
    values, write, read = (mixer.act(signal.mT) * is_text).split([width, size, size], dim=-1)
    values = values.unflatten(-1, (mixer.num_heads, -1)).transpose(1, 2)
    write = write[:, None]
    read = read[:, None]
    step = F.softplus(step + mixer.dt_bias).mT[..., None]
    # Summed in double precision: differences of these sums are small beside the sums.
    log_decay = (step * -mixer.A_log.exp()[:, None, None]).double().cumsum(2)
    decay = (log_decay - log_decay.mT).float().clamp(-60, 0).exp().tril()
    carried = log_decay.float().exp()
    written = values * step
    scanned = (read @ write.mT * decay) @ written + read @ ssm.mT * carried
    scanned = (scanned + values * mixer.D[:, None, None]).transpose(1, 2).flatten(2)
    ssm = ssm * carried[:, :, -1:] + (written.mT * decay[:, :, -1:]) @ write
    x = x + mixer.out_proj(traced_norm(mixer.norm, scanned * F.silu(gate)))
    return x, window[..., 1 - mixer.conv_kernel_size :], ssm


ARCHITECTURE = Architecture(Mamba2ForCausalLM, config, hidden_states, traced)
