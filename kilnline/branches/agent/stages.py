"""The stages of the agent branch."""

from typing import TYPE_CHECKING

from kilnline.core.files import atomic_folder, write_json

if TYPE_CHECKING:
    from kilnline.branches.agent.settings import Settings
    from kilnline.project.stage import Stage


def ingest(stage: "Stage[Settings]") -> None:
    from kilnline.branches.agent.sources.ingest import ingest

    with atomic_folder(stage.paths.dataset) as folder:
        summary = ingest(stage.settings.source, stage.settings.data, stage.runtime, folder)
    print(summary)


def tokenizer(stage: "Stage[Settings]") -> None:
    from kilnline.branches.agent.tokenize import write_tokenizer

    paths = stage.paths
    vocab_size = stage.settings.tokenizer.vocab_size
    has_drills = stage.settings.train.warm_drill_steps > 0
    with atomic_folder(paths.tokenizer) as folder:
        statistics = write_tokenizer(paths.dataset, vocab_size, folder, has_drills=has_drills)
    write_json(paths.tokenizer_statistics, statistics)


def tokenize(stage: "Stage[Settings]") -> None:
    from kilnline.branches.agent.tokenize import write_tokens

    with atomic_folder(stage.paths.tokens) as folder:
        write_tokens(stage.paths.dataset, stage.paths.tokenizer, folder)


def train(stage: "Stage[Settings]") -> None:
    from kilnline.branches.agent.training import train_policy
    from kilnline.project.training import run_training

    run_training(stage, train_policy)


def evaluate(stage: "Stage[Settings]") -> None:
    from kilnline.branches.agent.evaluate import evaluate
    from kilnline.scoring.evaluation import write_evaluation

    paths = stage.paths
    scores = evaluate(paths.dataset, paths.model, stage.settings.evaluate, stage.runtime)
    with atomic_folder(paths.evaluation) as folder:
        write_evaluation(*scores, folder, paths.reports)


def export(stage: "Stage[Settings]") -> None:
    from kilnline.branches.agent.export import export_agent

    with atomic_folder(stage.paths.export) as folder:
        export_agent(folder, stage.paths.data, stage.settings.export)
