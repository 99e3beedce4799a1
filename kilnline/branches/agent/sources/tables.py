"""The rows of a file or a Hub data set."""

from collections.abc import Sequence
from pathlib import Path

from kilnline.branches.agent.data.settings import DataSettings
from kilnline.core.hub import pin
from kilnline.core.locations import hub_dataset, local_path
from kilnline.core.row_files import Rows, file_rows, hub_rows


def open_rows(location: str, settings: DataSettings, columns: Sequence[str]) -> tuple[str, Rows]:
    """Return where the rows come from, in words, and the rows. A table must have these columns."""
    dataset = hub_dataset(location)
    if dataset is None:
        return location, file_rows(local_path(location) or Path(), location, columns)
    dataset = pin(dataset)
    keys = ("agent.data.hub_config", "agent.data.hub_split")
    rows = hub_rows(dataset, settings.hub_split, settings.hub_config, keys, columns)
    return f"the Hub data set {dataset.name} at commit {dataset.revision}", rows
