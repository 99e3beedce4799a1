"""This process's place among those that train together. One process is a world of one."""

import atexit
import os
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist


@dataclass(frozen=True)
class Ranks:
    rank: int
    size: int
    device: torch.device

    def pieces(self, batch_size: int, accumulation: int) -> list[range]:
        """This rank's rows of a step's batch. Over all ranks, every row appears once."""
        count = self.size * accumulation
        own = range(self.rank * accumulation, (self.rank + 1) * accumulation)
        return [range(at * batch_size // count, (at + 1) * batch_size // count) for at in own]

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        if self.size > 1:
            dist.all_reduce(values)
        return values

    def share(self, content: bytes) -> bytes:
        """Rank 0's bytes, on every rank: other nodes need no shared disk."""
        if self.size == 1:
            return content
        length = torch.tensor(len(content), device=self.device)
        dist.broadcast(length, 0)
        if not length:
            return b""
        buffer = bytearray(content if self.rank == 0 else int(length))
        shared = torch.frombuffer(buffer, dtype=torch.uint8).to(self.device)
        dist.broadcast(shared, 0)
        return shared.cpu().numpy().tobytes()


def is_main_rank() -> bool:
    """Only this rank writes a stage's outputs."""
    return int(os.environ.get("RANK", 0)) == 0


def join_ranks(device: torch.device, timeout_seconds: float) -> Ranks:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return Ranks(0, 1, device)
    if not dist.is_initialized():
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, timeout=timedelta(seconds=timeout_seconds))
        atexit.register(dist.destroy_process_group)
    return Ranks(dist.get_rank(), dist.get_world_size(), device)
