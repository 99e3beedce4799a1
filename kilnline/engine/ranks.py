"""This process's place among those that train together. One process is a world of one."""

import atexit
import json
import os
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

MEETING_VARIABLE = "KILNLINE_MEETING"  # a URL for torch; unset, ranks meet at MASTER_ADDR


@dataclass(frozen=True)
class Ranks:
    rank: int
    size: int
    device: torch.device

    def micro_batches(self, batch_size: int, accumulation: int) -> list[range]:
        """Return this rank's rows of a step's batch. Over all ranks, every row appears once."""
        count = self.size * accumulation
        own = range(self.rank * accumulation, (self.rank + 1) * accumulation)
        return [range(at * batch_size // count, (at + 1) * batch_size // count) for at in own]

    # The methods below are collective: every rank must call them, in the same order.

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        if self.size > 1:
            dist.all_reduce(values)
        return values

    def largest(self, value: int) -> int:
        if self.size == 1:
            return value
        values = torch.tensor([value], device=self.device)
        dist.all_reduce(values, dist.ReduceOp.MAX)
        return int(values)

    def broadcast(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return rank 0's CPU tensor on every rank. The others give one of its shape and type."""
        if self.size == 1 or not tensor.numel():
            return tensor
        content = tensor.reshape(-1).view(torch.uint8).to(self.device)  # NCCL lacks some types
        dist.broadcast(content, 0)
        return content.cpu().view(tensor.dtype).view(tensor.shape)

    def share(self, value: Any) -> Any:
        """Return rank 0's JSON value on every rank."""
        if self.size == 1:
            return value
        text = json.dumps(value).encode()
        own_length = len(text) if self.rank == 0 else 0
        length = self.largest(own_length)
        content = bytearray(text) if self.rank == 0 else bytearray(length)
        shared = self.broadcast(torch.frombuffer(content, dtype=torch.uint8))
        return json.loads(shared.numpy().tobytes())


def is_main_rank() -> bool:
    """Whether this is the rank that writes a stage's outputs."""
    return int(os.environ.get("RANK", 0)) == 0


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def join_ranks(device: torch.device, timeout_seconds: float) -> Ranks:
    if world_size() == 1:
        return Ranks(0, 1, device)
    if not dist.is_initialized():
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(
            backend,
            init_method=os.environ.get(MEETING_VARIABLE, "env://"),
            rank=int(os.environ["RANK"]),
            world_size=world_size(),
            timeout=timedelta(seconds=timeout_seconds),
        )
        atexit.register(dist.destroy_process_group)  # a rank that fails exits without it
    return Ranks(dist.get_rank(), dist.get_world_size(), device)
