"""Scenes as providers deliver them: a file for each band, and one that marks the clouds.

Band names, fill values, scales and quality flags are those of the HLS v2.0 user guide, the
Sentinel-2 product specification and the Landsat Collection 2 Level-2 science product guides.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kilnline.branches.mae.data.units import PRITHVI_BANDS
from kilnline.branches.mae.sources.rasters import has_one_band
from kilnline.branches.mae.sources.urls import RasterFile

SENTINEL_METADATA = "MTD_MSIL2A.xml"
STAC_ITEM_ENDING = "_l2a.json"  # of an Earth Search item's metadata, in lower case
RESOLUTION_FOLDER = re.compile(r"R\d\dm")  # R10m, R20m and R60m hold one Sentinel-2 scene
QUALITY_LAYER = re.compile(r"(?<![a-z0-9])(fmask|scl|qa_pixel)(?![a-z0-9])", re.IGNORECASE)

# Each sensor's common band names, by its own.
_VISIBLE = {"B1": "coastal", "B2": "blue", "B3": "green", "B4": "red"}
SENTINEL_BANDS = _VISIBLE | {
    "B5": "rededge1",
    "B6": "rededge2",
    "B7": "rededge3",
    "B8": "nir_broad",
    "B8A": "nir_narrow",
    "B9": "water_vapor",
    "B10": "cirrus",
    "B11": "swir1",
    "B12": "swir2",
}
_LANDSAT_8_BANDS = _VISIBLE | {"B5": "nir_narrow", "B6": "swir1", "B7": "swir2", "B9": "cirrus"}
# Landsat 4 to 7 have one near-infrared band, which stands in for the narrow one.
_LANDSAT_4_BANDS = dict(zip(("B1", "B2", "B3", "B4", "B5", "B7"), PRITHVI_BANDS, strict=True))
COMMON_NAMES = frozenset(SENTINEL_BANDS.values())
_SYNONYMS = {name.replace("_", ""): name for name in COMMON_NAMES} | {
    "nir08": "nir_narrow",
    "narrownir": "nir_narrow",
    "broadnir": "nir_broad",
    "swir16": "swir1",
    "swir22": "swir2",
}
# STAC clients may save Earth Search's bands under the names of the item's assets.
_ASSET_BANDS = {name: band for band, name in SENTINEL_BANDS.items()} | {"nir": "B8", "nir09": "B9"}

_SCL_OBSCURED = (0, 1, 3, 8, 9, 10)  # no data, defective, shadow, likely and certain cloud, cirrus
_OBSCURED_BITS = {
    "fmask": 0b1110,  # cloud, beside cloud, shadow
    "qa_pixel": 0b11111,  # fill, beside cloud, cirrus, cloud, shadow
}


@dataclass(frozen=True, eq=False)
class Product:
    name: str
    pattern: str  # of a file's stem, with the groups scene, layer, and perhaps tile and metres
    bands: Mapping[str, str] = field(default_factory=dict)  # common names, by the product's own
    scale: float | None = None  # reflectance is the stored number * scale + offset
    offset: float = 0.0
    fill: float | None = None


_HLS = r"(?P<scene>.*HLS\.{}\.(?P<tile>T\w{{5}})\.\d{{7}}(?:T\d{{6}})?\.v\d\.\d)\.(?P<layer>\w+)"
_LANDSAT = (
    r"(?P<scene>.*L[COET]0[{}]_L2S[PR]_(?P<tile>\d{{6}})_\d{{8}}_\d{{8}}_02_(?:T1|T2|RT))"
    r"_(?:SR_)?(?P<layer>\w+)"
)
_RESOLUTION = r"(?:_(?P<metres>\d\d)m)?"
# Sentinel-2 comes with these too: aerosols, water vapour, previews, and cloud and snow odds.
_UNREAD_LAYERS = "AOT|WVP|TCI|(?:L2A_)?PVI|CLD|SNW"
_ASSET_LAYERS = r"coastal|blue|green|red|rededge\d|nir|nir0[89]|swir16|swir22|visual|cloud|snow"
_ITEM_LAYER = rf"[_.-](?P<layer>B\d\d?|B8A|SCL|{_UNREAD_LAYERS}|{_ASSET_LAYERS}){_RESOLUTION}"

SENTINEL_2 = Product(
    "Sentinel-2",
    r"(?P<scene>.*(?P<tile>T\d\d[A-Z]{3})_\d{8}T\d{6})_(?P<layer>[A-Z0-9]{3})" + _RESOLUTION,
    SENTINEL_BANDS,
    scale=1e-4,
    fill=0,
)
EARTH_SEARCH = Product(
    "Earth Search sentinel-2-l2a",
    r"(?P<scene>.*S2[A-D]_(?P<tile>\d\d?[A-Z]{3})_\d{8}_\d+_L2A)" + _ITEM_LAYER,
    SENTINEL_BANDS,
    scale=1e-4,
    fill=0,
)
EARTH_SEARCH_C1 = Product(
    "Earth Search sentinel-2-c1-l2a",
    r"(?P<scene>.*S2[A-D]_(?P<tile>T\d\d[A-Z]{3})_\d{8}T\d{6}_L2A)" + _ITEM_LAYER,
    SENTINEL_BANDS,
    scale=1e-4,
    fill=0,
)
# Any other files that end in a band's name. Nothing is known of their units.
BAND_FILES = Product(
    "band files",
    rf"(?:(?P<scene>.*?)[._-])??(?:SR_)?(?P<layer>B\d\d?|B8A|SCL|Fmask|QA_PIXEL|{_UNREAD_LAYERS})"
    + _RESOLUTION,
)
_ITEMS = (EARTH_SEARCH, EARTH_SEARCH_C1)  # their folder may name the scene, in place of the file
SENTINEL_PRODUCTS = (SENTINEL_2, *_ITEMS)
_PRODUCTS = (
    Product("HLS S30", _HLS.format("S30"), SENTINEL_BANDS, scale=1e-4, fill=-9999),
    Product("HLS L30", _HLS.format("L30"), _LANDSAT_8_BANDS, scale=1e-4, fill=-9999),
    Product("Landsat 8-9", _LANDSAT.format("89"), _LANDSAT_8_BANDS, 2.75e-5, -0.2, fill=0),
    Product("Landsat 4-7", _LANDSAT.format("457"), _LANDSAT_4_BANDS, 2.75e-5, -0.2, fill=0),
    *_ITEMS,
    SENTINEL_2,
    BAND_FILES,
)


class Scene(NamedTuple):
    """The files of one product on one date."""

    product: Product
    path: Path  # names the scene; no such file exists
    tile: str
    bands: tuple[tuple[str, RasterFile], ...]  # by the product's own names, each at its finest
    quality: RasterFile | None
    metadata: Path | None  # the file that states a Sentinel-2 scene's offset


class _Layer(NamedTuple):
    """What a file's name says of it."""

    product: Product
    scene: Path
    tile: str
    key: str  # such as B2 or scl
    metres: str  # empty if the name gives no resolution


