"""The most FLOPs a second that a device can do, against which a run's speed is stated."""

import functools
import time

import torch

from kilnline.engine.precision import compute_type, tensor_cores

# The makers' figures for dense 16-bit products, in TFLOP/s. The first word that matches counts.
_RATED = {
    "B200": 2250,
    "H200 NVL": 835,
    "H200": 989,
    "GH200": 989,
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H100": 989,
    "A100": 312,
    "L40S": 362,
    "L4": 121,
    "A10": 125,
    "V100": 125,
    "T4": 65,
    "4090": 165,
    "3090": 71,
}
_TRIALS = 5


def rated_flops(name: str) -> float | None:
    """Return a card's rated peak. None if it is unknown, partitioned or a laptop's version."""
    words = f" {name.replace('-', ' ')} "
    if " MIG " in words or " Laptop " in words:
        return None
    return next((1e12 * rate for card, rate in _RATED.items() if f" {card} " in words), None)


@functools.cache
def peak_flops(device: torch.device, dtype: torch.dtype) -> tuple[float, str]:
    """Return the device's peak, and whether it is "rated" or "measured".

    A measured peak is lower than a rated one, so shares of it flatter.
    """
    if device.type == "cuda" and dtype.itemsize == 2:
        rated = rated_flops(torch.cuda.get_device_name(device))
        if rated:
            return rated, "rated"
    if device.type != "cuda" and dtype != torch.float32:
        dtype = compute_type(None, device)  # an emulated type would take very long to measure
    side = 768 if device.type == "cpu" else 4096
    matrix = torch.full((side, side), 0.01, dtype=dtype, device=device)
    times = []
    with tensor_cores(device):
        for _ in range(_TRIALS):
            start = time.perf_counter()
            product = matrix @ matrix
            product[0, 0].item()  # waits for the device
            times.append(time.perf_counter() - start)
    return 2 * side**3 / min(times), "measured"
