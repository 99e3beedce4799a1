"""The frames of a scene from which training examples are drawn."""

from typing import NamedTuple

import numpy as np

from kilnline.branches.physics.data.scene import VELOCITY, Scene


class Steps(NamedTuple):
    """Some frames of a scene. A body-frame's index is its frame's place * bodies + its body."""

    scene: Scene
    numbers: np.ndarray  # of the frames, in order
    rng: np.random.Generator

    @property
    def size(self) -> int:
        """The number of body-frames."""
        return len(self.numbers) * len(self.scene.bodies)

    def arrived(self) -> np.ndarray:
        """Return (frames, bodies, 6) states: each frame's pose with the velocity before it.

        A body first moves at its old velocity, and what it then touches changes that velocity.
        """
        states = self.scene.states[self.numbers]
        states[..., VELOCITY] = self.scene.states[self.numbers - 1, :, VELOCITY]
        return states

    def around(self, chosen: np.ndarray) -> np.ndarray:
        """Return the (3, chosen, 6) states before, at and after these body-frames."""
        frame, body = np.divmod(chosen, len(self.scene.bodies))
        return self.scene.states[self.numbers[frame] + np.array([[-1], [0], [1]]), body]


def choose_steps(scene: Scene, most_body_frames: int) -> Steps:
    """Draw frames that have one before and one after. The scene's own motion seeds the draw."""
    rng = np.random.default_rng(int(scene.motion_id(), 16))
    numbers = rng.permutation(np.arange(1, len(scene.states) - 1))
    count = max(1, most_body_frames // len(scene.bodies))
    return Steps(scene, np.sort(numbers[:count]), rng)
