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
from kilnline.core.errors import KilnlineError, Wording

NPZ_NAME = "train.npz"
MAX_CHIP_BYTES = 2**31
_MAX_VERSION_BYTES = 4096


def npz_inside(path: Path) -> Path:
    """A folder that holds a train.npz stands for that file."""
    return path / NPZ_NAME if (path / NPZ_NAME).is_file() else path


def is_npz(path: Path) -> bool:
    return npz_inside(path).suffix.lower() == ".npz"


class NpzChips:
    """The arrays `pixels` (chips, bands, frames, height, width), `temporal_coords` and
    `location_coords`. `key` is how this user would set `nodata`."""

    def __init__(
        self, file: Path, nodata: float | None = None, key: str = "mae.data.nodata"
    ) -> None:
        self.file = file
        self._nodata = nodata
        self._key = key
        with self._member("pixels") as (_, shape, dtype):
            self.shape = shape
            self.dtype = dtype
            if len(self.shape) != 5 or not all(self.shape) or self.dtype.kind not in "iuf":
                raise self.mismatch(
                    "pixels",
                    "numbers of shape (chips, bands, frames, height, width)",
                    f"{self.dtype} of shape {self.shape}",
                )
        self.time = self._coordinates("temporal_coords", (self.shape[0], self.shape[2], 2))
        self.location = self._coordinates("location_coords", (self.shape[0], 2))
        self._require_range(
            self.time, (0, 0), (9999, 366), "temporal_coords", Wording("(year, day of year)")
        )
        self._require_range(
            self.location,
            (-90, -180),
            (90, 360),
            "location_coords",
            Wording("(latitude, longitude)"),
        )
        self.location = signed_longitudes(self.location)

    def mismatch(
        self, key: str, expected: object, found: object, fix: str = Wording("Write the file again.")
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
                usable = present(pixels, self._nodata)
                is_declared = self._nodata is not None
                try:
                    refuse_undeclared_fill(pixels, usable, is_declared, self.file, self._key)
                except KilnlineError:
                    # Damage gives odd values too. Reading to the end makes zipfile check for it.
                    stream.seek(0, os.SEEK_END)
                    raise
                yield Chip(self.file.stem, pixels, usable, time, location)

    def _coordinates(self, key: str, expected: tuple[int, ...]) -> np.ndarray:
        with self._member(key, any_order=True) as (stream, shape, dtype):
            if shape != expected or dtype.kind not in "iuf":
                raise self.mismatch(key, f"numbers of shape {expected}", f"{dtype} of {shape}")
            stream.seek(0)
            return np.lib.format.read_array(stream).astype(np.float32)

    def _require_range(
        self, pairs: np.ndarray, low: tuple, high: tuple, key: str, meaning: str
    ) -> None:
        is_inside = ((pairs >= low) & (pairs <= high)).all(-1)
        if not is_inside.all():
            first = np.argwhere(~is_inside)[0]
            raise self.mismatch(f"{key}[{first[0]}]", meaning, pairs[tuple(first)].tolist())

    @contextmanager
    def _member(
        self, key: str, any_order: bool = False
    ) -> Iterator[tuple[IO[bytes], tuple[int, ...], np.dtype]]:
        """Open one array, and give its stream, just after the header, with its shape and type."""
        try:
            with zipfile.ZipFile(self.file) as archive:
                if f"{key}.npy" not in archive.namelist():
                    names = [name.removesuffix(".npy") for name in archive.namelist()[:20]]
                    raise self.mismatch(key, "an array of this name", f"only {names}")
                with archive.open(f"{key}.npy") as stream:
                    shape, is_fortran, dtype = _read_header(stream)
                    if dtype.hasobject:
                        raise self.mismatch(key, "a plain array", "pickled objects")
                    if is_fortran and not any_order:
                        fix = "Save np.ascontiguousarray of it."
                        raise self.mismatch(key, "C order", "Fortran order", fix)
                    size = math.prod(shape[1:]) * dtype.itemsize
                    if size > MAX_CHIP_BYTES:
                        limit = f"at most {MAX_CHIP_BYTES:,} bytes a chip"
                        raise self.mismatch(key, limit, f"{size:,}", "Cut smaller chips.")
                    yield stream, shape, dtype
        except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError) as error:
            raise KilnlineError(
                f"{self.file} is damaged or is no npz file ({error}). Copy or write it again."
            ) from None


def _read_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    version = np.lib.format.read_magic(stream)
    if version == (1, 0):
        return np.lib.format.read_array_header_1_0(stream)
    return np.lib.format.read_array_header_2_0(stream)


def _read(stream: IO[bytes], shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return np.frombuffer(stream.read(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)
