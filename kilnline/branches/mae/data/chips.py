"""Chips on disk. A chip is one square of ground on all of its dates.

Each split is three files: the pixels of all frames, which of them are usable, and an index.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from kilnline.core.errors import RESTORE, KilnlineError
from kilnline.core.formats import Format

DATASET = Format("kilnline-mae-dataset", 3)  # version 2 had no `pixel_degrees`
CHIPS = Format("kilnline-chips", 2)
CHIPS_FILE = "chips.json"
SPLITS = ("train", "val")
_EXACT_UP_TO = 1e19  # a larger nodata is compared loosely
_INDEX_TYPES = {
    "site": np.int64,
    "shape": np.int64,
    "corner": np.int64,
    "time": np.float32,  # a row for each date; the others have one for each chip
    "location": np.float32,
}


class Geometry(NamedTuple):
    channels: int
    frames: int  # dates in a window
    image_size: int  # side of a window
    chip_size: int  # chips at an image's edge are smaller, and are padded on disk


class Chip(NamedTuple):
    site: str
    pixels: np.ndarray  # (dates, bands, height, width)
    usable: np.ndarray  # (dates, height, width): false for nodata and cloud
    time: np.ndarray  # (dates, 2): year, day of the year from 1
    location: np.ndarray  # latitude, longitude
    corner: Sequence[int] = (0, 0)  # top and left in its site's grid


def present(pixels: np.ndarray, nodata: float | None) -> np.ndarray:
    """Return where every band of (..., bands, height, width) has a value."""
    has_value = np.isfinite(pixels)
    if nodata is not None and abs(nodata) > _EXACT_UP_TO:
        # Tools print the least float32 with fewer digits than it has.
        has_value &= ~np.isclose(pixels, np.float64(nodata))
    elif nodata is not None:
        has_value &= pixels != nodata
    return has_value.all(-3)


def signed_longitudes(points: np.ndarray) -> np.ndarray:
    """Bring the longitudes of (latitude, longitude) pairs into the range from -180 to 180."""
    longitudes = points[..., 1]
    signed = np.where(np.abs(longitudes) > 180, (longitudes + 180) % 360 - 180, longitudes)
    return np.stack([points[..., 0], signed], -1)


def write_chips(
    folder: Path, chips: Iterable[tuple[str, Chip]], geometry: Geometry, dtype: np.dtype
) -> dict[str, dict[str, int]]:
    """Write (split, chip) pairs one at a time. Returns the counts by split and site."""
    sites: dict[str, int] = {}
    counts: dict[str, Counter[str]] = {split: Counter() for split in SPLITS}
    index: dict[str, dict[str, list]] = {split: defaultdict(list) for split in SPLITS}
    dtype = dtype.newbyteorder("<")
    for split, chip in chips:
        pixels = np.where(chip.usable[:, None], chip.pixels, 0).astype(dtype)
        _append(folder / f"{split}.pixels.bin", pixels, geometry.chip_size)
        _append(folder / f"{split}.usable.bin", chip.usable, geometry.chip_size)
        site_number = sites.setdefault(chip.site, len(sites))
        counts[split][chip.site] += 1
        index[split]["site"].append(site_number)
        index[split]["shape"].append(chip.usable.shape)
        index[split]["time"].extend(chip.time)
        index[split]["location"].append(chip.location)
        index[split]["corner"].append(chip.corner)
    for split, columns in index.items():
        arrays: dict[str, np.ndarray] = {
            name: np.array(columns[name], kind) for name, kind in _INDEX_TYPES.items()
        }
        (folder / f"{split}.index.safetensors").write_bytes(save(arrays))
    CHIPS.write(folder / CHIPS_FILE, {**geometry._asdict(), "dtype": dtype.str, "sites": [*sites]})
    return {split: dict(counted) for split, counted in counts.items()}


def _append(file: Path, array: np.ndarray, size: int) -> None:
    """Add (..., height, width) to the file, padded with zeros to a square of `size`."""
    padding = [(0, 0)] * (array.ndim - 2) + [(0, size - side) for side in array.shape[-2:]]
    with file.open("ab") as stream:
        stream.write(np.pad(array, padding).tobytes())


class Chips:
    """One split, memory-mapped."""

    def __init__(self, folder: Path, split: str) -> None:
        stored = CHIPS.read(folder / CHIPS_FILE)
        self.geometry = Geometry(*(stored[name] for name in Geometry._fields))
        self._sites = stored["sites"]
        plane = (self.geometry.chip_size,) * 2
        try:
            self._index = load_file(folder / f"{split}.index.safetensors")
            self.shapes = self._index["shape"]  # of each chip: dates, height, width
            self._index.setdefault("corner", np.zeros((len(self), 2), int))  # version 1 has none
            self._starts = np.concatenate([[0], self.shapes[:, 0].cumsum()])
            frames = int(self._starts[-1])
            shape = (frames, self.geometry.channels, *plane)
            self._pixels = _mapped(folder / f"{split}.pixels.bin", stored["dtype"], shape)
            self._usable = _mapped(folder / f"{split}.usable.bin", "?", (frames, *plane))
        except (SafetensorError, ValueError, FileNotFoundError) as error:
            raise KilnlineError(
                f"{folder}: its {split} split is damaged ({error}). {RESTORE}"
            ) from None

    def __len__(self) -> int:
        return len(self.shapes)

    def __getitem__(self, number: int) -> Chip:
        _, height, width = self.shapes[number]
        frames = slice(*self._starts[number : number + 2])
        return Chip(
            self._sites[self._index["site"][number]],
            self._pixels[frames, :, :height, :width],
            self._usable[frames, :height, :width],
            self._index["time"][frames],
            self._index["location"][number],
            self._index["corner"][number].tolist(),
        )

    def __iter__(self) -> Iterator[Chip]:
        return (self[number] for number in range(len(self)))

    def squares(
        self, numbers: np.ndarray, dates: np.ndarray, corners: np.ndarray, size: int
    ) -> dict[str, np.ndarray]:
        """Cut a square from each of many chips in one copy, as arrays named as a chip's fields.

        `dates` is (rows, frames) and `corners` is (rows, 2). A date that its chip lacks is unusable
        and has no time, but its pixels are another date's.
        """
        counts = self.shapes[numbers, :1]
        exists = dates < counts
        frames = self._starts[numbers, None] + dates % counts
        tops, lefts = corners.T[..., None]
        # These views hold every possible square, so that one index picks them all.
        pixels = sliding_window_view(self._pixels, (size, size), (-2, -1))
        usable = sliding_window_view(self._usable, (size, size), (-2, -1))
        clear = usable[frames, tops, lefts]
        clear[~exists] = False
        return {
            "pixels": pixels[frames, :, tops, lefts],
            "usable": clear,
            "time": np.where(exists[..., None], self._index["time"][frames], np.float32("nan")),
            "location": self._index["location"][numbers],
        }


def _mapped(file: Path, dtype: str, shape: tuple[int, ...]) -> np.ndarray:
    return np.asarray(np.memmap(file, dtype, "r", shape=shape))  # a plain view slices faster
