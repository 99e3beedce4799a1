"""Finding images, with their dates, sites and cloud masks."""

import os
import re
import sys
import unicodedata
from collections.abc import Iterable
from datetime import date
from pathlib import Path
from typing import NamedTuple

from kilnline.branches.mae.sources.dates import date_in_name, date_of_file, folders_below
from kilnline.branches.mae.sources.manifests import (
    MANIFEST_SUFFIXES,
    Row,
    manifest_in,
    read_manifest,
)
from kilnline.branches.mae.sources.masks import MASK_FOLDERS, is_mask, match_masks
from kilnline.branches.mae.sources.products import (
    RESOLUTION_FOLDER,
    Scene,
    gather_scenes,
    is_auxiliary,
    scene_folder,
)
from kilnline.branches.mae.sources.rasters import JPEG_2000, TIFF_SUFFIXES
from kilnline.branches.mae.sources.urls import RasterFile, Url
from kilnline.core.errors import KilnlineError, listed
from kilnline.core.files import is_clutter, list_files

FILLED_FOLDER = "filled_pixels"  # `reconstruct` marks its estimates there
_UNNAMED_SITE = "images"


class Acquisition(NamedTuple):
    """An image as it was found, before any of its bands is chosen."""

    site: str
    file: Path  # for a scene of several files or for a URL, a name that stands for it
    day: date | None
    mask: RasterFile | None
    scene: Scene | None = None
    url: Url | None = None  # of an image that is one file on a server

    def rasters(self) -> list[RasterFile]:
        """Return the files or URLs that hold its bands."""
        if self.scene:
            return [file for _, file in self.scene.bands]
        return [self.url or self.file]

    def local_files(self) -> list[Path]:
        """Return every file on disk that reading it may open."""
        metadata = self.scene.metadata if self.scene else None
        return [file for file in (*self.rasters(), self.mask, metadata) if isinstance(file, Path)]


def find_acquisitions(source: Path, manifest: Path | None = None) -> list[Acquisition]:
    """Return the images of a manifest, a folder or a single file, by site and then by date."""
    if source.suffix.lower() in MANIFEST_SUFFIXES and source.is_file():
        manifest = source
        source = source.parent
    manifest = manifest or manifest_in(source)
    if manifest:
        acquisitions = _in_manifest(manifest, source)
    elif source.is_file():
        acquisitions = list(acquisitions_of([source]).values())
    else:
        by_file, stray_masks = _among_files(list_files(source), source)
        acquisitions = list(dict.fromkeys(by_file.values()))
        _report_stray_masks(stray_masks, acquisitions)
    if not acquisitions:
        raise KilnlineError(
            f"found no GeoTIFF in {manifest or source}. Check the path, and unpack any archives."
        )
    return sorted(acquisitions, key=lambda found: (found.site, found.day or date.min, found.file))


def acquisitions_of(files: list[Path]) -> dict[Path, Acquisition]:
    """Return the acquisitions of single files, with the masks or other bands that lie beside."""
    files = [file for file in files if _is_raster(file)]
    nearby: dict[Path, Acquisition] = {}
    for folder in dict.fromkeys(map(scene_folder, files)):
        by_file, _ = _among_files(_files_beside(folder), folder)
        nearby |= by_file
    acquisitions = {}
    for file in files:
        found = nearby.get(file) or _describe(file, file.parent)
        day = found.day or date_in_name(file.absolute().parent.name)
        acquisitions[file] = found._replace(day=day)
    return acquisitions


def site_key(site: str) -> str:
    """Normalise a site's name, so that Field and FIELD are one site."""
    return unicodedata.normalize("NFKC", site).casefold().rstrip(".")


def _is_raster(file: Path) -> bool:
    return file.suffix.lower() in (*TIFF_SUFFIXES, JPEG_2000)


def _files_beside(folder: Path) -> list[Path]:
    """List the folder, and those of its subfolders that hold masks or a scene's bands."""
    entries = list(folder.iterdir())
    for entry in folder.iterdir():
        holds_layers = entry.name.lower() in MASK_FOLDERS or RESOLUTION_FOLDER.fullmatch(entry.name)
        if holds_layers and entry.is_dir():
            entries += entry.iterdir()
    return sorted(entry for entry in entries if not is_clutter(Path(entry.name)))


def _among_files(files: list[Path], source: Path) -> tuple[dict[Path, Acquisition], list[Path]]:
    """Return the acquisition that each image file belongs to, and the masks that match none."""
    rasters = [
        file
        for file in files
        if _is_raster(file) and not is_auxiliary(file) and file.parent.name != FILLED_FOLDER
    ]
    scenes = gather_scenes({file: file for file in rasters})
    masks = []
    by_file = {}
    for file in rasters:
        if file in scenes:
            by_file[file] = _describe(file, source, scenes[file])
        elif is_mask(file, source):
            masks.append(file)
        elif file.suffix.lower() in TIFF_SUFFIXES:
            by_file[file] = _describe(file, source)

    bare = dict.fromkeys(found.file for found in by_file.values() if found.mask is None)
    matched = match_masks(list(bare), masks, source)
    for file, found in by_file.items():
        by_file[file] = found._replace(mask=matched.get(found.file, found.mask))
    return by_file, sorted(set(masks) - set(matched.values()))


