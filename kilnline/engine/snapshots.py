"""Writing and reading checkpoint files, tensor by tensor: tensors and JSON, and never a pickle."""

import json
import os
import struct
import zlib
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from kilnline.core.formats import Format
from kilnline.engine.checkpoints import Checkpoints
from kilnline.engine.ranks import Ranks
from kilnline.engine.sharding import whole
from kilnline.engine.state import Tensors

CHECKPOINT = Format("kilnline-checkpoint", 2)
_RECORD = "record.json"
_TYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8},
    **{"U8": torch.uint8, "BOOL": torch.bool, "C64": torch.complex64},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2},
}
_TYPE_NAMES = {kind: name for name, kind in _TYPES.items()}


class Writer:
    """Training pauses only to copy its state into one snapshot, which a thread then writes."""

    def __init__(self, checkpoints: Checkpoints, ranks: Ranks) -> None:
        self._checkpoints, self._ranks = checkpoints, ranks
        self._snapshot: Tensors = {}
        self._thread = ThreadPoolExecutor(1, "checkpoints")
        self._writing: Future[None] | None = None

    @property
    def is_busy(self) -> bool:
        return self._writing is not None and not self._writing.done()

    def wait(self) -> None:
        """Raises what the thread met, such as a full disk."""
        writing, self._writing = self._writing, None
        if writing is not None:
            writing.result()

    @torch.no_grad()
    def save(self, step: int, tensors: Tensors, record: Any, spared: Collection[int]) -> None:
        """If the tensors are sharded, every rank must call this."""
        self.wait()
        is_cuda, old, self._snapshot = self._ranks.device.type == "cuda", self._snapshot, {}
        for name, part in tensors.items():
            tensor = whole(part)
            if self._ranks.rank == 0:
                copy = old.pop(name, None)
                if copy is None or (copy.shape, copy.dtype) != (tensor.shape, tensor.dtype):
                    copy = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=is_cuda)
                self._snapshot[name] = copy.copy_(tensor, non_blocking=is_cuda)
        if self._ranks.rank == 0:
            copied = torch.cuda.current_stream().record_event() if is_cuda else None
            text = json.dumps(CHECKPOINT.stamp(record)).encode()
            self._writing = self._thread.submit(self._write, step, text, copied, spared)

    def _write(self, step: int, text: bytes, copied: Any, spared: Collection[int]) -> None:
        if copied is not None:
            copied.synchronize()
        record = torch.frombuffer(bytearray(text), dtype=torch.uint8)
        crc, scratch = 0, self._checkpoints.folder / f".{step:09d}.partial"
        try:
            with scratch.open("wb") as file:
                for content in _serialised({**self._snapshot, _RECORD: record}):
                    crc = zlib.crc32(content, crc)
                    file.write(content)
                file.flush()
                os.fsync(file.fileno())
            scratch.replace(self._checkpoints.name(step, crc))
        finally:
            scratch.unlink(missing_ok=True)
        self._checkpoints.prune(spared)


def _serialised(tensors: Tensors) -> Iterator[Any]:
    """The safetensors format. Its own writer cannot hash as it goes."""
    ordered = sorted(tensors.items(), key=lambda pair: -pair[1].element_size())  # for alignment
    header, start = {}, 0
    for name, tensor in ordered:
        kind, span = _TYPE_NAMES[tensor.dtype], [start, start := start + tensor.nbytes]
        header[name] = {"dtype": kind, "shape": list(tensor.shape), "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    yield struct.pack("<Q", len(text)) + text
    for _, tensor in ordered:
        if tensor.numel():
            yield tensor.reshape(-1).view(torch.uint8).numpy()


class Stored(Mapping[str, Tensor]):
    """Rank 0's checkpoint, read when asked. All ranks must ask alike, and need no shared disk."""

    def __init__(self, file: Path, ranks: Ranks) -> None:
        self._ranks, listing = ranks, None
        if ranks.rank == 0:
            self._file = safe_open(file, "pt")
            names = self._file.keys()
            parts = {name: self._file.get_slice(name) for name in names if name != _RECORD}
            shapes = {name: (one.get_shape(), one.get_dtype()) for name, one in parts.items()}
            listing = shapes, json.loads(self._file.get_tensor(_RECORD).numpy().tobytes())
        self._shapes, record = ranks.share(listing)
        self.record: dict[str, Any] = CHECKPOINT.check(record, file)

    def __getitem__(self, name: str) -> Tensor:
        shape, kind = self._shapes[name]
        if self._ranks.rank == 0:
            return self._ranks.broadcast(self._file.get_tensor(name))
        return self._ranks.broadcast(torch.empty(shape, dtype=_TYPES[kind]))

    def __iter__(self) -> Iterator[str]:
        return iter(self._shapes)

    def __len__(self) -> int:
        return len(self._shapes)
