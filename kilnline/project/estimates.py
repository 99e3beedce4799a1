"""What `kilnline check` says that training will need."""

import math
from typing import Any

from kilnline.config.runtime import Runtime
from kilnline.engine.cost import GIB, Cost
from kilnline.engine.settings import TrainSettings
from kilnline.project.branch import Branch

_FLOP_UNITS = ("GFLOP", "TFLOP", "PFLOP", "EFLOP", "ZFLOP")


def expected_cost(branch: Branch[Any], number_bytes: int) -> Cost | None:
    """Return the memory and work of training, if the params alone tell."""
    return branch.kind.cost(branch, number_bytes) if branch.kind.cost else None


def describe_cost(branch: Branch[Any], runtime: Runtime, number_bytes: int, room: float) -> str:
    """Describe training on a device with `room` bytes to plan for."""
    cost = expected_cost(branch, number_bytes)
    if cost is None:
        return (
            f"{branch.name}: the memory is worked out when training starts, once the model is built"
        )
    train = branch.settings.train
    weights = f"about {cost.weights / 1e6:.3g} million weights"
    return f"{branch.name}: {weights}; {_memory(cost, train, runtime, room)}; {_work(cost, train)}"


def _memory(cost: Cost, train: TrainSettings, runtime: Runtime, room: float) -> str:
    ranks = runtime.ranks
    is_sharded = ranks > 1 and runtime.parallelism == "fsdp"
    micro_batches = cost.accumulation(train, room, ranks, is_sharded)
    needed = cost.step_bytes(train, micro_batches, ranks, is_sharded)
    least = cost.step_bytes(train, train.batch_size // ranks, ranks, is_sharded)
    text = f"up to {needed / GIB:.2f} GiB of memory"
    if micro_batches > 1:
        text += f" in {micro_batches} micro-batches a step"
    if least > room:
        text += f", which may not fit into {max(room, 0) / GIB:.2f} GiB"
    elif least < needed / 2:
        text += f" ({least / GIB:.2f} GiB with one row at a time)"
    return text


def _work(cost: Cost, train: TrainSettings) -> str:
    step_flops = train.batch_size * cost.row_flops
    if train.epochs is None and train.tokens is None:
        return f"{_in_units(train.steps * step_flops)} of work in {train.steps:,} steps"
    return f"{_in_units(step_flops)} of work a step"


def _in_units(flops: float) -> str:
    gigaflops = flops / 1e9
    power = math.floor(math.log(gigaflops, 1000))
    power = min(max(power, 0), len(_FLOP_UNITS) - 1)
    return f"{gigaflops / 1000**power:.3g} {_FLOP_UNITS[power]}"