def band_key(name: str) -> str:
    """Normalise a band's name: B02, b2 and SR_B2 give B2, and SWIR_1 and swir16 give swir1."""
    plain = "".join(filter(str.isalnum, name.lower()))
    if numbered := re.fullmatch(r"(?:sr)?b(?:and)?0*(\d+a?)", plain):
        return f"B{numbered[1].upper()}"
    return _SYNONYMS.get(plain, plain)


def is_auxiliary(file: Path) -> bool:
    """Whether this is a detector mask, preview or weather grid of a Sentinel-2 product."""
    is_detector_mask = re.match(r"MSK_[A-Z]{6}_(B\w\w|\d\dm)$", file.stem) is not None
    return is_detector_mask or file.parent.name in ("QI_DATA", "AUX_DATA")


def scene_folder(file: Path) -> Path:
    """Return the folder below which all files of this file's scene lie."""
    if RESOLUTION_FOLDER.fullmatch(file.parent.name):
        return file.parent.parent
    return file.parent


def product_folder(scene: Path) -> Path:
    """Return the folder above GRANULE/NAME/IMG_DATA, or else the one that holds the loose files."""
    folders = scene.absolute().parents
    if folders[0].name == "IMG_DATA" and len(folders) > 3:
        return folders[3]
    return folders[0]


