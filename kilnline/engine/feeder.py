"""Builds the next step's batches, and sends them to the device, while this step trains."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from kilnline.engine.devices import use_one_thread
from kilnline.engine.objective import Batch, Objective


class Feeder:
    def __init__(self, objective: Objective, device: torch.device, steps: int) -> None:
        self._objective = objective
        self._device = device
        self._steps = steps
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._depth = 1 if device.type == "cpu" else objective.batch_threads
        self._thread = ThreadPoolExecutor(self._depth, "feeder")
        self._ahead: dict[tuple[int, tuple[range, ...]], Future[list[Batch]]] = {}
        if device.type == "cpu":  # the cores are for training
            threads = torch.get_num_threads()
            self._thread.submit(use_one_thread).result()
            torch.set_num_threads(threads)

    def batches(self, step: int, micro_batches: list[range]) -> list[Batch]:
        """Return the step's micro-batches on the device, and start to build the next steps'."""
        rows = tuple(micro_batches)
        later_steps = range(step + 1, min(step + 1 + self._depth, self._steps))
        # Work that was begun for other rows, before memory ran out, is dropped here.
        begun = self._ahead
        self._ahead = {}
        for coming in (step, *later_steps):
            future = begun.get((coming, rows))
            if future is None:
                future = self._thread.submit(self._build, coming, rows)
            self._ahead[coming, rows] = future
        built = self._ahead.pop((step, rows)).result()

        if self._stream is None:
            # Blocking, since MPS would go on reading a source that has been freed.
            return [_map_values(batch, lambda value: value.to(self._device)) for batch in built]
        # They were allocated on the feeder's stream, which must not reuse them while we compute.
        for batch in built:
            for value in batch.values():
                tensor = value.data if isinstance(value, PackedSequence) else value
                tensor.record_stream(torch.cuda.current_stream(self._device))
        return built

    @torch.no_grad()
    def _build(self, step: int, micro_batches: tuple[range, ...]) -> list[Batch]:
        built = [self._objective.batch(step, rows) for rows in micro_batches]
        if self._stream is None:
            return built
        torch.cuda.set_device(self._device)  # each thread has its own
        with torch.cuda.stream(self._stream):
            sent = [_map_values(batch, self._send) for batch in built]
        self._stream.synchronize()  # only this thread waits
        return sent

    def _send(self, value: Any) -> Any:
        return value.pin_memory().to(self._device, non_blocking=True)


def _map_values(batch: Batch, change: Any) -> Batch:
    return {name: change(value) for name, value in batch.items()}
