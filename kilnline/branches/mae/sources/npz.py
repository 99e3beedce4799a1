"""An npz of chips, read one chip at a time: indexing an open npz would load it whole."""

import math
import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from kilnline.branches.mae.data.chips import Chip, present, signed_longitudes
from kilnline.branches.mae.sources.fills import refuse_undeclared_fill
from kilnline.core.errors import KilnlineError

NPZ_NAME = "train.npz"
MAX_CHIP_BYTES = 2**31
_MAX_VERSION_BYTES = 4096


def npz_inside(path: Path) -> Path:
    """A folder that holds a train.npz stands for that file."""
    return path / NPZ_NAME if (path / NPZ_NAME).is_file() else path


class NpzChips:
    """`pixels` (chips, bands, frames, height, width), `temporal_coords` and `location_coords`."""

    def __init__(
        self, file: Path, nodata: float | None = None, key: str = "mae.data.nodata"
    ) -> None:
        self.file, self._nodata, self._key = file, nodata, key
        with self._member("pixels") as (_, self.shape, self.dtype):
            if len(self.shape) != 5 or not all(self.shape) or self.dtype.kind not in "iuf":
                raise self.mismatch(
                    "pixels",
                    "numbers of shape (chips, bands, frames, height, width)",
                    f"{self.dtype} of shape {self.shape}",
                )
        self.time = self._coordinates("temporal_coords", (self.shape[0], self.shape[2], 2))
        self.location = self._coordinates("location_coords", (self.shape[0], 2))
        self._require(self.time, (0, 0), (9999, 366), "temporal_coords", "(year, day of year)")
        self._require(
            self.location, (-90, -180), (90, 360), "location_coords", "(latitude, longitude)"
        )
        self.location = signed_longitudes(self.location)

    def mismatch(
        self, key: str, expected: object, found: object, fix: str = "Write the file again."
    ) -> KilnlineError:
        return KilnlineError(f"{self.file}, {key}: expected {expected} but found {found}. {fix}")

    def version(self) -> str:
        with self._member("format_version") as (stream, shape, dtype):
            if math.prod(shape) != 1 or dtype.itemsize > _MAX_VERSION_BYTES:
                raise self.mismatch("format_version", "one string", f"{dtype} of shape {shape}")
            value = _read(stream, (), dtype).item()
        return value.decode(errors="replace") if isinstance(value, bytes) else str(value)

    def __iter__(self) -> Iterator[Chip]:
        with self._member("pixels") as (stream, shape, dtype):
            for time, location in zip(self.time, self.location, strict=True):
                pixels = _read(stream, shape[1:], dtype).swapaxes(0, 1)
                usable, is_declared = present(pixels, self._nodata), self._nodata is not None
                try:
                    refuse_undeclared_fill(pixels, usable, is_declared, self.file, self._key)
                except KilnlineError:
                    stream.seek(0, os.SEEK_END)  # damage gives odd values too; the checksum tells
                    raise
                yield Chip(self.file.stem, pixels, usable, time, location)

    def _coordinates(self, key: str, expected: tuple[int, ...]) -> np.ndarray:
        with self._member(key, any_order=True) as (stream, shape, dtype):
            if shape != expected or dtype.kind not in "iuf":
                raise self.mismatch(key, f"numbers of shape {expected}", f"{dtype} of {shape}")
            stream.seek(0)
            return np.lib.format.read_array(stream).astype(np.float32)

    def _require(self, pairs: np.ndarray, low: tuple, high: tuple, key: str, meaning: str) -> None:
        for index in np.argwhere(~((pairs >= low) & (pairs <= high)).all(-1))[:1]:
            raise self.mismatch(f"{key}[{index[0]}]", meaning, pairs[tuple(index)].tolist())

    @contextmanager
    def _member(
        self, key: str, any_order: bool = False
    ) -> Iterator[tuple[IO[bytes], tuple[int, ...], np.dtype]]:
        """An array's stream, just after its header, and its shape and type."""
        try:
            with zipfile.ZipFile(self.file) as archive:
                if f"{key}.npy" not in archive.namelist():
                    names = [name.removesuffix(".npy") for name in archive.namelist()[:20]]
                    raise self.mismatch(key, "an array of this name", f"only {names}")
                with archive.open(f"{key}.npy") as stream:
                    is_first = np.lib.format.read_magic(stream) == (1, 0)
                    read_header = (
                        np.lib.format.read_array_header_1_0
                        if is_first
                        else np.lib.format.read_array_header_2_0
                    )
                    shape, is_fortran, dtype = read_header(stream)
                    if dtype.hasobject:
                        raise self.mismatch(key, "a plain array", "pickled objects")
                    if is_fortran and not any_order:
                        fix = "Save np.ascontiguousarray of it."
                        raise self.mismatch(key, "C order", "Fortran order", fix)
                    if (size := math.prod(shape[1:]) * dtype.itemsize) > MAX_CHIP_BYTES:
                        limit = f"at most {MAX_CHIP_BYTES:,} bytes a chip"
                        raise self.mismatch(key, limit, f"{size:,}", "Cut smaller chips.")
                    yield stream, shape, dtype
        except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError) as error:
            raise KilnlineError(
                f"{self.file} is damaged or is no npz file ({error}). Copy or write it again."
            ) from None


def _read(stream: IO[bytes], shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return np.frombuffer(stream.read(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)
