"""Finding images, with their dates, sites and cloud masks."""

import re
import sys
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from datetime import date
from pathlib import Path
from typing import NamedTuple

from kilnline.branches.mae.sources.dates import date_in_name, without_date
from kilnline.branches.mae.sources.manifests import MANIFEST_SUFFIXES, manifest_in, read_manifest
from kilnline.branches.mae.sources.products import (
    BAND_FILES,
    BY_RESOLUTION,
    QUALITY_LAYER,
    Scene,
    gather_scenes,
    product_of,
    scene_folder,
)
from kilnline.branches.mae.sources.rasters import JPEG_2000, TIFF_SUFFIXES, opened
from kilnline.core.errors import KilnlineError, listed
from kilnline.core.files import is_clutter, list_files

FILLED_FOLDER = "filled_pixels"  # `reconstruct` marks its estimates there
_MASK_FOLDERS = ("masks", "mask", "cloud_masks", "cloudmasks")
_MASK_WORD = re.compile(r"(?:^|[._ -])(?:clouds?[_ -]?)?masks?(?=$|[._ -])", re.IGNORECASE)
_UNNAMED_SITE = "images"


class Acquisition(NamedTuple):
    site: str
    file: Path  # for a scene of several files, a name that stands for them
    day: date | None
    mask: Path | None
    scene: Scene | None = None

    def files(self) -> list[Path]:
        own = [file for _, file in self.scene.bands] if self.scene else [self.file]
        return [*own, *filter(None, (self.mask, self.scene and self.scene.metadata))]


def find_acquisitions(source: Path, manifest: Path | None = None) -> list[Acquisition]:
    """The images of a manifest, a folder or a single file, by site and then by date."""
    if source.suffix.lower() in MANIFEST_SUFFIXES and source.is_file():
        manifest, source = source, source.parent
    if manifest := manifest or manifest_in(source):
        acquisitions = _listed(manifest, source)
    elif source.is_file():
        acquisitions = list(acquisitions_of([source]).values())
    else:
        by_file, unmatched = _found(list_files(source), source)
        acquisitions = list(dict.fromkeys(by_file.values()))
        _report(unmatched, acquisitions)
    if not acquisitions:
        raise KilnlineError(
            f"found no GeoTIFF in {manifest or source}. Check the path, and unpack any archives."
        )
    return sorted(acquisitions, key=lambda one: (one.site, one.day or date.min, one.file))


def _found(files: list[Path], source: Path) -> tuple[dict[Path, Acquisition], list[Path]]:
    """The acquisition that each image file belongs to, and the masks that match none."""
    files = [file for file in files if _is_raster(file) and file.parent.name != FILLED_FOLDER]
    scenes = gather_scenes(filter(_may_be_layer, files))
    masks = dict.fromkeys(one for one in files if one not in scenes and _is_mask(one, source))
    by_file = {
        file: _described(file, source, scenes.get(file))
        for file in files
        if file not in masks and (file in scenes or file.suffix.lower() != JPEG_2000)
    }
    bare = [one.file for one in dict.fromkeys(by_file.values()) if one.mask is None]
    matched = _match_masks(bare, list(masks), source)
    by_file = {
        file: one._replace(mask=matched.get(one.file, one.mask)) for file, one in by_file.items()
    }
    return by_file, sorted(masks.keys() - matched.values())


def acquisitions_of(files: list[Path]) -> dict[Path, Acquisition]:
    """Of single images, with the masks, or the other bands, that lie beside them."""
    files = [*filter(_is_raster, files)]
    found: dict[Path, Acquisition] = {}
    for home in dict.fromkeys(map(scene_folder, files)):
        folders = [home, *filter(_holds_layers, home.iterdir())]
        beside = [one for at in folders for one in at.iterdir() if not is_clutter(Path(one.name))]
        found |= _found(sorted(beside), home)[0]
    own = {file: found.get(file) or _described(file, file.parent) for file in files}
    return {
        file: one._replace(day=one.day or date_in_name(file.absolute().parent.name))
        for file, one in own.items()
    }


def _holds_layers(path: Path) -> bool:
    is_named = path.name.lower() in _MASK_FOLDERS or BY_RESOLUTION.fullmatch(path.name)
    return bool(is_named) and path.is_dir()


