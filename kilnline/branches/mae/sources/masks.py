"""Telling cloud masks from images by their names, and pairing the two."""

import re
from collections import defaultdict
from collections.abc import Hashable
from pathlib import Path

from kilnline.branches.mae.sources.dates import date_of_file, folders_below, without_date
from kilnline.branches.mae.sources.products import QUALITY_LAYER
from kilnline.branches.mae.sources.rasters import TIFF_SUFFIXES, has_one_band

MASK_FOLDERS = ("masks", "mask", "cloud_masks", "cloudmasks")
_IMAGE_FOLDER = "images"  # images/SITE/ goes with masks/SITE/
_MASK_WORD = re.compile(r"(?:^|[._ -])(?:clouds?[_ -]?)?masks?(?=$|[._ -])", re.IGNORECASE)


def is_mask(file: Path, source: Path) -> bool:
    if file.suffix.lower() not in TIFF_SUFFIXES:
        return False
    in_mask_folder = any(folder.lower() in MASK_FOLDERS for folder in folders_below(source, file))
    if in_mask_folder or file.stem.lower().endswith("_mask"):
        return True
    is_named = _MASK_WORD.search(file.stem) or QUALITY_LAYER.search(file.stem)
    return bool(is_named) and has_one_band(file)


def match_masks(images: list[Path], masks: list[Path], source: Path) -> dict[Path, Path]:
    """Return each image's mask: by its name, or else its date and numbers, or else its date."""
    matched: dict[Path, Path] = {}
    for key_of in (_name_key, _date_and_numbers_key, _date_key):
        taken = set(matched.values())
        free_masks = defaultdict(list)
        for mask in masks:
            if mask not in taken:
                free_masks[key_of(mask, source)].append(mask)
        bare_images = defaultdict(list)
        for image in images:
            if image not in matched:
                bare_images[key_of(image, source)].append(image)

        for key, own_images in bare_images.items():
            own_masks = free_masks[key]
            if key is None or len(own_images) > 1 or not own_masks:
                continue
            # A name settles it. A date does so only if no other mask shares it.
            if key_of is _name_key or len(own_masks) == 1:
                matched[own_images[0]] = own_masks[0]
    return matched


def _name_key(file: Path, source: Path) -> Hashable:
    return _site_folders(file, source), _plain_stem(file)


def _date_and_numbers_key(file: Path, source: Path) -> Hashable:
    numbers = re.findall(r"\d+", without_date(_plain_stem(file)))
    return _site_folders(file, source), date_of_file(file, source), tuple(numbers)


def _date_key(file: Path, source: Path) -> Hashable:
    day = date_of_file(file, source)
    return (_site_folders(file, source), day) if day else None


def _plain_stem(file: Path) -> str:
    return _MASK_WORD.sub("", file.stem).casefold()


def _site_folders(file: Path, source: Path) -> tuple[str, ...]:
    skipped = (*MASK_FOLDERS, _IMAGE_FOLDER)
    return tuple(name for name in folders_below(source, file) if name.lower() not in skipped)
