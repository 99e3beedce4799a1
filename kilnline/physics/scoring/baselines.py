"""Predictions that need no learning. Each gives (frames, bodies, 3) poses."""

from collections.abc import Callable

import numpy as np

from kilnline.physics.data.scene import POSE, SEGMENT_RADIUS, VELOCITY, Scene

_FLOOR = 50.0


def copy(scene: Scene, frames: int) -> np.ndarray:
    return np.repeat(scene.states[-1:, :, POSE], frames, axis=0)


def linear(scene: Scene, frames: int) -> np.ndarray:
    seconds = np.arange(1, frames + 1)[:, None, None] * scene.timestep
    return scene.states[-1, :, POSE] + scene.states[-1, :, VELOCITY] * seconds


def ballistic(scene: Scene, frames: int) -> np.ndarray:
    """Falling bodies keep falling, the others keep their velocity, and the floor stops both."""
    last, gravity = scene.states[-1], np.array(scene.gravity)
    acceleration = (last[:, 3:5] - scene.states[-2, :, 3:5]) / scene.timestep
    is_falling = np.linalg.norm(acceleration - gravity, axis=1) <= 0.3 * np.linalg.norm(gravity)
    steps = np.arange(1, frames + 1)[:, None, None]
    poses = linear(scene, frames)
    poses[..., :2] += is_falling[:, None] * gravity * scene.timestep**2 * steps * (steps - 1) / 2
    if gravity[1] < 0:
        height = scene.bodies["radius"] + scene.bodies["half"][:, 1]
        lowest = np.minimum(_FLOOR + SEGMENT_RADIUS + height, last[:, 1])
        poses[..., 1] = np.maximum(poses[..., 1], np.where(last[:, 1] > _FLOOR, lowest, -np.inf))
    return poses


BASELINES: dict[str, Callable[[Scene, int], np.ndarray]] = {
    "copy": copy,
    "linear": linear,
    "ballistic": ballistic,
}
