"""Every method's rollout of every scene from each context, and its errors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from kilnline.physics.data.scene import POSE, Scene
from kilnline.physics.scoring.baselines import BASELINES, copy
from kilnline.physics.scoring.predictor import Predictor
from kilnline.physics.settings import CONTEXTS, HORIZON


@dataclass(frozen=True)
class Trials:
    scenes: Sequence[Scene]
    methods: list[str]
    poses: dict[str, list[np.ndarray]]  # by method, then scene: (contexts, frames, bodies, 3)
    squared: np.ndarray  # (scenes, methods, contexts, frames): the mean over bodies
    missing: dict[str, int]  # body-frames without a finite prediction

    @property
    def errors(self) -> np.ndarray:
        """(scenes, methods, contexts): the root mean square distance, in pixels."""
        return np.sqrt(self.squared.mean(-1))


def run_trials(scenes: Sequence[Scene], predictors: Mapping[str, Predictor]) -> Trials:
    given = [scene.first(context) for scene in scenes for context in CONTEXTS]
    flat = {name: predictor.predict(given, HORIZON) for name, predictor in predictors.items()}
    flat |= {name: [rule(scene, HORIZON) for scene in given] for name, rule in BASELINES.items()}
    poses, missing = {}, {}
    for name, predictions in flat.items():
        is_known = [np.isfinite(one).all(-1, keepdims=True) for one in predictions]
        missing[name] = sum(int((~known).sum()) for known in is_known)
        filled = [
            np.where(known, one[..., POSE], copy(scene, HORIZON))
            for known, one, scene in zip(is_known, predictions, given, strict=True)
        ]
        size = len(CONTEXTS)
        poses[name] = [np.stack(filled[at : at + size]) for at in range(0, len(filled), size)]
    squared = [
        [((poses[name][at] - true_poses(scene))[..., :2] ** 2).sum(-1).mean(-1) for name in poses]
        for at, scene in enumerate(scenes)
    ]
    return Trials(scenes, list(poses), poses, np.array(squared), missing)


def true_poses(scene: Scene) -> np.ndarray:
    return np.stack([scene.states[context : context + HORIZON, :, POSE] for context in CONTEXTS])
