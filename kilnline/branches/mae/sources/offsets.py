"""Whether 1,000 was added to the numbers of a Sentinel-2 scene.

ESA adds it from processing baseline 04.00 on, so that slightly negative reflectances fit an
unsigned number. That covers every scene taken since 25 January 2022, and older ones that were
processed again. Some providers take it off again and keep the names and the metadata, so the
pixels are asked first: dark ones prove that the offset is not there. Bright ones prove nothing.
"""

import json
import re
from collections.abc import Collection
from datetime import date
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from kilnline.branches.mae.data.units import PRITHVI_BANDS, UNITS_PER_REFLECTANCE
from kilnline.branches.mae.sources.dates import date_in_name
from kilnline.branches.mae.sources.products import (
    EARTH_SEARCH,
    EARTH_SEARCH_C1,
    SENTINEL_2,
    SENTINEL_BANDS,
    SENTINEL_METADATA,
    Scene,
    product_folder,
)
from kilnline.branches.mae.sources.rasters import sample
from kilnline.core.errors import KilnlineError

ADDED = 1000
_FIRST_DAY = date(2022, 1, 25)
_FIRST_BASELINE = 4.0
# With the offset, these numbers would be the reflectances -0.01 and -0.05. Water and deep shade
# sometimes reach the first.
_DARK = 900
_VERY_DARK = 500
_SOME = 0.01  # shares of a band's pixels
_MANY = 0.25


class Basis(Enum):
    """How a scene's offset is known."""

    CERTAIN = auto()  # from the pixels, the user, or metadata that states none
    STATED = auto()  # the metadata or the product's name says that it is there
    OVERRULED = auto()  # they say so, but the user says that it is not
    REMOVED = auto()  # it should be there, but the pixels prove that the provider took it off
    USUAL = auto()  # nothing tells, so the scene is taken to be as its provider's usually are


class Offsets(NamedTuple):
    by_band: dict[str, float]  # in reflectance, by the product's own band names
    basis: Basis


def sentinel_offsets(scene: Scene, read: Collection[str], given: int | None, fix: str) -> Offsets:
    """Work out a scene's offsets. `read` names the bands that will be read.

    `given` is the user's value for scenes whose pixels do not tell, and `fix` is the advice on how
    to give it. A provider may remove a stated offset, but none adds one, so only 0 overrules.
    """
    stated = _stated_offsets(scene)
    taken = date_in_name(scene.path.name) or date.min
    is_recent = scene.product is SENTINEL_2 and taken >= _FIRST_DAY
    dark, very_dark = _dark_shares(scene, read)

    if _is_too_dark(dark, very_dark):
        was_expected = is_recent if stated is None else any(stated.values())
        return Offsets(_uniform(0), Basis.REMOVED if was_expected else Basis.CERTAIN)
    if stated is not None:
        if not any(stated.values()):
            return Offsets(stated, Basis.CERTAIN)
        if given == 0:
            return Offsets(_uniform(0), Basis.OVERRULED)
        return Offsets(stated, Basis.STATED if given is None else Basis.CERTAIN)
    if given is not None:
        return Offsets(_uniform(given), Basis.CERTAIN)
    if dark > _SOME and not is_recent:
        return Offsets(_uniform(0), Basis.CERTAIN)
    if scene.product is EARTH_SEARCH:
        return Offsets(_uniform(0), Basis.USUAL)
    if dark <= _SOME and is_recent:
        return Offsets(_uniform(ADDED), Basis.USUAL)
    raise KilnlineError(
        f"{scene.bands[0][1]}: nothing says whether the offset of 1,000 was added to its numbers. "
        f"{fix} Or put the product's {SENTINEL_METADATA} beside it."
    )


def has_lost_offset(scene: Scene, read: Collection[str]) -> bool:
    """Whether the pixels of the bands in `read`, or of the usual ones, disprove an offset."""
    return _is_too_dark(*_dark_shares(scene, read))


def _is_too_dark(dark: float, very_dark: float) -> bool:
    return dark > _MANY or very_dark > _SOME


def _uniform(added: int) -> dict[str, float]:
    return dict.fromkeys(SENTINEL_BANDS, -added / UNITS_PER_REFLECTANCE)


def _dark_shares(scene: Scene, read: Collection[str]) -> tuple[float, float]:
    """Return the largest shares of dark and of very dark pixels that any band has.

    The usual six bands count even where others are read, since near infrared is seldom dark.
    """
    dark = very_dark = 0.0
    for band, file in scene.bands:
        if band not in read and SENTINEL_BANDS.get(band) not in PRITHVI_BANDS:
            continue
        values = sample(file)
        values = values[values > 0]  # 0 is nodata
        if values.size and values.dtype.kind in "iu":
            dark = max(dark, (values < _DARK).mean())
            very_dark = max(very_dark, (values < _VERY_DARK).mean())
    return dark, very_dark


def _stated_offsets(scene: Scene) -> dict[str, float] | None:
    """Return the offsets that the scene's metadata or name gives, or None if they give none."""
    if scene.product is EARTH_SEARCH_C1:  # all of it has baseline 05.00 or later, as ESA made it
        return _uniform(ADDED)
    if scene.product is EARTH_SEARCH:
        return _item_offsets(scene.metadata) if scene.metadata else None
    if scene.metadata:
        return metadata_offsets(scene.metadata)
    names = f"{product_folder(scene.path).name}/{scene.path.name}"
    if baseline := re.search(r"_N(\d\d)\d\d_", names):
        return _uniform(ADDED if int(baseline[1]) >= _FIRST_BASELINE else 0)
    return None


def metadata_offsets(file: Path) -> dict[str, float]:
    """Read the offsets in a product's MTD_MSIL2A.xml.

    Older products state none. So the file is parsed whole, or a cut one would pass for old.
    """
    try:
        root = ElementTree.parse(file).getroot()
        tags = root.iterfind(".//{*}BOA_ADD_OFFSET")
        offsets = {int(tag.get("band_id", "")): float(tag.text or "") for tag in tags}
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise KilnlineError(f"{file} is damaged ({error}). Copy it again.") from None
    if root.find(".//{*}BOA_QUANTIFICATION_VALUE") is None:
        raise KilnlineError(f"{file} is damaged: it gives no scale. Copy it again.")
    return {
        band: offsets.get(band_id, 0.0) / UNITS_PER_REFLECTANCE
        for band_id, band in enumerate(SENTINEL_BANDS)
    }


def _item_offsets(file: Path) -> dict[str, float] | None:
    """Read the offset in an Earth Search STAC item, where "applied" means taken off."""
    try:
        properties = json.loads(file.read_bytes())["properties"]
        is_removed = properties.get("earthsearch:boa_offset_applied")
        if is_removed is None:
            is_removed = properties.get("sentinel:boa_offset_applied")  # in the first catalogue
        baseline = properties.get("s2:processing_baseline")
        is_old = baseline is not None and float(baseline) < _FIRST_BASELINE
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise KilnlineError(
            f"{file} is damaged or is no STAC item ({error!r}). Copy it again."
        ) from None
    if is_removed or is_old:
        return _uniform(0)
    if is_removed is None or baseline is None:
        return None
    return _uniform(ADDED)
