"""Warm start and REINFORCE -> the policies before and after."""

from kilnline.agent.model.training import Folders, train_policy
from kilnline.agent.settings import Settings
from kilnline.project.stage import Stage


def run(stage: Stage[Settings]) -> None:
    paths = stage.paths
    folders = Folders(
        paths.tokenizer, paths.tokens, paths.model, paths.reports, stage.checkpoint_folder
    )
    train_policy(stage.settings.model, stage.settings.train, stage.runtime, folders)
