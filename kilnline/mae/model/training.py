"""The train stage: run the engine, validating after each epoch."""

import math
from dataclasses import replace

from kilnline.core.files import atomic_folder
from kilnline.core.folders import Folders
from kilnline.core.settings import Runtime
from kilnline.engine.history import params_record, write_history
from kilnline.engine.loop import train
from kilnline.engine.ranks import is_main_rank
from kilnline.engine.schedules import total_steps
from kilnline.mae.data.chips import Chips
from kilnline.mae.model.objective import MaskedObjective
from kilnline.mae.model.weights import build_model, save_model
from kilnline.mae.settings import MaeTrainSettings, ModelSettings

_LEAST_STEPS_BETWEEN_VALIDATIONS = 5


def train_and_save(
    shape: ModelSettings, settings: MaeTrainSettings, runtime: Runtime, folders: Folders
) -> None:
    tokens, checkpoints = folders.tokens, folders.checkpoints(shape, settings)
    model = build_model(shape, Chips(tokens, "train").geometry, settings.seed)
    objective = MaskedObjective(model, tokens, settings)
    steps = total_steps(settings, objective)
    epochs = math.ceil(settings.epochs or steps * settings.batch_size / objective.rows_per_epoch)
    validations = max(settings.validations, min(epochs, steps // _LEAST_STEPS_BETWEEN_VALIDATIONS))
    history = train(objective, replace(settings, validations=validations), runtime, checkpoints)
    if not is_main_rank():
        return
    params = params_record(shape, settings)
    weights = sum(weight.numel() for weight in model.parameters())
    with atomic_folder(folders.output) as folder:
        save_model(model, folder)
        write_history(history, params, weights, folder, folders.reports)
