"""Packing short documents into rows, so that none crosses from one row into the next."""

from bisect import bisect_left, insort

import numpy as np


def place_in_rows(
    lengths: np.ndarray, block_size: int, rng: np.random.Generator
) -> tuple[np.ndarray, int]:
    """Return where each document starts in the flattened rows, and the number of rows.

    Best fit, longest first: each document goes to the fullest row that has room for it.
    """
    shuffled = rng.permutation(len(lengths))
    order = shuffled[np.argsort(-lengths[shuffled], kind="stable")]
    open_rows: list[tuple[int, int, int]] = []  # sorted by room, then the latest filled first
    starts = []
    row_count = 0
    for turn, length in enumerate(lengths[order].tolist()):
        best = bisect_left(open_rows, (length,))
        if best < len(open_rows):
            room, _, row = open_rows.pop(best)
        else:
            room = block_size
            row = row_count
            row_count += 1
        starts.append((row + 1) * block_size - room)
        insort(open_rows, (room - length, -turn, row))
    return np.array(starts, np.int64)[order.argsort()], row_count
