"""The Python API. These names are public; every other module may change.

As for the commands, the project is the working folder, or the one that KILNLINE_ORIGIN names.
Each function imports what it needs, so that importing this module loads neither torch nor DVC.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kilnline.branches.physics.data.scene import Scene, SceneWarning
from kilnline.branches.physics.sources.jsonl import SceneFile, read_scene, write_frames
from kilnline.core.errors import KilnlineError
from kilnline.core.locations import origin

if TYPE_CHECKING:
    from kilnline.branches.physics.model.predictor import Predictor

__all__ = [
    "KilnlineError",
    "Predictor",
    "Scene",
    "SceneFile",
    "SceneWarning",
    "list_curves",
    "list_runs",
    "load_model",
    "load_predictor",
    "load_tokenizer",
    "read_scene",
    "run",
    "sweep",
    "write_frames",
]


def __getattr__(name: str) -> Any:
    """Import `Predictor`, which needs torch, when it is first used."""
    if name != "Predictor":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from kilnline.branches.physics.model import predictor

    return predictor.Predictor


def run(
    overrides: Mapping[str, Any] | None = None,
    *,
    name: str | None = None,
    seeds: int = 1,
    target: str | None = None,
    force: bool = False,
) -> list[dict[str, Any]]:
    """Do what `kilnline run` does, and return the result as `list_runs` would.

    `overrides` maps dotted keys to values, as in {"text.train.lr": 0.01}.
    """
    from kilnline.runs.command import start

    return list_runs(start(origin(), None, overrides, name, seeds, target, force))


def sweep(
    grid: Mapping[str, Iterable[Any]],
    overrides: Mapping[str, Any] | None = None,
    *,
    name: str | None = None,
    seeds: int = 1,
    target: str | None = None,
    force: bool = False,
) -> list[dict[str, Any]]:
    """Do what `kilnline sweep` does, and return its runs as `list_runs` would.

    `grid` maps dotted keys to the values to try, as in {"text.train.lr": [0.003, 0.01]}.
    """
    from kilnline.runs.command import start

    return list_runs(start(origin(), grid, overrides, name, seeds, target, force))


def list_runs(*names: str) -> list[dict[str, Any]]:
    """Return a flat dict for each branch of each kept run, with its score, costs and params.

    `names` are of runs, sweeps or groups of seeds. Without any, all runs are listed, oldest first.
    """
    from kilnline.compare.flat_records import run_records

    return run_records(origin(), names)


def list_curves(*names: str) -> list[dict[str, Any]]:
    """Return a flat dict for each step that these runs logged. `names` are as for `list_runs`."""
    from kilnline.compare.flat_records import curve_records

    return curve_records(origin(), names)


def load_model(
    name: str, branch: str | None = None, *, device: str = "cpu", trust_remote_code: bool = False
) -> Any:
    """Load a kept run's model as a torch module, ready for inference.

    `name` may be RUN@STEP, and `branch` is needed only if the run has several. `trust_remote_code`
    lets the run's own copy of a plug-in define the model's class, if the project's has changed.
    """
    from kilnline.branches.mae import weights as mae
    from kilnline.core.files import read_json
    from kilnline.engine.devices import pick_device
    from kilnline.lm import models
    from kilnline.runs.trained import find_trained

    folder = find_trained(origin(), name, branch).model
    if read_json(folder / "config.json").get("format") == mae.MODEL.name:
        model = mae.load_model(folder)
    else:
        model = models.load_model(folder, trust_remote_code=trust_remote_code)
    return model.to(pick_device(device, "device"))


def load_tokenizer(name: str, branch: str | None = None) -> Any:
    """Load the tokenizer of a kept run's language model, as transformers' own class."""
    from transformers import PreTrainedTokenizerFast

    from kilnline.runs.trained import find_trained

    folder = find_trained(origin(), name, branch).tokenizer
    if folder is None:
        raise KilnlineError(f"{name} trained no language model, so it has no tokenizer.")
    return PreTrainedTokenizerFast.from_pretrained(folder)


def load_predictor(
    folder: str | Path, device: str | None = None, trust_remote_code: bool = False
) -> "Predictor":
    """Open a physics export. `device` is cpu, cuda or mps; by default cuda if present, or cpu.

    `trust_remote_code` lets the folder's Python files define the model's class.
    """
    from kilnline.branches.physics.model.predictor import load_trained
    from kilnline.branches.physics.model.ranges import RANGES_KEY, USUAL
    from kilnline.export.folder import read_export

    manifest = read_export(Path(folder), "physics")
    predictor = load_trained(Path(folder), Path(folder), device, trust_remote_code)
    predictor.ranges = manifest.get(RANGES_KEY, USUAL)
    return predictor
