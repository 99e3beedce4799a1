"""The Python API. These names are public; every other module may change."""

from pathlib import Path

from kilnline.branches.physics.data.scene import Scene
from kilnline.branches.physics.model.predictor import Predictor, SceneWarning, load_trained
from kilnline.branches.physics.model.ranges import RANGES_KEY, USUAL
from kilnline.branches.physics.sources.jsonl import SceneFile, read_scene, write_frames
from kilnline.core.errors import KilnlineError
from kilnline.export.folder import read_export

__all__ = [
    "KilnlineError",
    "Predictor",
    "Scene",
    "SceneFile",
    "SceneWarning",
    "load_predictor",
    "read_scene",
    "write_frames",
]


def load_predictor(
    folder: str | Path, device: str | None = None, trust_remote_code: bool = False
) -> Predictor:
    """Open a physics export. `device` is cpu, cuda or mps; by default the best one present.

    `trust_remote_code` lets the folder's Python files define the model's class.
    """
    manifest = read_export(Path(folder), "physics")
    predictor = load_trained(Path(folder), Path(folder), device, trust_remote_code)
    predictor.ranges = manifest.get(RANGES_KEY, USUAL)
    return predictor
