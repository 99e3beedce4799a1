"""Checkpoints: one checksummed safetensors file each, and the two newest are kept."""

import hashlib
import json
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from filelock import FileLock, Timeout

from kilnline.core.files import atomic_file
from kilnline.core.formats import Format

CHECKPOINT = Format("kilnline-checkpoint", 1)
_KEPT = 2
_FINISHED_RUNS_KEPT = 4
_RECORD = "record.json"
_DIGEST_CHARACTERS = 32
Tensors = dict[str, torch.Tensor]


def pack(tensors: Tensors, record: dict[str, Any]) -> bytes:
    text = bytearray(json.dumps(CHECKPOINT.stamp(record)).encode())
    stored = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    return safetensors.torch.save({**stored, _RECORD: torch.frombuffer(text, dtype=torch.uint8)})


def unpack(content: bytes, place: Path) -> tuple[Tensors, dict[str, Any]]:
    tensors = safetensors.torch.load(content)
    return tensors, CHECKPOINT.check(json.loads(tensors.pop(_RECORD).numpy().tobytes()), place)


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @contextmanager
    def locked(self) -> Iterator[None]:
        """A second run with the same inputs waits here, then finds the work done."""
        self.folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.folder.with_suffix(".lock"))
        try:
            lock.acquire(timeout=0)
        except Timeout:
            print("waiting for another run that trains the same model", file=sys.stderr, flush=True)
            lock.acquire()
        try:
            for leftover in self.folder.glob(".*.partial"):
                leftover.unlink()
            yield
        finally:
            lock.release()

    def save(self, step: int, content: bytes) -> None:
        with atomic_file(self.folder / f"{step:09d}-{_digest(content)}.safetensors") as scratch:
            scratch.write_bytes(content)
        for old in self._files()[_KEPT:]:
            old.unlink()

    def newest(self) -> bytes:
        """The newest intact checkpoint, or no bytes."""
        for file in self._files():
            content = file.read_bytes()
            if file.stem.endswith(_digest(content)):
                return content
            print(f"{file} is damaged; going back to the checkpoint before it", file=sys.stderr)
            file.unlink()
        return b""

    def finish(self) -> None:
        """Keep the last checkpoint, in case the stage dies before DVC has cached the model."""
        for old in self._files()[1:]:
            old.unlink()
        (self.folder / "finished").touch()
        markers = self.folder.parent.glob("*/finished")
        try:
            newest_first = sorted(markers, key=lambda marker: -marker.stat().st_mtime_ns)
        except FileNotFoundError:  # another run is pruning too
            return
        for marker in newest_first[_FINISHED_RUNS_KEPT:]:
            shutil.rmtree(marker.parent, ignore_errors=True)

    def _files(self) -> list[Path]:
        return sorted(self.folder.glob("[0-9]*.safetensors"), reverse=True)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:_DIGEST_CHARACTERS]
