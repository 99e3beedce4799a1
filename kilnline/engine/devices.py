"""Choosing a device, a precision and whether to compile."""

import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch

from kilnline.core.errors import KilnlineError, Wording

HOST = "cpu"


def pick_device(name: str | None = None, key: str = "runtime.device") -> torch.device:
    """Return the named device, ready for use, or else a CUDA card or the CPU.

    Apple's MPS has to be named, since its attention is silently wrong for some layouts (pytorch
    issue 181133). `key` is where the name was given.
    """
    available = {
        "cuda": torch.cuda.is_available(),
        "mps": torch.backends.mps.is_available() and "WORLD_SIZE" not in os.environ,
        "cpu": True,
    }
    if not name:
        name = "cuda" if available["cuda"] else "cpu"
    if not available.get(name):
        cause = f" {why_no_cuda()}" if name == "cuda" else ""
        raise KilnlineError(f"{key}: {name} is not available here.{cause} Set it to cpu.")
    if name != "cuda":
        return torch.device(name)
    index = int(os.environ.get("LOCAL_RANK", 0))
    if torch.cuda.device_count() == 1 and "SLURM_GPUS_PER_TASK" in os.environ:
        index = 0  # each task sees only its own
    if index >= torch.cuda.device_count():
        raise KilnlineError(
            f"runtime.processes: this machine has {torch.cuda.device_count()} GPUs. Lower it."
        )
    torch.cuda.set_device(index)
    _restrict_cudnn()
    return torch.device("cuda", index)


def _restrict_cudnn() -> None:
    """Change two of cuDNN's defaults for the whole process, so that any model's pass gets them."""
    # With a mask, its attention's gradients can be NaN at lengths such as a scene's 64 (pytorch
    # issue 196678). torch then takes its memory-efficient kernel, or flash if there is no mask.
    torch.backends.cuda.enable_cudnn_sdp(False)
    # Unlike matrix products, its convolutions and GRUs would round to TF32 even in a score.
    torch.backends.cudnn.allow_tf32 = False


def avoid_faulty_experts(model: Any, device: torch.device) -> None:
    """On Blackwell, make transformers' own MoE layers run their experts one by one.

    Grouped products there give gradients to an expert that had no tokens (pytorch issue 172439).
    """
    is_affected = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 10
    if is_affected and hasattr(model, "set_experts_implementation"):
        model.set_experts_implementation("eager")


def why_no_cuda() -> Wording:
    """Return the likely reason why torch finds no GPU, with its fix. torch itself gives none."""
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} was built without CUDA; install a build that has it."
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible in ("", "-1"):
        return f"CUDA_VISIBLE_DEVICES={visible} hides every GPU; unset it."
    try:
        torch.cuda.init()
    except RuntimeError as error:
        said = _first_line(error).partition(". ")[0].rstrip(".")
    else:
        said = "no GPU was found"
    return (
        f"CUDA says: {said}. This torch needs a driver for CUDA {torch.version.cuda}; "
        "`nvidia-smi` shows the cards and their driver."
    )


def require_gpu(name: str | None) -> None:
    """Refuse the gpu preset without a working GPU, unless the user named another device."""
    if name is None and pick_device().type == "cpu":
        raise KilnlineError(
            f"preset: gpu finds no usable GPU. {why_no_cuda()} Choose the laptop preset, or set "
            "runtime.device to cpu (or to mps, for a Mac's GPU) to train all the same."
        )
    device = pick_device(name)
    if device.type == "cuda":
        try:
            (torch.ones(1, device=device) + 1).item()
        except RuntimeError as error:
            reason = _first_line(error)
            raise KilnlineError(
                f"preset: gpu cannot use {device_name(device)} ({reason}). Free the card, or "
                "install a build of torch that supports it."
            ) from None


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def is_on_host(tensor: torch.Tensor) -> bool:
    """Whether a step may look at the tensor's values without making the host wait."""
    return tensor.device.type == HOST


@contextmanager
def map_on_cores(device: torch.device) -> Iterator[Callable[..., Iterator[Any]]]:
    """A `map` that gives each call one core. Small operations gain little from sharing several."""
    threads = torch.get_num_threads()
    if device.type != "cpu" or threads == 1:
        yield map
        return
    try:
        with ThreadPoolExecutor(threads, initializer=use_one_thread) as pool:
            yield pool.map
    finally:
        torch.set_num_threads(threads)  # it is also the default for threads that start later


def use_one_thread() -> None:
    torch.get_num_threads()  # a thread's first call takes the default, and would undo the next
    torch.set_num_threads(1)


@contextmanager
def ordered_sums() -> Iterator[None]:
    """Make compiled CPU kernels repeat their bits within the block.

    Otherwise their threads race to add up an embedding's gradients, and rounding varies.
    """
    filling: Any = torch.utils.deterministic
    was_ordered = torch.are_deterministic_algorithms_enabled()
    was_filling = filling.fill_uninitialized_memory
    torch.use_deterministic_algorithms(True)
    filling.fill_uninitialized_memory = False  # a debugging aid that costs a pass over each tensor
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_ordered)
        filling.fill_uninitialized_memory = was_filling


def compiled_or_eager(function: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    """`torch.compile`, unless this machine cannot build a kernel (as without a C++ compiler)."""
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.zeros(8, device=device))
    except Exception as error:  # inductor wraps the cause in types that differ by release
        reason = _first_line(error)
        print(f"torch.compile is unavailable ({reason}); training without it", file=sys.stderr)
        return function
    return torch.compile(function)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