def gather_scenes(files: Mapping[Path, RasterFile]) -> dict[Path, Scene]:
    """Return the scene of each file that belongs to one, also of layers that are never read.

    `files` gives each raster by its name, which for a file on disk is the file itself.
    """
    members: dict[Path, dict[Path, _Layer]] = defaultdict(dict)
    for name, file in files.items():
        layer = _layer(name)
        if layer and not _is_whole_image(layer, file):
            members[layer.scene][name] = layer
    scenes: dict[Path, Scene] = {}
    for layers in members.values():
        if scene := _scene(layers, files):
            scenes |= dict.fromkeys(layers, scene)
    return scenes


def _layer(file: Path) -> _Layer | None:
    for product in _PRODUCTS:
        match = re.fullmatch(product.pattern, file.stem, re.IGNORECASE)
        if match is None and product in _ITEMS:
            with_folder = f"{file.absolute().parent.name}_{file.stem}"
            match = re.fullmatch(product.pattern, with_folder, re.IGNORECASE)
        if match is None:
            continue
        parts = match.groupdict("")
        key = band_key(parts["layer"])
        tile = parts.get("tile", "")
        if product in _ITEMS:
            key = _ASSET_BANDS.get(key, key)
            tile = "T" + tile.removeprefix("T").zfill(5)  # as ESA and HLS write it
        scene = scene_folder(file) / f"{parts['scene'] or 'scene'}.tif"
        return _Layer(product, scene, tile, key, parts.get("metres", ""))
    return None


def _is_whole_image(layer: _Layer, file: RasterFile) -> bool:
    """Outside a known product, plot_B1.tif may as well be a whole image of plot B1."""
    is_preview = layer.key.endswith(("tci", "pvi"))
    return layer.product is BAND_FILES and not is_preview and not has_one_band(file)


def _scene(layers: dict[Path, _Layer], files: Mapping[Path, RasterFile]) -> Scene | None:
    """Make a scene of the layers that share a name, or return None if they hold no bands."""
    finest: dict[str, RasterFile] = {}
    for name in sorted(layers, key=lambda name: layers[name].metres):
        finest.setdefault(layers[name].key, files[name])
    numbered = [key for key in finest if re.fullmatch(r"B\d+A?", key)]
    numbered.sort(key=lambda key: (int(key.strip("BA")), key))
    name, first = next(iter(layers.items()))
    is_lone_file = first.product is BAND_FILES and len(finest) == 1
    if not numbered or is_lone_file:
        return None
    bands = tuple((key, finest[key]) for key in numbered)
    quality = next((file for key, file in finest.items() if _is_quality(key)), None)
    metadata = _metadata(first) if isinstance(files[name], Path) else None
    return Scene(first.product, first.scene, first.tile, bands, quality, metadata)


def _is_quality(key: str) -> bool:
    return key in ("fmask", "scl", "qapixel")


def _metadata(layer: _Layer) -> Path | None:
    if layer.product is SENTINEL_2:
        file = product_folder(layer.scene) / SENTINEL_METADATA
    elif layer.product is EARTH_SEARCH:
        file = layer.scene.with_suffix(".json")  # the STAC item
    else:
        return None
    return file if file.is_file() else None


def obscured(layer: str, values: np.ndarray) -> np.ndarray:
    """Return where a quality layer shows cloud, shadow or no data. Snow and water are ground."""
    if layer == "scl":
        return np.isin(values, _SCL_OBSCURED)
    return (values.astype(np.int64) & _OBSCURED_BITS[layer]) != 0
