"""The stages of the physics branch."""

from functools import partial
from typing import TYPE_CHECKING

from kilnline.core.files import atomic_folder, write_json

if TYPE_CHECKING:
    from kilnline.branches.physics.settings import Settings
    from kilnline.project.stage import Stage


def ingest(stage: "Stage[Settings]") -> None:
    from kilnline.branches.physics.model.trained import trained_by_checkpoint
    from kilnline.branches.physics.sources.ingest import ingest
    from kilnline.shards.cache import open_shards

    settings = stage.settings
    earlier = trained_by_checkpoint(settings.model.checkpoint)
    with (
        open_shards(**stage.shard_options("ingest")) as shards,
        atomic_folder(stage.paths.dataset) as folder,
    ):
        ingest(settings.source, settings.data, shards, folder, earlier.motion_ids)
        if settings.model.checkpoint:
            earlier.save(folder)


def tokenizer(stage: "Stage[Settings]") -> None:
    from kilnline.branches.physics.codecs.corpora import corpus_of
    from kilnline.branches.physics.model.start import checkpoint_tokenizer

    paths = stage.paths
    settings = stage.settings.tokenizer
    checkpoint = stage.settings.model.checkpoint
    given = checkpoint_tokenizer(checkpoint, settings.codec) if checkpoint else None
    write = corpus_of(settings.codec).write_tokenizer
    with atomic_folder(paths.tokenizer) as folder:
        statistics = write(paths.dataset, settings, stage.runtime, folder, given)
    write_json(paths.tokenizer_statistics, statistics)


def tokenize(stage: "Stage[Settings]") -> None:
    from kilnline.branches.physics.codecs.corpora import corpus_of
    from kilnline.branches.physics.codecs.registry import stored_codec
    from kilnline.shards.cache import open_shards

    paths = stage.paths
    block_size = stage.settings.tokenize.block_size
    write = corpus_of(stored_codec(paths.tokenizer)).write_tokens
    with (
        open_shards(**stage.shard_options("tokenize")) as shards,
        atomic_folder(paths.tokens) as folder,
    ):
        counts = write(paths.dataset, paths.tokenizer, block_size, shards, folder)
    print(f"{counts['tokens']:,} training tokens in {counts['documents']:,} examples")


def train(stage: "Stage[Settings]") -> None:
    from kilnline.branches.physics.model.initial import initial_model
    from kilnline.lm.training import train_and_save
    from kilnline.project.training import run_training

    build = partial(initial_model, codec_folder=stage.paths.tokenizer)
    run_training(stage, partial(train_and_save, build, branch="physics"))


def evaluate(stage: "Stage[Settings]") -> None:
    from kilnline.branches.physics.scoring.evaluate import evaluate
    from kilnline.scoring.evaluation import write_evaluation

    paths = stage.paths
    with atomic_folder(paths.evaluation) as folder:
        scores = evaluate(paths.data, stage.settings.evaluate, stage.runtime.device, folder)
        write_evaluation(*scores, folder, paths.reports)


def export(stage: "Stage[Settings]") -> None:
    from kilnline.branches.physics.model.export import export_physics

    with atomic_folder(stage.paths.export) as folder:
        export_physics(folder, stage.paths.data, stage.settings.export)