def _among_urls(urls: list[Url]) -> dict[Url, Acquisition]:
    """Return the acquisition that each URL belongs to. A server's other files are not sought."""
    if not urls:
        return {}
    scenes = gather_scenes({url.path: url for url in urls})
    source = Path(os.path.commonpath([url.path.parent for url in urls]))
    by_url = {}
    for url in urls:
        scene = scenes.get(url.path)
        found = _describe(url.path, source, scene)
        if scene is None:
            found = found._replace(url=url)
        elif scene.tile:  # a provider's folders sort scenes by sensor or date, not by site
            found = found._replace(site=scene.tile)
        by_url[url] = found
    return by_url


def _in_manifest(manifest: Path, source: Path) -> list[Acquisition]:
    """Return a manifest's images. Its cells overrule what the files' names say."""
    rows = read_manifest(manifest, source)
    files = [file for file in rows if isinstance(file, Path)]
    by_url = _among_urls([file for file in rows if isinstance(file, Url)])
    in_source, stray_masks = _among_files(list_files(source), source)
    # These lie outside the source, or have names that would not make them images.
    elsewhere = acquisitions_of([file for file in files if file not in in_source])

    acquisitions: dict[Path, Acquisition] = {}
    site_names: dict[str, str] = {}
    for file, row in rows.items():
        if isinstance(file, Url):
            found = by_url[file]
        else:
            found = in_source.get(file) or elsewhere.get(file) or _describe(file, source)
            found = found._replace(site=_describe(file, source, found.scene).site)
        site = row.site or found.site
        site = site_names.setdefault(site_key(site), site)
        # A scene may have a row for each band, of which one names the mask.
        mask = _mask_of(row, acquisitions.get(found.file, found))
        acquisitions[found.file] = found._replace(site=site, day=row.day, mask=mask)

    _report_unlisted(manifest, in_source.values(), acquisitions.values())
    if not any(row.names_masks for row in rows.values()):
        unlisted_masks = [mask for mask in stray_masks if mask not in rows]
        _report_stray_masks(unlisted_masks, list(acquisitions.values()))
    return list(acquisitions.values())


def _mask_of(row: Row, found: Acquisition) -> RasterFile | None:
    """An empty cell means that there is no mask, but a scene keeps its own quality layer."""
    if row.mask or (row.names_masks and not found.scene):
        return row.mask
    return found.mask


def _describe(file: Path, source: Path, scene: Scene | None = None) -> Acquisition:
    """Take an image's date and site from its path."""
    if scene is None:
        day = date_of_file(file, source)
        folders = _undated_folders(file, source)
        kept = [name for name in folders if day is None or date_in_name(name) != day]
        return Acquisition("/".join(kept) or _UNNAMED_SITE, file, day, None)

    day = date_of_file(scene.path, source) or date_in_name(source.name)
    kept = []
    for name in _undated_folders(scene.path, source):
        if day and date_in_name(name) == day:
            break  # what follows is the product's own layout
        kept.append(name)
    if day and kept[-2:] in ([f"{day:%Y}", f"{day:%m}"], [f"{day:%Y}", str(day.month)]):
        del kept[-2:]  # Earth Search files its items under YEAR/MONTH
    site = "/".join(kept) or scene.tile or _UNNAMED_SITE
    return Acquisition(site, scene.path, day, scene.quality, scene)


def _undated_folders(file: Path, source: Path) -> list[str]:
    """Return the folders from the source to the file, without any run such as 2018/08/04."""
    path = "/".join(folders_below(source, file))
    path = re.sub(r"(?<![^/])\d{4}/\d\d/\d\d(?![^/])", "", path)
    return [name for name in path.split("/") if name]


def _report_unlisted(
    manifest: Path, present: Iterable[Acquisition], acquisitions: Iterable[Acquisition]
) -> None:
    named = {file.resolve() for found in acquisitions for file in found.local_files()}
    others = [found.file for found in present if found.local_files()[0].resolve() not in named]
    if others:
        print(
            f"{manifest.name} does not list {len(set(others))} GeoTIFFs, such as {others[0]}; "
            "they are left out",
            file=sys.stderr,
        )


def _report_stray_masks(masks: list[Path], acquisitions: list[Acquisition]) -> None:
    """Name the masks that match no image. That is an error if some image lacks a mask."""
    if not masks:
        return
    problem = f"these masks match no image: {listed([str(mask) for mask in masks], 3)}"
    bare = [found.file for found in acquisitions if found.mask is None]
    if bare:
        raise KilnlineError(
            f"{problem}; and {bare[0]} has no mask. Give each mask its image's name, pair them "
            "in a CSV with the columns path, date and mask, or move them away."
        )
    print(problem, file=sys.stderr)
