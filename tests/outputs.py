"""The stage outputs that an export and a report read, without running a pipeline."""

from dataclasses import replace

from kilnline.core.formats import Format, write_manifest
from kilnline.engine.history import History, write_history
from kilnline.scoring.evaluation import Chart, Evaluation, Headline, Table, write_evaluation

EVALUATION = Evaluation(
    headline=Headline("error", 1.5, lower_is_better=True),
    verdict="The model beats the baseline.",
    tables=[Table("Scores", ["method", "error"], [["model", 1.5], ["baseline", 3.0]])],
    charts=[Chart("Error", "frame", "pixels", [1, 2, 3], {"model": [0.5, 1.0, 1.5]})],
    item_metric="error",
    items=[],
)


def write_outputs(data, text="made for a test", logged=None, **evaluation):
    """All but the weights and tokens. `text` goes wherever a user's words can."""
    for name in ("dataset", "tokenizer", "tokens", "model", "evaluation", "export"):
        (data / name).mkdir(parents=True, exist_ok=True)
    write_manifest(
        data / "dataset",
        Format("test", 1),
        source=text,
        description=text,
        params={"field": text},
        counts={"train": {text: 3}, "val": {text: 2, "unseen": 1}},
    )
    logged = {"learning_rate": 0.01, "gradient_norm": 1.0, **(logged or {})}
    train = [{"step": step, "loss": 4 / step, **logged} for step in range(1, 41)]
    history = History(train, [{"step": 40, "loss": 0.2}], steps=40, tokens=800)
    write_history(history, {"train": {"lr": 0.01}}, 1000, data / "model", data / "reports")
    write_evaluation(replace(EVALUATION, **evaluation), {}, data / "evaluation", data / "reports")
