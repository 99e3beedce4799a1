"""The evaluate stage: validation loss, and rollouts beside the baselines."""

from collections import Counter
from pathlib import Path
from typing import Any

from kilnline.branches.physics.codecs.registry import stored_codec
from kilnline.branches.physics.data.scene import Scene
from kilnline.branches.physics.data.settings import CONTEXTS, FRAMES, SCORED_FRAMES
from kilnline.branches.physics.data.store import SCENES, SceneStore
from kilnline.branches.physics.model.predictor import MODEL, trained_and_untrained
from kilnline.branches.physics.model.trained import trained_earlier
from kilnline.branches.physics.scoring.credit import who_does_what
from kilnline.branches.physics.scoring.examples import typical_and_worst
from kilnline.branches.physics.scoring.summary import summarise
from kilnline.branches.physics.scoring.trials import run_long_trials, run_trials
from kilnline.branches.physics.settings import EvaluateSettings
from kilnline.core.formats import MANIFEST_FILE
from kilnline.lm.objective import mean_loss
from kilnline.scoring.evaluation import ROLLOUTS, ROLLOUTS_FILE, Evaluation
from kilnline.scoring.metrics import with_extra_metrics
from kilnline.tokens.packed import TokenFile


def evaluate(
    data: Path, settings: EvaluateSettings, device: str | None, folder: Path
) -> tuple[Evaluation, dict[str, Any]]:
    """Score the model in `data`, the branch's data folder. Example rollouts go to `folder`."""
    scenes = _chosen_scenes(data / "dataset", settings)
    predictors = trained_and_untrained(data / "model", data / "tokenizer", device)
    earlier = trained_earlier(data / "dataset")
    seen = earlier.types.union(SceneStore(data / "dataset", "train").counts)
    trials = run_trials(scenes, predictors)
    long = run_long_trials(scenes, predictors, settings.long_horizon)
    if settings.long_horizon and not long:
        print(
            f"no scene has the frames for a rollout of {settings.long_horizon}, so none is scored"
        )
    codec = stored_codec(data / "tokenizer")
    notes = [who_does_what(data / "tokenizer"), *_repeats(data / "dataset"), *earlier.caveats()]
    evaluation, metrics = summarise(trials, seen, long, notes, beside_published=codec == FRAMES)
    ROLLOUTS.write(folder / ROLLOUTS_FILE, {"rollouts": typical_and_worst(trials, long, seen)})
    predictor = predictors[MODEL]
    loss = mean_loss(predictor.model, TokenFile(data / "tokens", "val"))
    return with_extra_metrics(
        evaluation,
        {"codec": codec, "loss": round(loss, 6), **metrics},
        settings.metrics,
        model=lambda: predictor.model,
        predictor=lambda: predictor,
        scenes=lambda: [scene.first(SCORED_FRAMES) for scene in scenes],
    )


def _chosen_scenes(dataset: Path, settings: EvaluateSettings) -> list[Scene]:
    """Return the first validation scenes of each type, cut to the frames that are scored."""
    frames = max(SCORED_FRAMES, CONTEXTS[0] + settings.long_horizon)
    scenes = []
    taken = Counter[str]()
    for scene in SceneStore(dataset, "val").read():
        taken[scene.type] += 1
        if taken[scene.type] <= settings.scenes_per_type:
            scenes.append(scene.first(frames))
    return scenes


def _repeats(dataset: Path) -> list[str]:
    count = SCENES.read(dataset / MANIFEST_FILE).get("trained_on_earlier", 0)
    sentence = f"{count:,} validation scene(s) that an earlier run trained on are left out."
    return [sentence] if count else []
