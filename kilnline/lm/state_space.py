"""Mamba-2 over packed documents, on a transformers layer's own weights.

It uses the quadratic form of the scan: a few matrix products, in which a document boundary is
just a mask. Like attention, it needs memory in the square of the block size.
"""

from typing import Any

import torch
import torch.nn.functional as F

from kilnline.lm.attention import rms_norm

Tensor = torch.Tensor


def mix(mixer: Any, x: Tensor, positions: Tensor, visible: Tensor) -> Tensor:
    width, state = mixer.intermediate_size, mixer.ssm_state_size
    gate, signal, step = mixer.in_proj(x).split([width, mixer.conv_dim, mixer.num_heads], dim=-1)
    signal = F.silu(_convolved(mixer.conv1d, signal, positions)).to(gate.dtype)
    values, write, read = signal.split([width, state, state], dim=-1)
    values = values.unflatten(-1, (mixer.num_heads, -1)).transpose(1, 2)
    step = F.softplus(step.float() + mixer.dt_bias).transpose(1, 2)
    log_decay = (step * -mixer.A_log.exp()[:, None]).cumsum(-1)
    # Clamped, since a very small decay is a denormal number, which CPUs handle slowly.
    decay = (log_decay[..., :, None] - log_decay[..., None, :]).clamp(-30, 0).exp() * visible
    weights = (read @ write.mT)[:, None] * decay * step[..., None, :]
    scanned = weights.to(values.dtype) @ values + values * mixer.D[:, None, None]
    return mixer.out_proj(rms_norm(mixer.norm, scanned.transpose(1, 2).flatten(2) * F.silu(gate)))


def _convolved(convolution: Any, signal: Tensor, positions: Tensor) -> Tensor:
    """The causal depthwise convolution, blind to earlier documents."""
    taps = convolution.weight[:, 0].flip(-1).T.contiguous()
    total = signal * taps[0] + convolution.bias
    for lag in range(1, len(taps)):
        earlier = F.pad(signal, (0, 0, lag, 0))[:, : signal.shape[1]]
        total = total + earlier * (positions >= lag)[..., None] * taps[lag]
    return total
