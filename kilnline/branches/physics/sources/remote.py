"""Which files of a Hub data set the ingest stage reads."""

import re

from kilnline.core.errors import KilnlineError
from kilnline.core.hub import dataset_files
from kilnline.core.locations import HubDataset


def hub_files(dataset: HubDataset) -> dict[str, str]:
    """Return the archives of both splits, with their hashes."""
    archives = {
        name: digest
        for name, digest in dataset_files(dataset).items()
        if re.fullmatch(r"(train|val)/[^/]+\.tar\.gz", name)
    }
    if not archives:
        raise KilnlineError(
            f"hf://{dataset.name} has no archive such as train/TYPE.tar.gz. Check physics.source."
        )
    return archives
