"""Model -> validation loss and rollout scores."""

from collections import Counter

from kilnline.core.files import atomic_folder
from kilnline.engine.devices import pick_device
from kilnline.lm.models import load_model
from kilnline.lm.objective import mean_loss
from kilnline.lm.training import trained_with
from kilnline.physics.data.store import SceneStore
from kilnline.physics.encoding.codec import Codec
from kilnline.physics.model.initial import initial_model
from kilnline.physics.scoring.examples import ROLLOUTS, ROLLOUTS_FILE, typical_and_worst
from kilnline.physics.scoring.predictor import Predictor
from kilnline.physics.scoring.scores import MODEL, summarise
from kilnline.physics.scoring.trials import run_trials
from kilnline.physics.settings import SCORED_FRAMES, Settings
from kilnline.project.stage import Stage
from kilnline.scoring.evaluation import write_evaluation
from kilnline.tokens.bpe import load_tokenizer
from kilnline.tokens.packed import TokenFile


def run(stage: Stage[Settings]) -> None:
    paths, device = stage.paths, pick_device(stage.runtime.device)
    tokenizer, codec = load_tokenizer(paths.tokenizer), Codec.load(paths.tokenizer)
    val_tokens = TokenFile(paths.tokens, "val")
    shape, training = trained_with(paths.model)
    models = {
        MODEL: load_model(paths.model).to(device),
        "untrained": initial_model(shape, tokenizer, val_tokens.block_size, training["seed"]).to(
            device
        ),
    }
    scenes, taken = [], Counter[str]()
    for scene in SceneStore(paths.dataset, "val").read():
        taken[scene.type] += 1
        if taken[scene.type] <= stage.settings.evaluate.scenes_per_type:
            scenes.append(scene.first(SCORED_FRAMES))
    predictors = {name: Predictor(model, tokenizer, codec) for name, model in models.items()}
    trials, trained_types = (
        run_trials(scenes, predictors),
        SceneStore(paths.dataset, "train").counts,
    )
    evaluation, metrics = summarise(trials, trained_types)
    metrics = {"loss": round(mean_loss(models[MODEL], val_tokens), 6), **metrics}
    with atomic_folder(paths.evaluation) as folder:
        write_evaluation(evaluation, metrics, folder, paths.reports)
        ROLLOUTS.write(
            folder / ROLLOUTS_FILE, {"rollouts": typical_and_worst(trials, trained_types)}
        )
