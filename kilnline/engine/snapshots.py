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
_RECORD = "record.json"  # a tensor of bytes, which holds all that is no tensor
_TYPES = {  # by their names in safetensors
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
}
_TYPE_NAMES = {kind: name for name, kind in _TYPES.items()}


class Writer:
    """Training pauses only to copy its state into one snapshot, which a thread then writes."""

    def __init__(self, checkpoints: Checkpoints, ranks: Ranks) -> None:
        self._checkpoints = checkpoints
        self._ranks = ranks
        self._snapshot: Tensors = {}
        self._thread = ThreadPoolExecutor(1, "checkpoints")
        self._writing: Future[None] | None = None

    @property
    def is_busy(self) -> bool:
        return self._writing is not None and not self._writing.done()

    def wait(self) -> None:
        """Wait for the checkpoint on its way, and raise any error it met, such as a full disk."""
        writing = self._writing
        self._writing = None
        if writing is not None:
            writing.result()

    @torch.no_grad()
    def save(self, step: int, tensors: Tensors, record: Any, spared: Collection[int]) -> None:
        """Start to write a checkpoint, after which the old ones go unless they are `spared`.

        If the tensors are sharded, every rank must call this.
        """
        self.wait()
        is_cuda = self._ranks.device.type == "cuda"
        buffers = self._snapshot  # used again, since pinning memory is slow
        self._snapshot = {}
        for name, part in tensors.items():
            tensor = whole(part)
            if self._ranks.rank != 0:
                continue
            buffer = buffers.pop(name, None)
            if buffer is None or buffer.shape != tensor.shape or buffer.dtype != tensor.dtype:
                buffer = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=is_cuda)
            buffer.copy_(tensor, non_blocking=is_cuda)
            self._snapshot[name] = buffer
        if self._ranks.rank == 0:
            copied = torch.cuda.current_stream().record_event() if is_cuda else None
            text = json.dumps(CHECKPOINT.stamp(record)).encode()
            self._writing = self._thread.submit(self._write, step, text, copied, spared)

    def _write(self, step: int, text: bytes, copied: Any, spared: Collection[int]) -> None:
        if copied is not None:
            copied.synchronize()
        record = torch.frombuffer(bytearray(text), dtype=torch.uint8)
        crc = 0
        scratch = self._checkpoints.folder / f".{step:09d}.partial"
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
    """Yield a safetensors file's bytes in turn. The library's writer cannot hash as it goes."""
    ordered = sorted(tensors.items(), key=lambda pair: -pair[1].element_size())  # for alignment
    header = {}
    start = 0
    for name, tensor in ordered:
        end = start + tensor.nbytes
        header[name] = {
            "dtype": _TYPE_NAMES[tensor.dtype],
            "shape": list(tensor.shape),
            "data_offsets": [start, end],
        }
        start = end
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    yield struct.pack("<Q", len(text)) + text
    for _, tensor in ordered:
        if tensor.numel():
            yield tensor.reshape(-1).view(torch.uint8).numpy()


class Stored(Mapping[str, Tensor]):
    """Rank 0's checkpoint, read when asked. All ranks must ask alike, and need no shared disk."""

    def __init__(self, file: Path, ranks: Ranks) -> None:
        self._ranks = ranks
        layouts = {}  # each tensor's shape and type
        record = None
        if ranks.rank == 0:
            self._file = safe_open(file, "pt")
            names = self._file.keys()
            for name in names:
                part = self._file.get_slice(name)
                layouts[name] = (part.get_shape(), part.get_dtype())
            record = json.loads(self._file.get_tensor(_RECORD).numpy().tobytes())
            del layouts[_RECORD]
        self._layouts, record = ranks.share([layouts, record])
        self.record: dict[str, Any] = CHECKPOINT.check(record, file)

    def __getitem__(self, name: str) -> Tensor:
        shape, kind = self._layouts[name]
        if self._ranks.rank == 0:
            tensor = self._file.get_tensor(name)
        else:
            tensor = torch.empty(shape, dtype=_TYPES[kind])
        return self._ranks.broadcast(tensor)

    def __iter__(self) -> Iterator[str]:
        return iter(self._layouts)

    def __len__(self) -> int:
        return len(self._layouts)


def read_alone(file: Path) -> Stored:
    """Open a checkpoint in this process only, without the other ranks."""
    return Stored(file, Ranks(0, 1, torch.device("cpu")))
