"""pymunk itself, restarted from the frames that a model is given: the limit of any model."""

import itertools
from collections.abc import Sequence

import numpy as np
import pymunk

from kilnline.branches.physics.data.scene import POSE, STATIC, VELOCITY, Scene
from kilnline.branches.physics.geometry.anchors import locate_joints
from kilnline.branches.physics.simulation.sketch import add_body, new_space, record

_REPLAYED = 8  # given frames; they rebuild the impulses that pymunk carries from step to step


def restart(scene: Scene, frames: int) -> np.ndarray:
    """Simulate the (frames, bodies, 6) states after the scene's last, with a model's anchors."""
    space = new_space(scene.gravity, scene.statics)
    bodies = [add_body(space, shape) for shape in scene.bodies]
    for link in locate_joints(scene):
        _add_joint(space, bodies, link)
    _replay(space, bodies, scene)
    return record(space, bodies, frames, scene.timestep)


def _add_joint(space: pymunk.Space, bodies: Sequence[pymunk.Body], link: np.void) -> None:
    ends = [space.static_body if at == STATIC else bodies[at] for at in link["bodies"]]
    if all(end.body_type != pymunk.Body.DYNAMIC for end in ends):
        return
    kind = pymunk.PivotJoint if link["is_pivot"] else pymunk.PinJoint
    joint = kind(ends[0], ends[1], *map(tuple, link["anchors"]))
    if isinstance(joint, pymunk.PinJoint):
        joint.distance = link["length"]
    space.add(joint)


def _replay(space: pymunk.Space, bodies: Sequence[pymunk.Body], scene: Scene) -> None:
    """Step into each of the last given frames, and leave the bodies moving as in the last."""
    start = np.zeros_like(scene.states[0])
    start[:, VELOCITY] = scene.states[0, :, VELOCITY]
    if scene.first_frame == 1:  # a first step moves each body at its initial velocity
        start[:, 3:5] = (scene.states[0, :, :2] - scene.bodies["position"]) / scene.timestep
    states = np.concatenate([start[None], scene.states])[-_REPLAYED - 1 :]
    for before, now in itertools.pairwise(states):
        _place(bodies, now[:, POSE] - before[:, VELOCITY] * scene.timestep, before[:, VELOCITY])
        space.step(scene.timestep)
    for body, (*_, vx, vy, spin) in zip(bodies, states[-1].tolist(), strict=True):
        body.velocity = (vx, vy)
        body.angular_velocity = spin


def _place(bodies: Sequence[pymunk.Body], poses: np.ndarray, velocities: np.ndarray) -> None:
    for body, (x, y, angle, vx, vy, spin) in zip(
        bodies, np.hstack([poses, velocities]).tolist(), strict=True
    ):
        pymunk.Body.update_position(body, 0)  # drops the push that the last step left pending
        body.position = (x, y)
        body.angle = angle
        body.velocity = (vx, vy)
        body.angular_velocity = spin
