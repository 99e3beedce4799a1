"""Which files of a Hub data set the ingest stage reads."""

from kilnline.branches.text.data.settings import DataStages
from kilnline.core.hub import split_files
from kilnline.core.locations import HubDataset


def hub_files(dataset: HubDataset, name: str, settings: DataStages) -> dict[str, str]:
    """`name` is the source as params spell it, or one corpus of a mixture."""
    data = settings.data
    if not isinstance(settings.source, str):
        corpus = next(corpus for corpus in settings.source if corpus.path == name)
        data = corpus.settings(data)
    splits = {"text.source": "train"}
    if data.hub_validation_split and not data.validation:
        splits["text.data.hub_validation_split"] = data.hub_validation_split
    files: dict[str, str] = {}
    for key, split in splits.items():
        files |= split_files(dataset, split, data.hub_config, ("text.data.hub_config", key))
    return files
