"""How much memory a process may take, and fitting work into it."""

import math
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch

from kilnline.config.runtime import Runtime
from kilnline.core.errors import MEMORY_ADVICE, KilnlineError, Wording, is_out_of_memory
from kilnline.engine.cost import GIB, Cost, usable_bytes
from kilnline.engine.ranks import Ranks
from kilnline.engine.settings import TrainSettings

Result = TypeVar("Result")
HALVINGS = "KILNLINE_HALVINGS"  # how often the launcher has started its ranks again
_GROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")  # a container's


class NeedsSmallerMicroBatches(KilnlineError):
    """One of several ranks ran out of memory."""

    status = 75  # EX_TEMPFAIL, which the launcher answers by starting all ranks again

    def __init__(self) -> None:
        super().__init__(Wording("out of memory.") if HALVINGS in os.environ else MEMORY_ADVICE)


def device_room(device: torch.device, gigabytes: float | None = None) -> float:
    """Return the bytes that work may plan for, up to the user's `gigabytes`.

    A CPU's free memory is not asked for, since results would then differ from machine to machine.
    """
    free = math.inf
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free = torch.cuda.mem_get_info(device)[0] + cached
    elif device.type == "mps":
        free = torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    if gigabytes:
        free = min(free, gigabytes * GIB)
    return usable_bytes(free)


def fitting_accumulation(
    cost: Cost, settings: TrainSettings, runtime: Runtime, ranks: Ranks
) -> int:
    """Return the fewest micro-batches a step with which training fits on this device."""
    room = device_room(ranks.device, runtime.memory_gigabytes)
    is_sharded = ranks.size > 1 and runtime.parallelism == "fsdp"
    return cost.accumulation(settings, room, ranks.size, is_sharded)


def whole_gradients_fit(
    cost: Cost, settings: TrainSettings, runtime: Runtime, ranks: Ranks, accumulation: int
) -> bool:
    """Whether a rank under FSDP has room to keep unreduced gradients between micro-batches."""
    if int(os.environ.get(HALVINGS, 0)):  # memory has already run out once
        return False
    needed = cost.step_bytes(settings, accumulation, ranks.size, sharded=True) + 4 * cost.trained
    return needed <= device_room(ranks.device, runtime.memory_gigabytes)


def in_batches(work: Callable[[Any], Result], items: Any, size: int) -> Iterator[Result]:
    """Yield `work` of each `size` items. If memory runs out, go on with batches of half that."""
    start = 0
    while start < len(items):
        batch = items[start : start + size]
        try:
            result = work(batch)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            if len(batch) == 1:
                raise KilnlineError(
                    "out of memory while scoring a single row. Free the device, or score on the "
                    "CPU: set runtime.device, or --device, to cpu."
                ) from None
            size = len(batch) // 2
            continue
        start += len(batch)
        yield result


@contextmanager
def refusing_excess() -> Iterator[None]:
    """Within the block, asking for more memory than is free raises an error.

    Otherwise Linux grants memory that it lacks, and later kills the process without a word.
    CUDA reserves far more addresses than it uses, and reports its own shortage.
    """
    if sys.platform != "linux" or torch.cuda.is_available():
        yield
        return
    import resource

    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_DATA)
    limit = _bytes("/proc/self/status", "VmData") + spare_bytes()
    if soft_limit == resource.RLIM_INFINITY or limit < soft_limit:
        resource.setrlimit(resource.RLIMIT_DATA, (limit, hard_limit))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft_limit, hard_limit))


def spare_bytes() -> int:
    """Return how much more memory this process can get, within its container and with swap."""
    spare = _bytes("/proc/meminfo", "MemAvailable")
    limit = _GROUP_LIMIT.read_text().strip() if _GROUP_LIMIT.exists() else "max"
    if limit.isdigit():
        spare = min(spare, int(limit) - _bytes("/proc/self/status", "RssAnon"))
    return spare + _bytes("/proc/meminfo", "SwapFree")


def _bytes(file: str, key: str) -> int:
    found = re.search(rf"^{key}:\s*(\d+) kB", Path(file).read_text(), re.MULTILINE)
    return 1024 * int(found[1]) if found else 0
