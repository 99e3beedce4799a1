"""Which bands of which files make a model's channels, and what their numbers mean."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple

from kilnline.branches.mae.data.units import PRITHVI_BANDS, UNITS_PER_REFLECTANCE
from kilnline.branches.mae.sources.acquisitions import Acquisition
from kilnline.branches.mae.sources.dates import date_in_name, without_date
from kilnline.branches.mae.sources.products import (
    SENTINEL_2,
    SENTINEL_METADATA,
    Scene,
    band_key,
    sentinel_offsets,
)
from kilnline.branches.mae.sources.rasters import Grid, opened, sample
from kilnline.core.errors import KilnlineError

PARAMS = "mae.data."
_MOST_SPECTRAL_BANDS = 13  # Sentinel-2's. Above it, a multiple of the channels is dates.
_DARK = 900  # with 1,000 added to every number, next to nothing lies below this


@dataclass(frozen=True)
class Reading:
    """How images are to be read, by the ingest stage or for a trained model."""

    channels: int
    bands: Sequence[int | str] = ()  # the user's choice, by number from 1 or by name
    bands_per_date: int | None = None
    nodata: float | None = None
    applies_tags: bool = True  # models of release 0.1 learnt the stored numbers
    trained_names: Sequence[str] = ()  # the model's own bands, taken where a file has them all
    trained_choice: Sequence[int | str] = ()  # what its training chose from files with more bands
    prefix: str = PARAMS  # of a setting's name, where the user gives it

    def option(self, name: str) -> str:
        """A setting as this user would give it."""
        return self.prefix + (name.replace("_", "-") if self.prefix == "--" else name)


class Channel(NamedTuple):
    file: Path
    number: int  # in that file, from 1
    label: str  # as the file calls it; may be empty
    name: str  # its common name, or else the label in one spelling
    grid: Grid
    dtype: str
    nodata: float | None
    scale: float  # the physical value is the stored number * scale + offset
    offset: float
    unit: str

    @property
    def conversion(self) -> tuple[float, float]:
        """The gain and shift that give our units. Without a scale or offset, numbers stay."""
        if (self.scale, self.offset) == (1, 0):
            return 1.0, 0.0
        # Rounded, as tags often went through float32.
        gain, shift = (
            float(f"{one * UNITS_PER_REFLECTANCE:.7g}") for one in (self.scale, self.offset)
        )
        return gain, shift


def dated_channels(
    acquisition: Acquisition, reading: Reading
) -> list[tuple[date | None, tuple[Channel, ...]]]:
    """One entry, or one for each date that the file stacks as bands."""
    if scene := acquisition.scene:
        return [(acquisition.day, _of_scene(scene, reading))]
    file = acquisition.file
    with opened(file) as raster:
        found = [_channel(file, raster, number) for number in raster.indexes]
        ends_in_alpha = raster.colorinterp[-1].name == "alpha"
    if ends_in_alpha and len(found) == reading.channels + 1 and not reading.bands:
        found.pop()
    size = _bands_per_date(file, found, reading)
    parts = [found[start : start + size] for start in range(0, len(found), size)]
    days = [acquisition.day]
    if len(parts) > 1:
        days = [date_in_name(part[0].label) for part in parts]
        if not all(days):
            days = [acquisition.day, *[None] * (len(parts) - 1)]
    chosen = [
        tuple(part[at] for at in _choose(file, [{one.name} for one in part], reading))
        for part in parts
    ]
    return list(zip(days, chosen, strict=True))


def _channel(file: Path, raster: Any, number: int) -> Channel:
    at = number - 1
    if raster.dtypes[at].startswith("complex") or raster.transform.is_degenerate:
        raise KilnlineError(f"{file}: needs real values and a pixel size. Convert it.")
    label = raster.descriptions[at] or ""
    stored = (raster.dtypes[at], raster.nodatavals[at], raster.scales[at], raster.offsets[at])
    name = band_key(without_date(label))
    return Channel(file, number, label, name, Grid.of(raster), *stored, raster.units[at] or "")


def _bands_per_date(file: Path, found: list[Channel], reading: Reading) -> int:
    count, names = len(found), [one.name for one in found]
    if size := reading.bands_per_date:
        if count % size:
            raise KilnlineError(
                f"{file} has {count} bands, which is no multiple of {size}. "
                f"Correct {reading.option('bands_per_date')}."
            )
        return size
    if count == reading.channels:
        return count
    days = [date_in_name(one.label) for one in found]
    size = days.count(days[0]) if all(days) else len(set(names))
    if all(days) and days == [day for day in dict.fromkeys(days) for _ in range(size)]:
        return size
    if all(names) and names == names[:size] * (count // size):
        return size
    is_unexplained = not (reading.bands or reading.trained_choice or any(names))
    if is_unexplained and count > _MOST_SPECTRAL_BANDS and count % reading.channels == 0:
        return reading.channels
    return count


def _choose(
    file: Path, names: list[set[str]], reading: Reading, usual: Sequence[str] = ()
) -> list[int]:
    """Places in a list of bands, each of which has some names."""

    def place(band: int | str) -> int | None:
        if isinstance(band, int):
            return band - 1 if 1 <= band <= len(names) else None
        keys = ("nir", "nir_narrow", "nir_broad") if band_key(band) == "nir" else (band_key(band),)
        return next(
            (at for key in keys for at, own in enumerate(names) if key and key in own), None
        )

    key = reading.option("bands")
    wanted = reading.bands
    if not wanted:
        fallbacks = (usual, reading.trained_choice) if len(names) != reading.channels else (usual,)
        for choice in (reading.trained_names, *fallbacks):
            places = [*map(place, choice)]
            if None not in places and len(set(places)) == reading.channels:
                return places  # type: ignore[return-value]
        wanted = usual if len(usual) == reading.channels else ()
    if not wanted and len(names) != reading.channels:
        other = " or set mae.data.channels" * (reading.prefix == PARAMS)
        raise KilnlineError(
            f"{file}: expected {reading.channels} bands but found {len(names)}. Choose bands by "
            f"name or number with {key}{other}. If it stacks several dates, set "
            f"{reading.option('bands_per_date')}."
        )
    for band in wanted:
        if place(band) is None:
            has = ", ".join("/".join(sorted(own)) or str(at) for at, own in enumerate(names, 1))
            raise KilnlineError(
                f"{file} has no band {band}; it has {has}. Add that band, or choose others "
                f"with {key}."
            )
    return [*map(place, wanted)] if wanted else [*range(len(names))]  # type: ignore[list-item]


def _of_scene(scene: Scene, reading: Reading) -> tuple[Channel, ...]:
    product = scene.product
    names = [{label, product.bands.get(label, label)} for label, _ in scene.bands]
    # Here a number is the product's own: 4 is B04, whichever other files were fetched.
    bands = [f"B{band}" if isinstance(band, int) else band for band in reading.bands]
    usual = PRITHVI_BANDS if product.bands else ()
    channels = []
    for at in _choose(scene.path, names, replace(reading, bands=bands), usual):
        label, file = scene.bands[at]
        with opened(file) as raster:
            channel = _channel(file, raster, 1)
        channel = channel._replace(label=label, name=product.bands.get(label, label))
        if channel.nodata is None:
            channel = channel._replace(nodata=product.fill)
        # A file's own tags come first, and one of floats has been converted already.
        is_raw = (channel.scale, channel.offset) == (1, 0) and "int" in channel.dtype
        if is_raw and product.scale:
            channel = channel._replace(scale=product.scale, offset=product.offset)
        channels.append((channel, is_raw))
    if product == SENTINEL_2 and (raw := [one for one, is_raw in channels if is_raw]):
        offsets = sentinel_offsets(scene) or _no_offsets(scene, raw)
        return tuple(
            one._replace(offset=offsets[one.label]) if one in raw else one for one, _ in channels
        )
    return tuple(one for one, _ in channels)


def _no_offsets(scene: Scene, channels: list[Channel]) -> dict[str, float]:
    """Dark pixels prove that nothing was added. Bright ones prove nothing."""
    for channel in channels:
        values = sample(channel.file, 1)
        if (values[values > 0] < _DARK).sum() > 0.01 * (values > 0).sum():
            return {one.label: 0.0 for one in channels}
    raise KilnlineError(
        f"{channels[0].file}: nothing says whether 1,000 was added to its numbers. Put the "
        f"product's {SENTINEL_METADATA} in {scene.path.parent}, or keep the product's name, with "
        "its _N0500_ or the like, as the folder's."
    )
