"""Plane geometry on arrays whose last axis is (x, y)."""

import numpy as np


def dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a[..., 0] * b[..., 0] + a[..., 1] * b[..., 1]


def cross(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0]


def length(a: np.ndarray) -> np.ndarray:
    return np.sqrt(dot(a, a))


def left_of(a: np.ndarray) -> np.ndarray:
    return np.stack([-a[..., 1], a[..., 0]], axis=-1)


def heading(angle: np.ndarray) -> np.ndarray:
    return np.stack([np.cos(angle), np.sin(angle)], axis=-1)


def rotated(a: np.ndarray, axis: np.ndarray) -> np.ndarray:
    """From the frame whose x axis is the unit vector `axis` to the world's."""
    return a[..., :1] * axis + a[..., 1:] * left_of(axis)


def unit(a: np.ndarray) -> np.ndarray:
    """A vector too short to have a direction points up."""
    size = length(a)[..., None]
    return np.where(size > 1e-9, a / np.maximum(size, 1e-9), (0.0, 1.0))


def sign(a: np.ndarray) -> np.ndarray:
    return np.where(a < 0, -1.0, 1.0)
