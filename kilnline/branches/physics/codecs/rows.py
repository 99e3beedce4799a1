"""Packing short documents into rows, so that none crosses from one row into the next."""

from bisect import bisect_left, insort

import numpy as np


def place_in_rows(
    lengths: np.ndarray, block_size: int, rng: np.random.Generator
) -> tuple[np.ndarray, int]:
    """Where each document starts, and the number of rows.

    Best fit, longest first: each document goes to the fullest row that has room for it.
    """
    shuffled = rng.permutation(len(lengths))
    order = shuffled[np.argsort(-lengths[shuffled], kind="stable")]
    open_rows: list[tuple[int, int, int]] = []  # sorted by room, then the latest filled first
    places, rows = [], 0
    for turn, size in enumerate(lengths[order].tolist()):
        at = bisect_left(open_rows, (size,))
        if at < len(open_rows):
            room, _, row = open_rows.pop(at)
        else:
            room, row, rows = block_size, rows, rows + 1
        places.append((row + 1) * block_size - room)
        insort(open_rows, (room - size, -turn, row))
    return np.array(places, np.int64)[order.argsort()], rows
