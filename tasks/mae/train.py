"""Standardised chips -> model."""

from kilnline.mae.model.training import train_and_save
from kilnline.mae.settings import Settings
from kilnline.project.stage import Stage


def run(stage: Stage[Settings]) -> None:
    shape, settings, paths = stage.settings.model, stage.settings.train, stage.paths
    train_and_save(
        shape,
        settings,
        stage.runtime,
        tokens=paths.tokens,
        checkpoints=stage.checkpoint_folder(shape, settings),
        output=paths.model,
        reports=paths.reports,
    )