def _listed(manifest: Path, source: Path) -> list[Acquisition]:
    rows = read_manifest(manifest, source)
    by_file, unmatched = _found(list_files(source), source)
    acquisitions: dict[Path, Acquisition] = {}
    spellings: dict[str, str] = {}  # Field and FIELD are one site
    # These lie outside the source, or have names that would not make them images.
    strays = acquisitions_of([file for file in rows if file not in by_file])
    for file, row in rows.items():
        found = by_file.get(file) or strays.get(file) or _described(file, source)
        site = row.site or _described(file, source, found.scene).site
        site = spellings.setdefault(site_key(site), site)
        mask = row.mask if row.mask or (row.names_masks and not found.scene) else found.mask
        acquisitions[found.file] = found._replace(site=site, day=row.day, mask=mask)
    named = {file.resolve() for one in acquisitions.values() for file in one.files()}
    if others := [one.file for one in by_file.values() if one.files()[0].resolve() not in named]:
        print(
            f"{manifest.name} does not list {len(set(others))} GeoTIFFs, such as {others[0]}; "
            "they are left out",
            file=sys.stderr,
        )
    if not any(row.names_masks for row in rows.values()):
        _report([one for one in unmatched if one not in rows], list(acquisitions.values()))
    return list(acquisitions.values())


def site_key(site: str) -> str:
    return unicodedata.normalize("NFKC", site).casefold().rstrip(".")


def _is_raster(file: Path) -> bool:
    return file.suffix.lower() in (*TIFF_SUFFIXES, JPEG_2000)


def _may_be_layer(file: Path) -> bool:
    """Outside a known product, plot_B1.tif may as well be a whole image of plot B1."""
    found = product_of(file)
    if found is None or found[0] != BAND_FILES:
        return found is not None
    if file.suffix.lower() == JPEG_2000 and file.name.startswith("MSK_"):
        return False  # Sentinel-2's masks of each band's detectors
    return _has_one_band(file)


def _has_one_band(file: Path) -> bool:
    with opened(file) as raster:
        return raster.count == 1


def _folders(file: Path, source: Path) -> tuple[str, ...]:
    return file.parent.relative_to(source).parts if source in file.parents else ()


def _day(file: Path, source: Path) -> date | None:
    """From its name, or else from the nearest folder's, or from folders such as 2018/08/04."""
    folders = _folders(file, source)
    names = (file.name, *reversed(folders), "/".join(folders))
    return next(filter(None, map(date_in_name, names)), None)


def _described(file: Path, source: Path, scene: Scene | None = None) -> Acquisition:
    file = scene.path if scene else file
    day, kept = _day(file, source) or (date_in_name(source.name) if scene else None), []
    folders = re.sub(r"(?<![^/])\d{4}/\d\d/\d\d(?![^/])", "", "/".join(_folders(file, source)))
    for folder in filter(None, folders.split("/")):
        if day is None or date_in_name(folder) != day:
            kept.append(folder)
        elif scene:  # what follows is the product's own layout
            break
    site = "/".join(kept) or (scene and scene.tile) or _UNNAMED_SITE
    return Acquisition(site, file, day, scene.quality if scene else None, scene)


def _is_mask(file: Path, source: Path) -> bool:
    in_folder = any(folder.lower() in _MASK_FOLDERS for folder in _folders(file, source))
    if file.suffix.lower() not in TIFF_SUFFIXES:
        return False
    is_named = _MASK_WORD.search(file.stem) or QUALITY_LAYER.search(file.stem)
    return (
        in_folder or file.stem.lower().endswith("_mask") or bool(is_named and _has_one_band(file))
    )


def _match_masks(images: list[Path], masks: list[Path], source: Path) -> dict[Path, Path]:
    """By the same name, or else the same date and other numbers, or else the same date."""
    matched: dict[Path, Path] = {}
    keys = {file: list(_keys(file, source)) for file in (*images, *masks)}
    for level in range(3):
        groups: dict[object, tuple[list[Path], list[Path]]] = defaultdict(lambda: ([], []))
        taken = set(matched.values())
        for side, files in enumerate((images, masks)):
            for file in files:
                if file not in matched and file not in taken and keys[file][level]:
                    groups[keys[file][level]][side].append(file)
        for own_images, own_masks in groups.values():
            # A name settles it. A date does so only if nothing else shares it.
            if len(own_images) == 1 and (len(own_masks) == 1 or (own_masks and level == 0)):
                matched[own_images[0]] = own_masks[0]
    return matched


def _keys(file: Path, source: Path) -> Iterator[tuple | None]:
    parts = _folders(file, source)
    home = tuple(one for one in parts if one.lower() not in (*_MASK_FOLDERS, _UNNAMED_SITE))
    stem, day = _MASK_WORD.sub("", file.stem).casefold(), _day(file, source)
    yield home, stem
    yield home, day, *re.findall(r"\d+", without_date(stem))
    yield (home, day) if day else None


def _report(unmatched: list[Path], acquisitions: list[Acquisition]) -> None:
    if not unmatched:
        return
    problem = f"these masks match no image: {listed([*map(str, unmatched)], 3)}"
    if bare := [one.file for one in acquisitions if one.mask is None]:
        raise KilnlineError(
            f"{problem}; and {bare[0]} has no mask. Give each mask its image's name, pair them "
            "in a CSV with the columns path, date and mask, or move them away."
        )
    print(problem, file=sys.stderr)
