"""From a model's name to its files: a folder, a named run's export, or a download."""

from pathlib import Path
from typing import NamedTuple

from kilnline.core.errors import KilnlineError, Wording
from kilnline.core.hub import download_model
from kilnline.core.locations import (
    ADAPTER_CONFIG,
    adapter_advice,
    local_path,
    missing_model,
    model_location,
)

# No pickles and no code.
_HUB_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]
_HUB_WEIGHTS = ("model*.safetensors",)


class Found(NamedTuple):
    folder: Path
    commit: str | None  # if it came from the Hub


def find_model(
    name: str, branch: str, key: str, *, weights: tuple[str, ...] = _HUB_WEIGHTS
) -> Found:
    """Return a model's folder. `model_location` says what each kind of name stands for.

    `key` is where the name was given. `weights` are patterns for the large files to download, of
    which there must be one.
    """
    folder = local_path(model_location(name, branch))
    if folder:
        _refuse_adapter(name, folder, key)
        if not (folder / "config.json").is_file():
            raise KilnlineError(f"{key}: {missing_model(name, branch)}")
        return Found(folder, None)
    wanted = [*_HUB_SMALL_FILES, *weights]
    folder = download_model(name, wanted, Wording(f"{key}: no folder, so {name} on the Hub"))
    _refuse_adapter(name, folder, key)
    has_weights = not weights or any(any(folder.glob(pattern)) for pattern in weights)
    if not (has_weights and (folder / "config.json").is_file()):
        raise KilnlineError(
            f"{key}: {name} has no config.json, or no safetensors weights, and pickles are not "
            "loaded. Choose another model, or save this one to a folder with transformers."
        )
    return Found(folder, folder.name)


def _refuse_adapter(name: str, folder: Path, key: str) -> None:
    """Even beside a config.json, transformers would load the adapter, and save nothing else."""
    if (folder / ADAPTER_CONFIG).is_file():
        raise KilnlineError(f"{key}: {adapter_advice(name, folder)}")
