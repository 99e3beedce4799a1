"""The memory and the work of a training step, worked out before it runs. It needs no torch."""

import math
from dataclasses import dataclass

from kilnline.engine.settings import TrainSettings

GIB = 2**30


@dataclass(frozen=True)
class Cost:
    """Upper bounds for a pass that is not compiled. Compiling needs less."""

    weights: int
    trained: int
    row_flops: float = 0.0  # forward and backward
    row_bytes: float = 0.0  # what a row of a micro-batch holds at the backward pass's peak
    scratch_bytes: float = 0.0  # what a micro-batch needs whatever its size
    chunked_row_bytes: float = 0.0  # what a row adds to work that is done in chunks
    chunk_bytes: float = 0.0
    embedded: int = 0  # the weights that Muon leaves to AdamW

    def state_bytes(self, settings: TrainSettings, ranks: int = 1, sharded: bool = False) -> float:
        """Return what one rank holds between steps: weights, gradients, moments and the average."""
        moments = 1 if settings.optimizer in ("muon", "lion") else 2
        copies = 1 + moments  # of each trained weight, beginning with its gradient
        if settings.ema:
            copies += 1
        if ranks > 1 and not sharded:
            copies += 1  # DDP's buckets
        numbers = self.weights + copies * self.trained
        if settings.optimizer == "muon":
            numbers += min(self.embedded, self.trained)  # AdamW's second moment
        held = 4 * numbers / (ranks if sharded else 1)
        return held + 2 * self.weights  # with autocast's 16-bit copies

    def step_bytes(
        self, settings: TrainSettings, accumulation: int, ranks: int = 1, sharded: bool = False
    ) -> float:
        """Return one rank's peak in a step of `accumulation` micro-batches."""
        rows = math.ceil(settings.batch_size / (ranks * accumulation))
        state = self.state_bytes(settings, ranks, sharded)
        chunk = min(rows * self.chunked_row_bytes, self.chunk_bytes)
        return state + self.scratch_bytes + chunk + rows * self.row_bytes

    def accumulation(
        self, settings: TrainSettings, room: float, ranks: int = 1, sharded: bool = False
    ) -> int:
        """Return the fewest micro-batches that fit into `room` bytes, or else one for each row."""
        most = settings.batch_size // ranks
        fitting = (
            count
            for count in range(settings.accumulation, most)
            if self.step_bytes(settings, count, ranks, sharded) <= room
        )
        fewest = next(fitting, most)
        if fewest == settings.accumulation:
            return fewest
        # A few more are worth it if they all have one size, which is compiled once.
        return next((count for count in range(fewest, 2 * fewest) if most % count == 0), fewest)


def usable_bytes(free: float) -> float:
    """Return the part of free memory to plan for, leaving room for workspaces and gaps."""
    return 0.9 * free - 0.5 * GIB
