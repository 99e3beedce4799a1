"""Rollouts, as the physics branch stores them for drawing.

A rollout has `bodies`, `segments`, `pegs` and `joints`, and `tracks` that each hold `poses` by
frame and body. Coordinates are pixels with y up, and frame 0 is the last one given to the model.
A scene that was laid out beyond the usual canvas has its own: `canvas` is its corner and its size.
"""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kilnline.scoring.evaluation import ROLLOUTS, ROLLOUTS_FILE

Rollout = dict[str, Any]

_CANVAS = np.array([800.0, 600.0])
_MARGIN = 12
_UNITS = (10, 10, 100)  # in a pixel, a pixel and a radian; player.js undoes them


class View(NamedTuple):
    left: float
    bottom: float
    width: float
    height: float


def view_of(rollout: Rollout) -> View:
    """Return the canvas, widened by up to half each way to keep the first track in sight."""
    corner, canvas = np.array(rollout.get("canvas", [[0, 0], _CANVAS]))
    places = np.asarray(rollout["tracks"][0]["poses"], dtype=float).reshape(-1, 3)[:, :2] - corner
    reach = max((max(body.values()) for body in rollout["bodies"]), default=0)
    outside = places[((places < 0) | (places > canvas)).any(axis=1)]
    points = np.vstack([outside - reach, outside + reach, [0, 0], canvas])
    points = points.clip(-canvas / 2, 1.5 * canvas) + corner
    low = points.min(axis=0) - _MARGIN
    high = points.max(axis=0) + _MARGIN
    size = _CANVAS * ((high - low) / _CANVAS).max()
    bottom_left = (low + high - size) / 2
    return View(*np.round([*bottom_left, *size], 1).tolist())


def packed_rollouts(evaluation: Path) -> list[Rollout]:
    """Read an evaluation folder's rollouts, if any, made small enough to send inside a page."""
    if not (evaluation / ROLLOUTS_FILE).exists():
        return []
    return [
        rollout | {"view": view_of(rollout), "tracks": list(map(_packed, rollout["tracks"]))}
        for rollout in ROLLOUTS.read(evaluation / ROLLOUTS_FILE)["rollouts"]
    ]


def _packed(track: dict[str, Any]) -> dict[str, Any]:
    """Poses become whole numbers of small units, and each frame its change from the last."""
    units = np.rint(np.array(track["poses"], dtype=float).clip(-1e9, 1e9) * _UNITS).astype(int)
    moves = np.diff(units, axis=0, prepend=0).reshape(len(units), -1)
    return {"name": track["name"], "error": track["error"], "moves": moves.tolist()}
