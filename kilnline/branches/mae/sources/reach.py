"""The folders outside `mae.source` whose images the ingest stage may read.

A manifest may list images anywhere, and a single image has its masks and other bands beside it.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from kilnline.branches.mae.sources.manifests import MANIFEST_SUFFIXES, listed_names
from kilnline.core.errors import KilnlineError
from kilnline.core.locations import local_path

# Images, and the files in which GDAL finds their tags, masks and grids.
ENDINGS = (".tif", ".tiff", ".jp2", ".xml", ".msk", ".tfw")


def further_folders(source: str, manifest: str | None) -> list[str]:
    """Spelt as `source` is, so that they are the same in every clone."""
    path = local_path(source)
    if path is None or not path.exists():
        return []
    folder = os.path.dirname(source) if path.is_file() else source
    if path.is_file() and source.lower().endswith(ENDINGS):
        return [_scene_folder(folder)]
    if path.is_file() and path.suffix.lower() in MANIFEST_SUFFIXES:
        manifest = source
    elif path.is_dir() and manifest is None:
        tables = (name for name in sorted(os.listdir(path)) if not name.startswith("."))
        table = next((name for name in tables if name.lower().endswith(MANIFEST_SUFFIXES)), None)
        manifest = table and os.path.join(source, table)
    if not manifest:
        return []
    found = set()
    with suppress(KilnlineError, OSError):  # the ingest stage says what is wrong with it
        found = set(_listed_folders(manifest, folder))
    return sorted(name for name in found if path.is_file() or not _lies_in(name, source))


def _listed_folders(manifest: str, source: str) -> Iterator[str]:
    """A row's path starts at the source, or else at the manifest's folder."""
    names = listed_names(local_path(manifest) or Path())
    an_image_by_folder = {os.path.dirname(name): name for name in names}
    for folder, image in an_image_by_folder.items():
        starts = (source, os.path.dirname(manifest))
        fitting = [start for start in starts if _exists(os.path.join(start, image))]
        for start in fitting[:1] or starts:
            yield _scene_folder(os.path.join(start, folder))


def _scene_folder(folder: str) -> str:
    """Sentinel-2 keeps one scene's bands in the folders R10m, R20m and R60m."""
    path = Path(folder)
    return str(path.parent if path.name in ("R10m", "R20m", "R60m") else path)


def _exists(location: str) -> bool:
    return os.path.exists(local_path(location) or "")


def _lies_in(folder: str, source: str) -> bool:
    inner, outer = (os.path.abspath(local_path(name) or "") for name in (folder, source))
    return Path(inner).is_relative_to(outer)
