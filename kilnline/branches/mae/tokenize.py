"""The tokenize stage: standardised chips, less held-out ground that an earlier run trained on."""

import sys
from pathlib import Path

import numpy as np

from kilnline.branches.mae.data.bands import read_bands, write_standardised
from kilnline.branches.mae.data.places import unseen_places
from kilnline.core.errors import KilnlineError
from kilnline.scoring.lineage import read_lineage


def write_tokens(dataset: Path, tokenizer: Path, folder: Path) -> None:
    is_unseen = unseen_places(dataset, read_lineage(tokenizer))
    if not is_unseen.any():
        raise KilnlineError(
            f"the model has already been trained on the ground of all {len(is_unseen):,} "
            "validation chips, so they are dropped and none is left to score on. Add new ground to "
            "mae.source. Or give its earlier run's whole source, with that run's mae.data.seed, "
            "validation_share and chip_windows, which hold out the same places."
        )
    if not is_unseen.all():
        print(
            f"{np.count_nonzero(~is_unseen):,} of {len(is_unseen):,} validation chips dropped, "
            "since an earlier run trained on their ground",
            file=sys.stderr,
        )
    write_standardised(dataset, read_bands(tokenizer), folder, is_unseen)
