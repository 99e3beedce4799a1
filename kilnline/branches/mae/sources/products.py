"""Scenes as agencies deliver them: a file for each band, and one that marks the clouds.

Band names, fill values, scales and quality flags are those of the HLS v2.0 user guide, the
Sentinel-2 product specification and the Landsat Collection 2 Level-2 science product guides.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np

from kilnline.branches.mae.data.units import PRITHVI_BANDS
from kilnline.core.errors import KilnlineError

SENTINEL_METADATA = "MTD_MSIL2A.xml"

_VISIBLE = {"B1": "coastal", "B2": "blue", "B3": "green", "B4": "red"}
_MSI = _VISIBLE | {"B5": "rededge1", "B6": "rededge2", "B7": "rededge3", "B8": "nir_broad"}
_MSI |= {"B8A": "nir_narrow", "B9": "water_vapor", "B10": "cirrus", "B11": "swir1", "B12": "swir2"}
_OLI = _VISIBLE | {"B5": "nir_narrow", "B6": "swir1", "B7": "swir2", "B9": "cirrus"}
# These sensors have one near-infrared band, which stands in for the narrow one.
_TM = dict(zip(("B1", "B2", "B3", "B4", "B5", "B7"), PRITHVI_BANDS, strict=True))
COMMON_NAMES = frozenset(_MSI.values())
_SPELLINGS = {name.replace("_", ""): name for name in COMMON_NAMES} | {
    **{"nir08": "nir_narrow", "narrownir": "nir_narrow", "broadnir": "nir_broad"},
    **{"swir16": "swir1", "swir22": "swir2"},
}


@dataclass(frozen=True, eq=False)
class Product:
    name: str
    pattern: str  # of a file's stem, with the groups scene, layer, and perhaps tile and metres
    bands: Mapping[str, str]  # common names, by the product's own
    scale: float | None = None  # reflectance is the stored number * scale + offset
    offset: float = 0.0
    fill: float | None = None


_HLS = r"(?P<scene>.*HLS\.{}\.(?P<tile>T\w{{5}})\.\d{{7}}(?:T\d{{6}})?\.v\d\.\d)\.(?P<layer>\w+)"
_LANDSAT = (
    r"(?P<scene>.*L[COET]0[{}]_L2S[PR]_(?P<tile>\d{{6}})_\d{{8}}_\d{{8}}_02_(?:T1|T2|RT))"
    r"_(?:SR_)?(?P<layer>\w+)"
)
SENTINEL_2 = Product(
    "Sentinel-2",
    r"(?P<scene>.*(?P<tile>T\d\d[A-Z]{3})_\d{8}T\d{6})_(?P<layer>[A-Z0-9]{3})"
    r"(?:_(?P<metres>\d\d)m)?",
    _MSI,
    1e-4,
    fill=0,
)
# Any other files that end in a band's name. Nothing is known of their units.
BAND_FILES = Product(
    "band files",
    r"(?:(?P<scene>.*?)[._-])?(?:SR_)?(?P<layer>B\d\d?|B8A|SCL|Fmask|QA_PIXEL)"
    r"(?:_(?P<metres>\d\d)m)?",
    {},
)
_PRODUCTS = (
    Product("HLS S30", _HLS.format("S30"), _MSI, 1e-4, fill=-9999),
    Product("HLS L30", _HLS.format("L30"), _OLI, 1e-4, fill=-9999),
    Product("Landsat 8-9", _LANDSAT.format("89"), _OLI, 2.75e-5, -0.2, fill=0),
    Product("Landsat 4-7", _LANDSAT.format("457"), _TM, 2.75e-5, -0.2, fill=0),
    SENTINEL_2,
    BAND_FILES,
)
BY_RESOLUTION = re.compile(r"R\d\dm")  # the folders of a Sentinel-2 scene
QUALITY_LAYER = re.compile(r"(?<![a-z0-9])(fmask|scl|qa_pixel)(?![a-z0-9])", re.IGNORECASE)


class Scene(NamedTuple):
    """The files of one product on one date."""

    product: Product
    path: Path  # names the scene; no such file exists
    tile: str
    bands: tuple[tuple[str, Path], ...]  # by the product's own names, each at its finest
    quality: Path | None
    metadata: Path | None


def band_key(name: str) -> str:
    """One spelling for B02, b2 and SR_B2, and one for SWIR_1 and swir16."""
    plain = "".join(filter(str.isalnum, name.lower()))
    if match := re.fullmatch(r"(?:sr)?b(?:and)?0*(\d+a?)", plain):
        return f"B{match[1].upper()}"
    return _SPELLINGS.get(plain, plain)


def product_of(file: Path) -> tuple[Product, re.Match[str]] | None:
    matches = ((one, re.fullmatch(one.pattern, file.stem, re.IGNORECASE)) for one in _PRODUCTS)
    return next(((product, match) for product, match in matches if match), None)


def scene_folder(file: Path) -> Path:
    return file.parent.parent if BY_RESOLUTION.fullmatch(file.parent.name) else file.parent


def gather_scenes(files: Iterable[Path]) -> dict[Path, Scene]:
    """The scene of each file that belongs to one, also of layers that are never read."""
    members = defaultdict(list)
    for file in files:
        if found := product_of(file):
            path = scene_folder(file) / f"{found[1]['scene'] or 'scene'}.tif"
            members[path].append((file, *found))
    scenes: dict[Path, Scene] = {}
    for path, own in members.items():
        layers: dict[str, Path] = {}
        for file, _, match in sorted(own, key=lambda one: one[2].groupdict().get("metres") or ""):
            layers.setdefault(band_key(match["layer"]), file)
        numbered = [name for name in layers if re.fullmatch(r"B\d+A?", name)]
        numbered.sort(key=lambda name: (int(name.strip("BA")), name))
        _, product, match = own[0]
        if numbered and (product != BAND_FILES or len(layers) > 1):
            quality = next((one for one in layers.values() if QUALITY_LAYER.search(one.stem)), None)
            bands = tuple((name, layers[name]) for name in numbered)
            beside = _product_folder(path) / SENTINEL_METADATA
            metadata = beside if product == SENTINEL_2 and beside.is_file() else None
            scene = Scene(
                product, path, match.groupdict().get("tile", ""), bands, quality, metadata
            )
            scenes |= {file: scene for file, _, _ in own}
    return scenes


def _product_folder(scene: Path) -> Path:
    """The one that holds loose files, or else the one above GRANULE/NAME/IMG_DATA."""
    folders = scene.absolute().parents
    return folders[3] if folders[0].name == "IMG_DATA" and len(folders) > 3 else folders[0]


def obscured(layer: str, values: np.ndarray) -> np.ndarray:
    """Where a quality layer shows cloud, shadow or no data. Snow and water are ground."""
    if layer == "scl":  # no data, defective, shadow, likely and certain cloud, cirrus
        return np.isin(values, (0, 1, 3, 8, 9, 10))
    # Fmask: cloud, beside one, shadow. QA_PIXEL: fill, beside cloud, cirrus, cloud, shadow.
    return values.astype(np.int64) & {"fmask": 0b1110, "qa_pixel": 0b11111}[layer] != 0


def sentinel_offsets(scene: Scene) -> dict[str, float] | None:
    """By band, in reflectance. None if nothing says which processing baseline made the scene.

    From baseline 04.00 on, 1,000 is added to every number. That holds for all scenes taken since
    25 January 2022, and for older ones that were processed again.
    """
    if scene.metadata:
        return _stated_offsets(scene.metadata)
    if baseline := re.search(
        r"_N(\d{4})_", f"{_product_folder(scene.path).name}/{scene.path.name}"
    ):
        return dict.fromkeys(_MSI, -0.1 if baseline[1] >= "0400" else 0.0)
    taken = re.findall(r"(\d{8})T\d{6}", scene.path.name, re.IGNORECASE)[-1]
    return dict.fromkeys(_MSI, -0.1) if taken >= "20220125" else None


def _stated_offsets(file: Path) -> dict[str, float]:
    """Older products state none. So the file is parsed whole, or a cut one would pass for old."""
    try:
        root = ElementTree.parse(file).getroot()
        stated = root.iterfind(".//{*}BOA_ADD_OFFSET")
        offsets = {int(tag.get("band_id", "")): float(tag.text or "") for tag in stated}
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise KilnlineError(f"{file} is damaged ({error}). Copy it again.") from None
    if root.find(".//{*}BOA_QUANTIFICATION_VALUE") is None:
        raise KilnlineError(f"{file} is damaged: it gives no scale. Copy it again.")
    return {name: offsets.get(at, 0.0) / 10_000 for at, name in enumerate(_MSI)}
