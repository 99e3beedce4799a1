"""The text kind: a language model on documents and conversations."""

import math
from typing import Any

from kilnline.branches import language
from kilnline.branches.text import stages
from kilnline.branches.text.settings import Settings
from kilnline.core.locations import HubDataset
from kilnline.project.branch import Branch, Budget, Kind, Stages
from kilnline.project.layout import Layout
from kilnline.report.stage import report

_TERMS = {
    "bits per byte": "The size to which the model could compress text that it never saw, where "
    "8 is no compression. Unlike loss, it compares models with different tokenizers.",
    "starting model": "The checkpoint before this run trained it.",
    "4-gram": "Guesses each token from the three before it, by counting what followed them in "
    "the training text. It takes seconds to fit, and a small network can lose to it.",
    "unigram": "Guesses each token by how common it is in the training text, with no context.",
    "xz": "The xz compressor, after it has read up to 8 MB of the training text.",
}


def _sized_for(branch: Branch[Settings], budget: Budget) -> dict[str, Any]:
    """Size the rows, the batch and the vocabulary too, beside the model."""
    size = language.best_size(branch, budget)
    if size is None:
        return {}
    settings = branch.settings
    block_size = size.block
    if branch.is_chosen("tokenize.block_size"):
        block_size = settings.tokenize.block_size
    micro_batches = budget.ranks * settings.train.accumulation
    rows = micro_batches * math.ceil(size.batch_tokens / block_size / micro_batches)
    values = language.sized_for(branch, budget)
    values |= {"tokenize.block_size": block_size, "train.batch_size": rows}
    if not settings.tokenizer.file:
        values["tokenizer.vocab_size"] = size.vocab_size
    return values


def _corpus_tokens(paths: Layout) -> int:
    from kilnline.tokens.packed import TokenFile

    return len(TokenFile(paths.tokens, "train").tokens)


def _hub_files(dataset: HubDataset, name: str, settings: Settings) -> dict[str, str]:
    from kilnline.branches.text.sources.remote import hub_files

    return hub_files(dataset, name, settings)


KIND = Kind(
    name="text",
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
    borrowed={
        "tokenizer": ("model.checkpoint",),
        "train": ("mixture",),
        "evaluate": ("model.checkpoint",),
    },
    check_params=language.check_params,
    check_start=language.check_start,
    cost=language.expected_cost,
    sized_for=_sized_for,
    corpus_tokens=_corpus_tokens,
    hub_files=_hub_files,
)
