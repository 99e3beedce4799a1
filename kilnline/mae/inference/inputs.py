"""The images that a command was given."""

import sys
from collections.abc import Sequence
from pathlib import Path

from kilnline.core.errors import KilnlineError
from kilnline.mae.sources.rasters import opened
from kilnline.mae.sources.scenes import Scene, find_scenes

OTHER_BANDS = "Give images with the bands that the model was trained on."


def given_scenes(paths: Sequence[Path]) -> list[Scene]:
    """GeoTIFFs, folders and manifests, in order. Files given one by one share a site by folder."""
    scenes = []
    for path in paths:
        if not path.exists():
            raise KilnlineError(f"{path} does not exist. Check the path.")
        for scene in find_scenes(path):
            site = scene.file.parent.resolve() if scene.file == path else path / scene.site
            scenes.append(scene._replace(site=str(site)))
    for what, files in (
        ("a date in the name", [scene.file for scene in scenes if scene.day is None]),
        ("a CRS", [scene.file for scene in scenes if not _has_crs(scene.file)]),
    ):
        if files:
            print(
                f"{len(files)} images, such as {files[0]}, lack {what}; the model works without it",
                file=sys.stderr,
            )
    return scenes


def _has_crs(file: Path) -> bool:
    with opened(file) as raster:
        return bool(raster.crs)
