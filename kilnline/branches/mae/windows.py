"""Windows: what the model sees at once. A few dates of a square within a chip."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kilnline.branches.mae.data.chips import Chip, Chips

ENOUGH_CLEAR = 0.5  # of a window, for its date to be chosen before cloudier ones
_PERIODS = 3  # a drawn window takes its dates from its own period and the two beside it


class Window(NamedTuple):
    pixels: np.ndarray  # (bands, frames, height, width)
    usable: np.ndarray  # (frames, height, width)
    time: np.ndarray  # (frames, 2)
    location: np.ndarray


def cut(chip: Chip, dates: Sequence[int], top: int, left: int, frames: int, size: int) -> Window:
    """Cut a window of `frames` dates and `size` pixels from a chip.

    What lies beyond the chip's dates or edges is zero and unusable, and has no time.
    """
    rows = slice(top, top + size)
    columns = slice(left, left + size)
    picked = list(dates)
    inside = chip.usable[picked, rows, columns]
    count, height, width = inside.shape
    pixels = np.zeros((frames, chip.pixels.shape[1], size, size), chip.pixels.dtype)
    usable = np.zeros((frames, size, size), bool)
    time = np.full((frames, 2), np.nan, np.float32)
    pixels[:count, :, :height, :width] = chip.pixels[picked, :, rows, columns]
    usable[:count, :height, :width] = inside
    time[:count] = chip.time[picked]
    return Window(pixels.swapaxes(0, 1), usable, time, chip.location.astype(np.float32))


def overlapping_starts(length: int, size: int) -> list[int]:
    """Return the starts of windows that overlap by half. The last window ends at the edge."""
    last = max(length - size, 0)
    return [*range(0, last, max(size // 2, 1)), last]


class Windows:
    """Numbers the windows that cover a split's chips, in space and in time. That is one epoch."""

    def __init__(self, chips: Chips) -> None:
        self.chips = chips
        self.frames = chips.geometry.frames
        self.size = chips.geometry.image_size
        # (chips, 3): how many windows each has along time, height and width
        self.grids = np.ceil(chips.shapes / [self.frames, self.size, self.size]).astype(int)
        self.starts = np.concatenate([[0], self.grids.prod(1).cumsum()])

    def __len__(self) -> int:
        return int(self.starts[-1])

    def fixed(self, number: int) -> Window:
        """Return the window with this number as it lies, for validation."""
        owner, first, top, left = map(int, self._locate(np.array(number)))
        chip = self.chips[owner]
        dates = range(first, min(first + self.frames, len(chip.time)))
        return cut(chip, dates, top, left, self.frames, self.size)

    @property
    def draws_per_row(self) -> int:
        return 2 + _PERIODS * self.frames

    def drawn(self, numbers: np.ndarray, uniform: np.ndarray) -> dict[str, np.ndarray]:
        """Draw training windows from the chips of those numbered: anywhere, at about that time.

        `uniform` is (rows, draws_per_row). Pixels come as stored: (rows, frames, bands, y, x).
        """
        owners, first, _, _ = self._locate(numbers)
        date_counts = self.chips.shapes[owners, :1]
        room = np.maximum(self.chips.shapes[owners, 1:] - self.size, 0)
        corners = (uniform[:, :2] * (room + 1)).astype(int)

        # A candidate that the chip lacks becomes the date after its last, and is chosen last.
        candidates = first[:, None] + np.arange(_PERIODS * self.frames) - self.frames
        exists = (candidates >= 0) & (candidates < date_counts)
        candidates = np.where(exists, candidates, date_counts)
        chosen = (uniform[:, 2:] + ~exists).argsort(1)[:, : self.frames]
        dates = np.sort(np.take_along_axis(candidates, chosen, 1))
        return self.chips.squares(owners, dates, corners, self.size)

    def _locate(self, numbers: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return each window's chip, first date, top and left."""
        owners = np.searchsorted(self.starts, numbers, "right") - 1
        _, rows, columns = self.grids[owners].T
        period, cell = np.divmod(numbers - self.starts[owners], rows * columns)
        row, column = np.divmod(cell, columns)
        # The last period steps back, so that it is full if the chip has enough dates.
        first = np.minimum(period * self.frames, self.chips.shapes[owners, 0] - self.frames)
        return owners, np.maximum(first, 0), row * self.size, column * self.size
