"""How a process takes and keeps memory on Linux."""

import ctypes
import platform
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

_GROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")  # a container's


def keep_freed_memory() -> None:
    """Stop glibc returning each large tensor to the kernel, only to fault it in again next step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # mallopt's parameter numbers
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**31 - 1)
        libc.mallopt(mmap_max, 0)


@contextmanager
def refusing_excess() -> Iterator[None]:
    """Linux grants memory that it lacks, then kills without a word. Under a limit, we can advise.

    CUDA reserves far more addresses than it uses, and reports its own shortage.
    """
    if sys.platform != "linux" or torch.cuda.is_available():
        yield
        return
    import resource

    before = resource.getrlimit(resource.RLIMIT_DATA)
    limit = _bytes("/proc/self/status", "VmData") + spare_bytes()
    if before[0] == resource.RLIM_INFINITY or limit < before[0]:
        resource.setrlimit(resource.RLIMIT_DATA, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def spare_bytes() -> int:
    spare = _bytes("/proc/meminfo", "MemAvailable")
    if _GROUP_LIMIT.exists() and (limit := _GROUP_LIMIT.read_text().strip()).isdigit():
        spare = min(spare, int(limit) - _bytes("/proc/self/status", "RssAnon"))
    return spare + _bytes("/proc/meminfo", "SwapFree")


def _bytes(file: str, key: str) -> int:
    found = re.search(rf"^{key}:\s*(\d+) kB", Path(file).read_text(), re.MULTILINE)
    return 1024 * int(found[1]) if found else 0
