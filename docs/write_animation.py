"""Draws the README's animation: `python docs/write_animation.py`, after the default run."""

from pathlib import Path

from kilnline.api import load_predictor
from kilnline.branches.physics.data.settings import CONTEXTS, LONG_HORIZON
from kilnline.branches.physics.data.store import SceneStore
from kilnline.branches.physics.model.predictor import MODEL
from kilnline.branches.physics.scoring.examples import describe_rollout
from kilnline.branches.physics.scoring.trials import run_trials
from kilnline.report.animation import write_gif

TYPE = "angry_birds"  # stacked, and never trained on

if __name__ == "__main__":
    data, context = Path("data/physics"), CONTEXTS[0]
    scenes = [scene for scene in SceneStore(data / "dataset", "val").read() if scene.type == TYPE]
    trials = run_trials(scenes, {MODEL: load_predictor(data / "export")}, (context,), LONG_HORIZON)
    errors = trials.errors[:, trials.methods.index(MODEL), 0]
    at = errors.argsort()[len(scenes) // 2]  # a typical scene, not the best
    tracks = {
        "truth": (scenes[at].states[context : context + LONG_HORIZON], None),
        MODEL: (trials.states[MODEL][at][0], errors[at]),
    }
    rollout = describe_rollout(scenes[at].first(context), tracks)
    write_gif(Path(__file__).with_name("rollout.gif"), rollout)
