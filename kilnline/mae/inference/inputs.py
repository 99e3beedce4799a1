"""The images that a command was given."""

import sys
from collections.abc import Sequence
from pathlib import Path

from kilnline.core.errors import KilnlineError
from kilnline.mae.sources.rasters import opened
from kilnline.mae.sources.scenes import Scene, find_scenes

OTHER_BANDS = "Give images with the bands that the model was trained on."


def given_scenes(paths: Sequence[Path]) -> list[Scene]:
    """GeoTIFFs, folders and manifests, in order."""
    found = []
    for path in paths:
        if not path.exists():
            raise KilnlineError(f"{path} does not exist. Check the path.")
        found += [(path, scene) for scene in find_scenes(path)]
    listed = {
        scene.file.resolve(): scene._replace(site=f"{path}: {scene.site}")
        for path, scene in found
        if scene.file != path
    }
    sites = {scene.file.parent.resolve(): scene.site for scene in listed.values()}
    scenes = []
    for _, scene in found:
        # A file given by itself belongs to the site of the other images in its folder.
        folder = scene.file.parent.resolve()
        alone = scene._replace(site=sites.get(folder, str(folder)))
        scenes.append(listed.get(scene.file.resolve(), alone))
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
