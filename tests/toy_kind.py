"""A fifth kind in one file: it learns how common each letter is. test_kinds.py installs it."""

import math
from collections import Counter
from dataclasses import asdict, dataclass, field

import numpy as np
from safetensors.numpy import load_file, save_file

from kilnline.config.schema import NoSettings, setting
from kilnline.core.files import atomic_folder, read_json, write_json, write_text
from kilnline.core.formats import Format, write_manifest
from kilnline.engine.cost import Cost
from kilnline.engine.history import History, write_history
from kilnline.engine.settings import TrainSettings
from kilnline.project.branch import Kind, Stages
from kilnline.report.stage import report

LETTERS = "abcdefghijklmnopqrstuvwxyz "


@dataclass(frozen=True)
class ModelSettings:
    smoothing: float = setting(1.0, "added to the count of each letter", above=0)


@dataclass(frozen=True)
class Settings:
    source: str = setting("a banana and a bandana", "the text itself")
    data: NoSettings = field(default_factory=NoSettings)
    tokenizer: NoSettings = field(default_factory=NoSettings)
    tokenize: NoSettings = field(default_factory=NoSettings)
    model: ModelSettings = field(default_factory=ModelSettings)
    train: TrainSettings = field(default_factory=TrainSettings)
    evaluate: NoSettings = field(default_factory=NoSettings)
    export: NoSettings = field(default_factory=NoSettings)

    def modules(self):
        return {}


def ingest(stage):
    *train, held_out = stage.settings.source.split()
    counts = {"train": {"words": len(train)}, "val": {"words": 1}}
    with atomic_folder(stage.paths.dataset) as folder:
        write_json(folder / "words.json", {"train": " ".join(train), "val": held_out})
        described = {"source": "params", "description": "A few words.", "params": {}}
        write_manifest(folder, Format("toy-words", 1), counts=counts, **described)


def tokenizer(stage):
    write_text(stage.paths.tokenizer / "letters.txt", LETTERS)
    write_json(stage.paths.tokenizer_statistics, {"vocab_size": len(LETTERS)})


def tokenize(stage):
    words = read_json(stage.paths.dataset / "words.json")
    tokens = {split: [LETTERS.index(letter) for letter in text] for split, text in words.items()}
    write_json(stage.paths.tokens / "tokens.json", tokens)


def train(stage):
    tokens = read_json(stage.paths.tokens / "tokens.json")["train"]
    counts = [Counter(tokens)[at] + stage.settings.model.smoothing for at in range(len(LETTERS))]
    bits = [-math.log2(count / sum(counts)) for count in counts]
    loss = sum(bits[token] for token in tokens) / len(tokens)
    history = History(
        [{"step": 1, "loss": loss, "learning_rate": 0, "gradient_norm": 0}],
        steps=1,
        tokens=len(tokens),
    )
    with atomic_folder(stage.paths.model) as folder:
        save_file({"bits": np.array(bits, np.float32)}, folder / "model.safetensors")
        params = {"model": asdict(stage.settings.model), "train": asdict(stage.settings.train)}
        write_history(history, params, len(bits), folder, stage.paths.reports)


def evaluate(stage):
    from kilnline.scoring import evaluation as scores

    bits = load_file(stage.paths.model / "model.safetensors")["bits"].tolist()
    held_out = read_json(stage.paths.tokens / "tokens.json")["val"]
    items = [scores.Item(str(at), "all", bits[token]) for at, token in enumerate(held_out)]
    mean = sum(item.value for item in items) / len(items)
    rows = [["model", mean], ["uniform", math.log2(len(LETTERS))]]
    evaluation = scores.Evaluation(
        headline=scores.Headline("bits per letter", mean, lower_is_better=True),
        verdict=f"It takes {mean:.2f} bits a letter.",
        tables=[scores.Table("Scores", ["method", "bits"], rows)],
        charts=[scores.Chart("Letters", "letter", "bits", list(LETTERS), {"model": bits})],
        item_metric="bits",
        items=items,
    )
    with atomic_folder(stage.paths.evaluation) as folder:
        scores.write_evaluation(evaluation, {"bits": mean}, folder, stage.paths.reports)


def export(stage):
    from kilnline.export.folder import copy_files, describe_export

    with atomic_folder(stage.paths.export) as folder:
        copy_files(stage.paths.model, folder)
        describe_export(folder, "toy", stage.paths.data, about="Letters.", usage="...")


KIND = Kind(
    name="toy",
    settings=Settings,
    stages=Stages(ingest, tokenizer, tokenize, train, evaluate, export, report),
    terms={"uniform": "Takes every letter to be as likely as any other."},
    cost=lambda branch, number_bytes: Cost(len(LETTERS), len(LETTERS), row_flops=1e6),
)
