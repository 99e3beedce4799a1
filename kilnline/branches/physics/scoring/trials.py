"""Every method's rollout of every scene from each context, the baselines' too, and its errors."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from kilnline.branches.physics.data.scene import POSE, SEGMENT_RADIUS, VELOCITY, Scene, filled_in
from kilnline.branches.physics.data.settings import CONTEXTS, HORIZON
from kilnline.branches.physics.model.predictor import Predictor

RESTART = "pymunk"  # no baseline: the simulator that made the scenes, given the same frames
_FLOOR = 50.0  # pixels, in the public data set
_FALLING = 0.3  # a body falls if its acceleration differs from gravity by at most this share


def copy(scene: Scene, frames: int) -> np.ndarray:
    return np.repeat(scene.states[-1:, :, POSE], frames, axis=0)


def linear(scene: Scene, frames: int) -> np.ndarray:
    seconds = np.arange(1, frames + 1)[:, None, None] * scene.timestep
    return scene.states[-1, :, POSE] + scene.states[-1, :, VELOCITY] * seconds


def ballistic(scene: Scene, frames: int) -> np.ndarray:
    """Falling bodies keep falling, the others keep their velocity, and the floor stops both."""
    last = scene.states[-1]
    gravity = np.array(scene.gravity)
    acceleration = (last[:, 3:5] - scene.states[-2, :, 3:5]) / scene.timestep
    is_falling = np.linalg.norm(acceleration - gravity, axis=1) <= _FALLING * np.linalg.norm(
        gravity
    )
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


@dataclass(frozen=True)
class Trials:
    scenes: Sequence[Scene]
    methods: list[str]
    # By method, then scene: (contexts, frames, bodies, 6), or 3 for a baseline, which gives poses.
    states: dict[str, list[np.ndarray]]
    squared: np.ndarray  # (scenes, methods, contexts, frames): the mean over bodies
    missing: dict[str, int]  # body-frames without a finite prediction
    contexts: tuple[int, ...]

    @property
    def errors(self) -> np.ndarray:
        """The root mean square distance in pixels, as (scenes, methods, contexts)."""
        return np.sqrt(self.squared.mean(-1))

    @property
    def horizon(self) -> int:
        return self.squared.shape[-1]


def run_trials(
    scenes: Sequence[Scene],
    predictors: Mapping[str, Predictor],
    contexts: tuple[int, ...] = CONTEXTS,
    horizon: int = HORIZON,
) -> Trials:
    """Roll each scene out from each context, with the predictors and with the baselines."""
    given = [scene.first(context) for scene in scenes for context in contexts]
    predictions = {}
    for method, predictor in predictors.items():
        predictions[method] = predictor.predict(given, horizon)
    for method, rule in _rules().items():
        predictions[method] = [rule(scene, horizon) for scene in given]

    states = {}
    missing = {}
    size = len(contexts)
    for method, rollouts in predictions.items():
        filled, counts = zip(*map(filled_in, rollouts, given), strict=True)
        missing[method] = sum(counts)
        states[method] = [np.stack(filled[at : at + size]) for at in range(0, len(filled), size)]

    squared = []
    for number, scene in enumerate(scenes):
        truth = true_states(scene, contexts, horizon)[..., :2]
        misses = [by_scene[number][..., :2] - truth for by_scene in states.values()]
        squared.append([(miss**2).sum(-1).mean(-1) for miss in misses])
    return Trials(scenes, list(states), states, np.array(squared), missing, contexts)


def run_long_trials(
    scenes: Sequence[Scene], predictors: Mapping[str, Predictor], horizon: int
) -> Trials | None:
    """Roll out the scenes that have enough frames, from the first context. None if none has."""
    enough = [scene for scene in scenes if len(scene.states) >= CONTEXTS[0] + horizon]
    return run_trials(enough, predictors, CONTEXTS[:1], horizon) if horizon and enough else None


def _rules() -> dict[str, Callable[[Scene, int], np.ndarray]]:
    try:
        from kilnline.branches.physics.simulation.restart import restart
    except ImportError:  # a machine that has only the training packages
        print(f"pymunk is not installed, so the scores have no row for {RESTART}", file=sys.stderr)
        return BASELINES
    return BASELINES | {RESTART: restart}


def true_states(scene: Scene, contexts: tuple[int, ...], horizon: int) -> np.ndarray:
    return np.stack([scene.states[context : context + horizon] for context in contexts])
