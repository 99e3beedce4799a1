"""Token files -> model."""

from kilnline.lm.models import build_model
from kilnline.lm.training import train_and_save
from kilnline.project.stage import Stage
from kilnline.text.settings import Settings


def run(stage: Stage[Settings]) -> None:
    shape, settings = stage.settings.model, stage.settings.train
    train_and_save(build_model, shape, settings, stage.runtime, stage.train_folders)
