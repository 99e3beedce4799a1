"""Many scenes, or many frames of one scene, as one flat list of shapes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kilnline.branches.physics.data.scene import SHAPE, STATIC, Scene
from kilnline.branches.physics.geometry.vectors import heading, rotated

# A joint whose static anchor and length are known. An anchor is an offset from its body.
LINK = np.dtype(
    [("is_pivot", "?"), ("bodies", "<i8", 2), ("anchors", "<f8", (2, 2)), ("length", "<f8")]
)


@dataclass(frozen=True)
class World:
    """Bodies come first, then statics, and last a point at the origin: index STATIC."""

    shapes: np.ndarray
    groups: np.ndarray  # shapes meet only within a group
    states: np.ndarray  # (shapes, 6)
    links: np.ndarray
    fall: np.ndarray  # (bodies, 3): the velocity that gravity adds in one frame
    timesteps: np.ndarray  # (bodies, 1)

    @property
    def bodies(self) -> int:
        return len(self.fall)

    def ends_of(self, links: np.ndarray) -> np.ndarray:
        """Return (links, 2 ends, 2): where the ends of these links are now."""
        states = self.states[links["bodies"]]
        return states[..., :2] + rotated(links["anchors"], heading(states[..., 2]))


def build_world(parts: Sequence[tuple[Scene, np.ndarray, np.ndarray]]) -> World:
    """Lay out parts, each a scene, its links and (frames, bodies, 6) states of its bodies.

    Every frame becomes a group with its own copy of the scene's shapes and links.
    """
    bodies = []
    statics = []
    body_groups = []
    static_groups = []
    links = []
    falls = []
    timesteps = []
    first_group = 0
    first_body = 0
    for scene, scene_links, states in parts:
        copies, count = states.shape[:2]
        groups = first_group + np.arange(copies)
        bodies.append(_tiled(scene.bodies, copies))
        statics.append(_tiled(scene.statics, copies))
        body_groups.append(groups.repeat(count))
        static_groups.append(groups.repeat(len(scene.statics)))
        links.append(_renumbered(scene_links, first_body + count * np.arange(copies)))
        fall = np.array([*scene.gravity, 0.0]) * scene.timestep
        is_movable = scene.bodies["mass"] > 0
        falls.append(np.tile(is_movable[:, None] * fall, (copies, 1)))
        timesteps.append(np.full((copies * count, 1), scene.timestep))
        first_group += copies
        first_body += copies * count

    origin = _tiled(np.zeros(1, SHAPE), 1)
    shapes = np.concatenate([*bodies, *statics, origin]).view(SHAPE)
    all_states = np.zeros((len(shapes), 6))
    all_states[:, :2] = shapes["position"]
    all_states[:, 2] = shapes["angle"]
    all_states[:first_body] = np.concatenate([states.reshape(-1, 6) for _, _, states in parts])
    return World(
        shapes,
        np.concatenate([*body_groups, *static_groups, [first_group]]),
        all_states,
        np.concatenate(links),
        np.concatenate(falls),
        np.concatenate(timesteps),
    )


def _renumbered(links: np.ndarray, first_bodies: np.ndarray) -> np.ndarray:
    """Copy the links for each group, whose bodies are numbered from its entry in `first_bodies`."""
    copied = np.tile(links, len(first_bodies))
    offsets = first_bodies.repeat(len(links))[:, None]
    copied["bodies"] = np.where(copied["bodies"] == STATIC, STATIC, copied["bodies"] + offsets)
    return copied


def _tiled(shapes: np.ndarray, copies: int) -> np.ndarray:
    """Repeat SHAPE records as plain numbers, since numpy copies records one field at a time."""
    return np.tile(np.ascontiguousarray(shapes, SHAPE).view("<f8"), copies)
