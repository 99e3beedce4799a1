"""The physics kind: a language model that learns how bodies move from scenes written as text."""

from kilnline.branches import language
from kilnline.branches.physics import stages
from kilnline.branches.physics.settings import Settings
from kilnline.core.locations import HubDataset
from kilnline.project.branch import Kind, Stages
from kilnline.report.stage import report

_TERMS = {
    "error over the best baseline's": "How far the predicted bodies are from the true ones, "
    "divided by the same distance for the best baseline. Below 1, the model wins.",
    "error in pixels": "How far the predicted bodies are from the true ones. A baseline is "
    "exact on these scenes, so no ratio to it is defined.",
    "untrained": "The same model with random weights, which shows what the codec does alone.",
    "copy": "Nothing moves.",
    "linear": "Every body keeps its velocity.",
    "ballistic": "Falling bodies keep falling until they reach the floor, and the others keep "
    "their velocity.",
    "pymunk": "No baseline, but the limit: the simulator that made the scenes, restarted from "
    "the frames that the model is given.",
}


def _hub_files(dataset: HubDataset, name: str, settings: Settings) -> dict[str, str]:
    from kilnline.branches.physics.sources.remote import hub_files

    return hub_files(dataset)


KIND = Kind(
    name="physics",
    settings=Settings,
    stages=Stages(
        stages.ingest,
        stages.tokenizer,
        stages.tokenize,
        stages.train,
        stages.evaluate,
        stages.export,
        report,
    ),
    terms=_TERMS,
    borrowed={"ingest": ("model.checkpoint",), "tokenizer": ("model.checkpoint",)},
    check_params=language.check_params,
    check_start=language.check_start,
    cost=language.expected_cost,
    sized_for=language.sized_for,  # the codec fixes the vocabulary and the length of a row
    hub_files=_hub_files,
)
