"""Plane geometry on arrays whose last axis is (x, y).

numpy reduces over so short an axis many times slower than it combines two slices.
"""

import numpy as np


def dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a[..., 0] * b[..., 0] + a[..., 1] * b[..., 1]


def cross(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0]


def larger(a: np.ndarray) -> np.ndarray:
    """Return the larger of each vector's two coordinates."""
    return np.maximum(a[..., 0], a[..., 1])


def middle(ends: np.ndarray) -> np.ndarray:
    """Return the midpoints of segments, given as (segments, 2 ends, 2)."""
    return (ends[:, 0] + ends[:, 1]) / 2


def pair(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    both = np.empty((*x.shape, 2))
    both[..., 0] = x
    both[..., 1] = y
    return both


def length(a: np.ndarray) -> np.ndarray:
    return np.sqrt(dot(a, a))


def left_of(a: np.ndarray) -> np.ndarray:
    """Turn each vector a quarter turn anticlockwise."""
    return pair(-a[..., 1], a[..., 0])


def heading(angle: np.ndarray) -> np.ndarray:
    """Return the unit vectors at these angles."""
    return pair(np.cos(angle), np.sin(angle))


def rotated(a: np.ndarray, axis: np.ndarray) -> np.ndarray:
    """Turn vectors from the frame whose x axis is the unit vector `axis` into the world's."""
    x = a[..., 0] * axis[..., 0] - a[..., 1] * axis[..., 1]
    y = a[..., 0] * axis[..., 1] + a[..., 1] * axis[..., 0]
    return pair(x, y)


def unit(a: np.ndarray) -> np.ndarray:
    """Scale each vector to length 1. One that is too short to have a direction points up."""
    size = length(a)[..., None]
    return np.where(size > 1e-9, a / np.maximum(size, 1e-9), (0.0, 1.0))


def sign(a: np.ndarray) -> np.ndarray:
    """Return -1 or 1. Unlike `np.sign`, it gives 1 for zero."""
    return np.where(a < 0, -1.0, 1.0)


def velocity_at(states: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return the velocity of one point on each body, from (bodies, 6) states and (bodies, 2)."""
    return states[:, 3:5] + states[:, 5:] * left_of(points - states[:, :2])
