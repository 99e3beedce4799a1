"""A Prithvi-EO-2.0 folder as it is published: config.json with `pretrained_cfg`, and weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kilnline.config.schema import convert
from kilnline.core.errors import KilnlineError, Wording
from kilnline.core.files import read_json
from kilnline.core.hub import download_model
from kilnline.core.locations import local_path, missing_model, model_location

CONFIG_FILE = "config.json"
_WEIGHTS = ("*.safetensors", "*.pt", "*.pth")


def model_path(name: str, *, weights: bool = True) -> Path:
    """Find a model: a file or a folder, a named run's export, or the Hub's without its code."""
    path = local_path(model_location(name, "mae"))
    if path:
        if not path.exists():
            raise KilnlineError(missing_model(name, "mae"))
        return path
    patterns = ["*.json", *_WEIGHTS] if weights else ["*.json"]
    return download_model(
        name, patterns, Wording(f"{name}, which is no folder here, as a model on the Hub")
    )


def hub_commit(name: str, path: Path) -> str | None:
    """Return the commit of the `path` that `model_path` gave, or None if it is not from the Hub."""
    return None if model_location(name, "mae") else path.name


@dataclass(frozen=True)
class Published:
    folder: Path
    config: dict[str, Any]  # `pretrained_cfg`

    def value(self, key: str, hint: Any) -> Any:
        place = f"{self.folder / CONFIG_FILE}, pretrained_cfg.{key}"
        return convert(hint, self.config.get(key), place)

    def statistics(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Return each band's mean and standard deviation."""
        mean = self.value("mean", tuple[float, ...])
        std = self.value("std", tuple[float, ...])
        if not len(mean) == len(std) == self.value("in_chans", int) or min(std, default=0) <= 0:
            raise KilnlineError(
                f"{self.folder / CONFIG_FILE}: pretrained_cfg needs a mean and a positive std for "
                "each of its in_chans bands. Download it again."
            )
        return mean, std

    def weights(self) -> Path:
        for pattern in _WEIGHTS:
            files = sorted(
                file for file in self.folder.glob(pattern) if not file.name.startswith(".")
            )
            if len(files) == 1:
                return files[0]
            if files:
                raise KilnlineError(f"{self.folder} holds {len(files)} {pattern} files. Keep one.")
        raise KilnlineError(f"{self.folder} holds no .pt or .safetensors file. Download it too.")


def read_published(folder: Path) -> Published | None:
    """Return None for a file, and for a folder that is not laid out as a published model."""
    file = folder / CONFIG_FILE
    if not file.is_file():
        return None
    stored = read_json(file)
    if isinstance(stored, dict) and isinstance(stored.get("pretrained_cfg"), dict):
        return Published(folder, stored["pretrained_cfg"])
    return None
