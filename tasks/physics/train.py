"""Token files -> model."""

from kilnline.lm.training import train_and_save
from kilnline.physics.model.initial import initial_model
from kilnline.physics.settings import Settings
from kilnline.project.stage import Stage
from kilnline.tokens.bpe import load_tokenizer
from kilnline.tokens.packed import TokenFile


def run(stage: Stage[Settings]) -> None:
    shape, settings, paths = stage.settings.model, stage.settings.train, stage.paths
    block_size = TokenFile(paths.tokens, "train").block_size
    train_and_save(
        initial_model(shape, load_tokenizer(paths.tokenizer), block_size, settings.seed),
        shape,
        settings,
        stage.runtime,
        tokens=paths.tokens,
        checkpoints=stage.checkpoint_folder(shape, settings),
        output=paths.model,
        reports=paths.reports,
    )
