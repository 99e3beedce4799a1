"""Mixed precision (Micikevicius et al., 2018). Weights, norms and optimisers stay in float32."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

BFLOAT16_PROBES = ("_is_avx512_bf16_supported", "_is_amx_tile_supported")
_STEPS_BEFORE_GROWING = 500
_HALVINGS_BEFORE_GIVING_UP = 30


def has_native_bfloat16(device: torch.device) -> bool:
    """Whether the hardware computes in bfloat16. Emulated, it is far slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type != "cpu":
        return False
    probes = [getattr(torch.cpu, name) for name in BFLOAT16_PROBES if hasattr(torch.cpu, name)]
    return any(probe() for probe in probes)


def compute_type(precision: str | None, device: torch.device) -> torch.dtype:
    """Return the type that `precision` names, or else the device's fastest."""
    if precision is not None:
        return getattr(torch, precision)
    if has_native_bfloat16(device):
        return torch.bfloat16
    has_tensor_cores = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 7
    return torch.float16 if has_tensor_cores else torch.float32


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def autocast(device: torch.device, dtype: torch.dtype, **options: Any) -> AbstractContextManager:
    if dtype == torch.float32:
        return nullcontext()
    return torch.autocast(device.type, dtype, **options)


def without_autocast(device: torch.device) -> AbstractContextManager:
    return nullcontext() if device.type == "meta" else torch.autocast(device.type, enabled=False)


def cast_type(device: torch.device) -> torch.dtype:
    """Return the type in which matrix products run under the present autocast, if any."""
    is_cast = device.type != "meta" and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_cast else torch.float32


@contextmanager
def tensor_cores(device: torch.device, *, is_allowed: bool = True) -> Iterator[None]:
    """Allow TF32 for a training step's float32 products, or forbid it for a score among steps.

    torch has two interfaces for this, and reading the old one raises once the two disagree. A
    compiled Trainer sets only the new one, while torch's autotuner still reads the old one. So we
    read the new one, and write through the old one, which sets both.
    """
    if device.type != "cuda":
        yield
        return
    backends: Any = torch.backends
    default_before = backends.fp32_precision
    products_before = backends.cuda.matmul.fp32_precision == "tf32"
    cudnn_before = backends.cudnn.conv.fp32_precision == "tf32"
    backends.fp32_precision = "none"
    backends.cuda.matmul.allow_tf32 = is_allowed
    backends.cudnn.allow_tf32 = is_allowed
    try:
        yield
    finally:
        backends.fp32_precision = default_before
        backends.cuda.matmul.allow_tf32 = products_before
        backends.cudnn.allow_tf32 = cudnn_before


class LossScale:
    """Keeps float16 gradients in range, without the host ever looking at them.

    torch's GradScaler skips a step that overflowed, which makes the host wait for all but its own
    fused optimisers. Here such a step gets a gradient of zero, which suits any optimiser.
    """

    def __init__(self, tokens_per_step: int, device: torch.device) -> None:
        # GradScaler's usual start is for a mean, and our loss is a sum.
        start = 2.0 ** (16 - math.ceil(math.log2(tokens_per_step)))
        self._least = start / 2**_HALVINGS_BEFORE_GIVING_UP
        self.state = torch.tensor([start, 0.0], device=device)  # and the steps since it changed

    @property
    def value(self) -> Tensor:
        return self.state[0]

    def update(self, norm: Tensor, gradients: list[Tensor]) -> Tensor:
        """Adjust the scale, zero gradients that overflowed, and return whether they did.

        At the least scale they are left as they are, so that the run sees them and stops.
        """
        scale, steps = self.state
        overflowed = ~norm.isfinite() & (scale > self._least)
        for gradient in gradients:
            gradient.masked_fill_(overflowed, 0)
        # torch.where takes the place of `if`, for which the host would have to wait.
        grows = steps + 1 >= _STEPS_BEFORE_GROWING
        new_scale = torch.where(grows, scale * 2, scale)
        new_scale = torch.where(overflowed, scale / 2, new_scale)
        new_steps = torch.where(overflowed | grows, 0, steps + 1)
        self.state.copy_(torch.stack([new_scale, new_steps]))
        return overflowed
