"""Whether `kilnline score` was given a MAE. A run may hold a model of each branch."""

from pathlib import Path

from kilnline.branches.mae.data.published import CONFIG_FILE, read_published
from kilnline.branches.mae.sources.reach import lists_images
from kilnline.core.files import read_json, walk_files
from kilnline.core.locations import local_path, model_location

_IMAGE_SUFFIXES = (".tif", ".tiff", ".jp2", ".npz")


def is_mae(name: str, source: str) -> bool:
    """A folder's own files tell. For a Hub name, or a run of several branches, the source does."""
    folder = local_path(model_location(name, "mae"))
    if folder and not (folder / CONFIG_FILE).is_file():
        return False
    if folder and not _has_other_models(name, folder):
        stored = read_json(folder / CONFIG_FILE)
        is_ours = isinstance(stored, dict) and stored.get("format") == "kilnline-mae-model"
        return is_ours or read_published(folder) is not None
    path = local_path(source)
    if path is None:
        return False
    if any(file.suffix.lower() in _IMAGE_SUFFIXES for file in walk_files(path)):
        return True
    return lists_images(source)


def _has_other_models(name: str, folder: Path) -> bool:
    for branch in ("text", "physics"):
        other = local_path(model_location(name, branch))
        if other and other != folder and other.is_dir():
            return True
    return False
