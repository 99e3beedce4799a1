"""Holding out places, so that no ground is on both sides."""

from collections.abc import Sequence

import numpy as np

OVERLAPPING = "overlapping"
METRES_A_DEGREE = 111_320


def split_places(sites: Sequence[str], share: float, seed: int) -> np.ndarray:
    """Return each place's split. Every site gives up about the same share of its places."""
    noise = np.random.default_rng(seed).random(len(sites))
    order = np.lexsort((noise, np.array(sites)))  # by site, and at random within a site
    # Along that order, a place is held out whenever the share that is due reaches another one.
    due = np.ceil(np.arange(len(sites) + 1) * share - 1e-9)
    held_out = np.diff(due) > 0
    splits = np.full(len(sites), "train", dtype=object)
    splits[order[held_out]] = "val"
    return splits


def without_overlaps(
    splits: np.ndarray, centres: np.ndarray, reaches: np.ndarray, grids: np.ndarray
) -> np.ndarray:
    """Mark the training chips that may share ground with a validation chip as OVERLAPPING.

    A chip lies within its centre (latitude, longitude) plus or minus its reach, in degrees.
    Chips with the same number in `grids` were cut side by side from one raster.
    """
    marked = splits.copy()
    training = splits == "train"
    for held in np.flatnonzero(splits == "val"):
        apart = np.abs((centres - centres[held] + 180) % 360 - 180)
        touches = (apart < reaches + reaches[held]).all(1) & (grids != grids[held])
        marked[touches & training] = OVERLAPPING
    return marked
