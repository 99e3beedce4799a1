"""Which files of a Hub data set the ingest stage reads."""

from kilnline.branches.text.data.settings import DataSettings, DataStages
from kilnline.core.hub_datasets import read_layout, split_files
from kilnline.core.locations import HubDataset
from kilnline.core.splits import named_split

CONFIG_KEY = "text.data.hub_config"


def hub_files(dataset: HubDataset, name: str, settings: DataStages) -> dict[str, str]:
    """`name` is the source as params spell it, or one corpus of a mixture."""
    data = settings.data
    if not isinstance(settings.source, str):
        corpus = next(corpus for corpus in settings.source if corpus.path == name)
        data = corpus.settings(data)
    files: dict[str, str] = {}
    for key, split in hub_splits(dataset, data).items():
        files |= split_files(dataset, split, data.hub_config, (CONFIG_KEY, key))
    return files


def hub_splits(dataset: HubDataset, settings: DataSettings) -> dict[str, str]:
    """Return the split to train on and any to validate on, each under the param that chooses it.

    As with files on disk, a split that is named as validation data is used for that.
    """
    splits = {"text.source": "train"}
    if settings.validation:
        return splits
    validation = settings.hub_validation_split
    if validation is None and settings.split_names:
        names = read_layout(dataset, settings.hub_config, CONFIG_KEY).patterns
        validation = next((name for name in names if named_split([name]) == "val"), None)
    if validation:
        splits["text.data.hub_validation_split"] = validation
    return splits
