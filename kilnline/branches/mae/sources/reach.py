"""What the ingest stage reads beyond the files of `mae.source`, for its fingerprint.

A manifest may list images anywhere, and a single image has its masks and other bands beside it.
"""

import os
from collections.abc import Iterator
from pathlib import Path

from kilnline.branches.mae.sources.manifests import (
    MANIFEST_SUFFIXES,
    listed_paths,
    listed_urls,
    unsigned_rows,
)
from kilnline.core.errors import KilnlineError
from kilnline.core.locations import local_path

# Images, their metadata, and the files in which GDAL finds their tags, masks and grids.
ENDINGS = (".tif", ".tiff", ".jp2", ".xml", "_l2a.json", ".msk", ".tfw")


def further_folders(source: str, manifest: str | None) -> list[str]:
    """Return the folders outside the source from which images may be read.

    They are relative if `source` is, so that they are the same in every clone.
    """
    path = local_path(source)
    if path is None or not path.exists():
        return []
    folder = os.path.dirname(source) if path.is_file() else source
    if path.is_file() and source.lower().endswith(ENDINGS):
        return [_scene_folder(folder)]
    manifest = _manifest_of(source, manifest)
    if manifest is None:
        return []
    try:
        folders = set(_listed_folders(manifest, folder))
    except (KilnlineError, OSError):  # the ingest stage says what is wrong with the table
        return []
    return sorted(name for name in folders if path.is_file() or not _lies_in(name, source))


def urls_in_manifest(
    source: str, manifest: str | None
) -> tuple[str, dict[str, str], list[dict[str, str]]] | None:
    """Return the manifest, its signed URLs by address, and its unsigned rows; None without URLs."""
    try:
        manifest = _manifest_of(source, manifest)
        file = local_path(manifest)
        if manifest is None or file is None:
            return None
        urls = {str(url): url.signed for url in listed_urls(file)}
        return (manifest, urls, unsigned_rows(file)) if urls else None
    except (KilnlineError, OSError):  # the ingest stage says what is wrong with the table
        return None


def lists_images(source: str) -> bool:
    """Whether the source is, or holds, a manifest that lists rasters."""
    try:
        file = local_path(_manifest_of(source, None))
        rows = unsigned_rows(file) if file else []
    except (KilnlineError, OSError):
        return False
    return any(row["path"].lower().endswith(ENDINGS) for row in rows)


def _manifest_of(source: str, manifest: str | None) -> str | None:
    """Return the local table that the params name, or else the one at the top of the source."""
    path = local_path(source)
    if path and path.is_file() and path.suffix.lower() in MANIFEST_SUFFIXES:
        return source
    if manifest is None and path and path.is_dir():
        for name in sorted(os.listdir(path)):
            if name.lower().endswith(MANIFEST_SUFFIXES) and not name.startswith("."):
                return os.path.join(source, name)
    return manifest


def _listed_folders(manifest: str, source: str) -> Iterator[str]:
    """Yield the folder of each row's path, which starts at the source or beside the manifest."""
    names = listed_paths(local_path(manifest) or Path())
    examples = {os.path.dirname(name): name for name in names}
    starts = [source, os.path.dirname(manifest)]
    for folder, example in examples.items():
        fitting = [start for start in starts if _exists(os.path.join(start, example))]
        for start in fitting[:1] or starts:
            yield _scene_folder(os.path.join(start, folder))


def _scene_folder(folder: str) -> str:
    """Sentinel-2 keeps one scene's bands in the folders R10m, R20m and R60m."""
    path = Path(folder)
    return str(path.parent if path.name in ("R10m", "R20m", "R60m") else path)


def _exists(location: str) -> bool:
    return os.path.exists(local_path(location) or "")


def _lies_in(folder: str, source: str) -> bool:
    inner = os.path.abspath(local_path(folder) or "")
    outer = os.path.abspath(local_path(source) or "")
    return Path(inner).is_relative_to(outer)
