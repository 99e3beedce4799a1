"""The stages of the mae branch."""

from typing import TYPE_CHECKING

from kilnline.core.files import atomic_folder, write_json

if TYPE_CHECKING:
    from kilnline.branches.mae.settings import Settings
    from kilnline.project.stage import Stage


def ingest(stage: "Stage[Settings]") -> None:
    from kilnline.branches.mae.sources.ingest import ingest

    with atomic_folder(stage.paths.dataset) as folder:
        found = ingest(stage.settings.source, stage.settings.data, folder)
    kind = "synthetic chips" if found["synthetic"] else "chips"
    print(f"{found['train']:,} training and {found['val']:,} validation {kind}")
    for reason, count in found["left_out"].items():
        print(f"left out: {count:,} {reason}")


def tokenizer(stage: "Stage[Settings]") -> None:
    from kilnline.branches.mae.data.bands import write_bands

    start = stage.settings.model.checkpoint
    with atomic_folder(stage.paths.tokenizer) as folder:
        statistics = write_bands(stage.paths.dataset, stage.settings.tokenizer, folder, start)
    write_json(stage.paths.tokenizer_statistics, statistics)


def tokenize(stage: "Stage[Settings]") -> None:
    from kilnline.branches.mae.tokenize import write_tokens

    with atomic_folder(stage.paths.tokens) as folder:
        write_tokens(stage.paths.dataset, stage.paths.tokenizer, folder)


def train(stage: "Stage[Settings]") -> None:
    from kilnline.branches.mae.training import train_and_save
    from kilnline.project.training import run_training

    run_training(stage, train_and_save)


def evaluate(stage: "Stage[Settings]") -> None:
    from kilnline.branches.mae.evaluate import evaluate
    from kilnline.branches.mae.weights import load_model
    from kilnline.engine.devices import pick_device
    from kilnline.scoring.evaluation import write_evaluation

    paths = stage.paths
    model = load_model(paths.model).to(pick_device(stage.runtime.device))
    with atomic_folder(paths.evaluation) as folder:
        scores = evaluate(model, paths.data, stage.settings.evaluate, folder)
        write_evaluation(*scores, folder, paths.reports)


def export(stage: "Stage[Settings]") -> None:
    from kilnline.branches.mae.export import export_mae

    with atomic_folder(stage.paths.export) as folder:
        export_mae(folder, stage.paths.data, stage.settings.export)
