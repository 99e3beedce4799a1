"""How much memory a process may take on Linux."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

_GROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")  # a container's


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
