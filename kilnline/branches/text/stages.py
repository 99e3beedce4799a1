"""The stages of the text branch."""

from functools import partial
from typing import TYPE_CHECKING

from kilnline.core.files import atomic_folder, write_json

if TYPE_CHECKING:
    from kilnline.branches.text.settings import Settings
    from kilnline.project.stage import Stage


def ingest(stage: "Stage[Settings]") -> None:
    from kilnline.branches.text.sources.ingest import ingest
    from kilnline.shards.cache import open_shards

    with (
        open_shards(**stage.shard_options("ingest")) as shards,
        atomic_folder(stage.paths.dataset) as folder,
    ):
        counts = ingest(stage.settings.source, stage.settings.data, shards, folder)
    print(f"{counts['train']:,} training and {counts['val']:,} validation documents")


def tokenizer(stage: "Stage[Settings]") -> None:
    from kilnline.branches.text.tokenize import write_tokenizer

    paths = stage.paths
    checkpoint = stage.settings.model.checkpoint
    with atomic_folder(paths.tokenizer) as folder:
        statistics = write_tokenizer(paths.dataset, stage.settings.tokenizer, folder, checkpoint)
    write_json(paths.tokenizer_statistics, statistics)


def tokenize(stage: "Stage[Settings]") -> None:
    from kilnline.branches.text.tokenize import write_tokens
    from kilnline.shards.cache import open_shards

    paths = stage.paths
    block_size = stage.settings.tokenize.block_size
    with (
        open_shards(**stage.shard_options("tokenize")) as shards,
        atomic_folder(paths.tokens) as folder,
    ):
        tokens = write_tokens(paths.dataset, paths.tokenizer, block_size, shards, folder)
    print(f"{tokens:,} training tokens")


def train(stage: "Stage[Settings]") -> None:
    from kilnline.lm.models import build_model
    from kilnline.lm.training import train_and_save
    from kilnline.project.training import run_training

    weights = dict(stage.settings.mixture)
    run_training(stage, partial(train_and_save, build_model, branch="text", mixture=weights))


def evaluate(stage: "Stage[Settings]") -> None:
    from kilnline.branches.text.evaluate import evaluate
    from kilnline.engine.devices import pick_device
    from kilnline.scoring.evaluation import write_evaluation

    paths = stage.paths
    device = pick_device(stage.runtime.device)
    scores = evaluate(paths.data, stage.settings.evaluate, device, shown=stage.runtime.progress)
    with atomic_folder(paths.evaluation) as folder:
        write_evaluation(*scores, folder, paths.reports)


def export(stage: "Stage[Settings]") -> None:
    from kilnline.branches.text.export import export_text

    with atomic_folder(stage.paths.export) as folder:
        export_text(folder, stage.paths.data, stage.settings.export)
