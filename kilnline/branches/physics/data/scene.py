"""A scene as arrays."""

import hashlib
from dataclasses import dataclass, replace

import numpy as np

HELD_OUT = ("angry_birds", "bowling", "hourglass", "newtons_cradle", "pong", "ramp_roll")
CANVAS = (800, 600)  # pixels, in the public data set
SEGMENT_RADIUS = 2.0
STATIC = -1  # in a joint, the world instead of a body

# Every shape is a box with rounded edges: a disc has no box, and a segment has no height.
SHAPE = np.dtype(
    [
        ("position", "<f8", 2),  # for a body, before frame 1
        ("angle", "<f8"),
        ("half", "<f8", 2),
        ("radius", "<f8"),
        ("mass", "<f8"),  # 0: immovable
        ("friction", "<f8"),
        ("elasticity", "<f8"),
    ]
)
JOINT = np.dtype([("is_pivot", "?"), ("bodies", "<i4", 2), ("anchors", "<f8", (2, 2))])
# Columns of a state. Pose and velocity line up, so that one step is POSE += VELOCITY * timestep.
POSE = slice(0, 3)
VELOCITY = slice(3, 6)


class SceneWarning(UserWarning):
    """A scene is unlike those that the model was trained on, or its file has unread keys."""


@dataclass(frozen=True, eq=False)
class Scene:
    """docs/extending.md describes each field for those who write a codec."""

    type: str
    gravity: tuple[float, float]
    timestep: float
    bodies: np.ndarray  # SHAPE
    statics: np.ndarray  # SHAPE
    joints: np.ndarray  # JOINT
    states: np.ndarray  # (frames, bodies, 6): x, y, angle, vx, vy, spin
    first_frame: int = 1  # the number of `states[0]`; 0 is the header's own state

    def first(self, frames: int) -> "Scene":
        return replace(self, states=self.states[:frames])

    def scaled(self, factor: float) -> "Scene":
        """Multiply every length by `factor`. A segment that gave no radius keeps its 2 pixels."""
        if factor == 1:
            return self
        bodies = self.bodies.copy()
        statics = self.statics.copy()
        joints = self.joints.copy()
        for shapes in (bodies, statics):
            shapes["position"] *= factor
            shapes["half"] *= factor
            has_own_radius = is_round(shapes) | (shapes["radius"] != SEGMENT_RADIUS)
            shapes["radius"][has_own_radius] *= factor
        joints["anchors"] *= factor
        return replace(
            self,
            gravity=(self.gravity[0] * factor, self.gravity[1] * factor),
            bodies=bodies,
            statics=statics,
            joints=joints,
            states=scaled_states(self.states, factor),
        )

    def motion_id(self) -> str:
        """Hash the first 30 frames' positions, so that scenes that move alike count as one."""
        hundredths = np.rint(self.states[:30, :, :2].astype(np.float32) * 100).astype("<i8")
        return hashlib.blake2b(hundredths.tobytes(), digest_size=8).hexdigest()


def scaled_states(states: np.ndarray, factor: float) -> np.ndarray:
    return states * (factor, factor, 1, factor, factor, 1)


def at_rest(states: np.ndarray) -> np.ndarray:
    """Return the same poses without velocity or spin."""
    return states * (1, 1, 1, 0, 0, 0)


def filled_in(states: np.ndarray, given: Scene) -> tuple[np.ndarray, int]:
    """Put each body whose state is not finite at rest in its last given pose, and count those.

    `states` is (frames, bodies, 6), or (frames, bodies, 3) for poses alone.
    """
    is_known = np.isfinite(states).all(-1, keepdims=True)
    still = at_rest(given.states[-1])[:, : states.shape[-1]]
    return np.where(is_known, states, still), int((~is_known).sum())


Material = tuple[float, float, float]  # mass, friction, elasticity
Point = tuple[float, float]


def disc(centre: Point, radius: float, material: Material) -> tuple:
    return (centre, 0.0, (0.0, 0.0), radius, *material)


def box(centre: Point, width: float, height: float, material: Material) -> tuple:
    return (centre, 0.0, (width / 2, height / 2), 0.0, *material)


def segment(
    start: Point, end: Point, friction: float, elasticity: float, radius: float | None = None
) -> tuple:
    if radius is None:
        radius = SEGMENT_RADIUS
    elif radius == SEGMENT_RADIUS:  # in the file's own unit, so `scaled` must tell it apart
        radius = float(np.nextafter(radius, 0))
    dx = end[0] - start[0]
    dy = end[1] - start[1]
    centre = (start[0] + dx / 2, start[1] + dy / 2)
    half = (float(np.hypot(dx, dy)) / 2, 0.0)
    return (centre, float(np.arctan2(dy, dx)), half, radius, 0.0, friction, elasticity)


def segment_ends(shape: np.void) -> tuple[np.ndarray, np.ndarray]:
    reach = shape["half"][0] * np.array([np.cos(shape["angle"]), np.sin(shape["angle"])])
    return shape["position"] - reach, shape["position"] + reach


def is_round(shapes: np.ndarray) -> np.ndarray:
    return shapes["half"][..., 0] == 0


def gyration(shapes: np.ndarray) -> np.ndarray:
    """Return each shape's radius of gyration, which turns a spin into a speed."""
    return np.sqrt((shapes["half"] ** 2).sum(-1) / 3 + shapes["radius"] ** 2 / 2).clip(1e-6)
