"""Many scenes, or many frames of one scene, as one flat list of shapes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kilnline.branches.physics.data.scene import SHAPE, STATIC, Scene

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


def build_world(parts: Sequence[tuple[Scene, np.ndarray, np.ndarray]]) -> World:
    """Each part is a scene, its links, and states (groups, bodies, 6) of its bodies."""
    bodies, statics, body_groups, static_groups, links, falls, timesteps = ([] for _ in range(7))  # type: ignore[var-annotated]
    first_group = first_body = 0
    for scene, scene_links, states in parts:
        copies, count = states.shape[:2]
        groups = first_group + np.arange(copies)
        bodies.append(_tiled(scene.bodies, copies))
        statics.append(_tiled(scene.statics, copies))
        body_groups.append(groups.repeat(count))
        static_groups.append(groups.repeat(len(scene.statics)))
        moved = np.tile(scene_links, copies)
        offsets = (first_body + count * np.arange(copies)).repeat(len(scene_links))[:, None]
        moved["bodies"] = np.where(moved["bodies"] == STATIC, STATIC, moved["bodies"] + offsets)
        links.append(moved)
        fall = np.array([*scene.gravity, 0.0]) * scene.timestep
        falls.append(np.tile((scene.bodies["mass"] > 0)[:, None] * fall, (copies, 1)))
        timesteps.append(np.full((copies * count, 1), scene.timestep))
        first_group, first_body = first_group + copies, first_body + copies * count
    shapes = np.concatenate([*bodies, *statics, _tiled(np.zeros(1, SHAPE), 1)]).view(SHAPE)
    all_states = np.zeros((len(shapes), 6))
    all_states[:, :2], all_states[:, 2] = shapes["position"], shapes["angle"]
    all_states[:first_body] = np.concatenate([states.reshape(-1, 6) for _, _, states in parts])
    return World(
        shapes,
        np.concatenate([*body_groups, *static_groups, [first_group]]),
        all_states,
        np.concatenate(links),
        np.concatenate(falls),
        np.concatenate(timesteps),
    )


def _tiled(shapes: np.ndarray, copies: int) -> np.ndarray:
    """As plain numbers, since numpy copies records one field at a time."""
    return np.tile(np.ascontiguousarray(shapes, SHAPE).view("<f8"), copies)
