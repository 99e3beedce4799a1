"""How far rollouts drift without any model: `python -m benchmarks.floors SCENES`.

The motion and impulses codecs are given true answers, and scored beside pymunk's restart.
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kilnline.branches.physics.codecs.impulses import words
from kilnline.branches.physics.codecs.impulses.codec import ImpulseCodec
from kilnline.branches.physics.codecs.impulses.lines import DEPTH_AS_SPEED
from kilnline.branches.physics.codecs.impulses.rollout import roll_out
from kilnline.branches.physics.codecs.impulses.words import HIT, JOINT, PUSH, RUB
from kilnline.branches.physics.codecs.motion import codec as motion
from kilnline.branches.physics.codecs.motion.continue_scene import Rollout, coast, per_frame
from kilnline.branches.physics.data.scene import HELD_OUT, Scene
from kilnline.branches.physics.data.settings import IMPULSES, LONG_HORIZON, TokenizerSettings
from kilnline.branches.physics.model.predictor import MODEL
from kilnline.branches.physics.scoring.summary import summarise
from kilnline.branches.physics.scoring.trials import RESTART, run_long_trials, run_trials
from kilnline.branches.physics.simulation.recipes import RECIPES
from kilnline.branches.physics.sources.files import read_file, scene_files
from kilnline.core.errors import KilnlineError
from kilnline.scoring.evaluation import Cell, Table
from kilnline.scoring.tables import markdown_table

_SLOP = 0.1  # pixels of overlap that pymunk leaves
_RECOVERY = 6 / DEPTH_AS_SPEED  # it undoes a tenth of an overlap or a stretch in 1/60 s


def true_answers(
    question: np.ndarray, detail: np.ndarray, lead: np.ndarray, level: np.ndarray
) -> np.ndarray:
    """pymunk's laws, at the values that the words stand for."""
    larger = np.where(lead % 2, -1.0, 1.0)
    smaller = words.multiple_at(level) / 2
    first, second = np.where(lead < 2, (larger, smaller), (smaller, larger))
    fraction = detail / words.LEVELS_IN_ONE
    pressing = words.logarithmic_at(level)
    excess = (1 - _SLOP / words.logarithmic_at(detail)).clip(0)
    laws = {
        HIT: (first + fraction * second).clip(0),
        RUB: (fraction**2 * pressing).clip(max=1) / pressing.clip(max=1),
        PUSH: (first + _RECOVERY * excess * second).clip(0),
        JOINT: first + _RECOVERY * second,
    }
    return np.select([question == kind for kind in laws], [*laws.values()])


class ImpulseLaws:
    def predict(self, scenes: Sequence[Scene], frames: int) -> list[np.ndarray]:
        table = true_answers(*np.indices((4, words.NUMBER.size, 4, words.NUMBER.size)))
        codec = ImpulseCodec.of(TokenizerSettings(codec=IMPULSES))
        return roll_out(scenes, frames, codec, lambda *levels: table[levels])


class MotionReplay:
    """Answers that are worked out once from the true frames, rounded, and never corrected."""

    def __init__(self, whole: Sequence[Scene]) -> None:
        # `Scene.first` keeps this array, so it tells which scene a context was cut from.
        self._whole = {id(scene.bodies): scene for scene in whole}

    def predict(self, scenes: Sequence[Scene], frames: int) -> list[np.ndarray]:
        return [self._replay(scene, frames) for scene in scenes]

    def _replay(self, given: Scene, frames: int) -> np.ndarray:
        world, states = motion.world_of(given)
        rollout = Rollout(world, states[-1], neighbours=0)
        true = self._whole[id(given.bodies)].states * per_frame(given.timestep)
        predicted = []
        for frame in range(len(states), len(states) + frames):
            answers = motion.true_answers(world, coast(true[frame - 1]), true[frame], world.movable)
            predicted.append(rollout.advance(answers))
        return np.array(predicted) / per_frame(given.timestep)


def main(arguments: list[str]) -> None:
    if len(arguments) != 1:
        sys.exit("error: give one file or folder of scenes.")
    paths = scene_files(Path(arguments[0]))
    scenes = [raw.parse() for path in paths for raw in read_file(path, str(path))]
    predictors: dict[str, Any] = {MODEL: MotionReplay(scenes), IMPULSES: ImpulseLaws()}
    long = run_long_trials(scenes, predictors, LONG_HORIZON)
    seen = set(RECIPES) - set(HELD_OUT)
    _, metrics = summarise(run_trials(scenes, predictors), seen, long)
    rows: list[list[Cell]] = []
    for part in filter(metrics.get, ("seen", "unseen", "long")):
        pixels = metrics[part]["pixels"]
        best = pixels[metrics[part]["best_baseline"]]
        errors = [pixels[method] for method in (MODEL, IMPULSES, RESTART)]
        rows.append([part, *(f"{error:.2f} px, {error / best:.3f}" for error in errors)])
    print(markdown_table(Table("", ["", "motion", "impulses", "pymunk's restart"], rows)))


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except KilnlineError as error:
        sys.exit(f"error: {error}")
