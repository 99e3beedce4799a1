"""Which bands of which files make a model's channels, and what their numbers mean."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date
from typing import Any, NamedTuple

from kilnline.branches.mae.data.units import PRITHVI_BANDS, UNITS_PER_REFLECTANCE
from kilnline.branches.mae.sources.acquisitions import Acquisition
from kilnline.branches.mae.sources.dates import date_in_name, without_date
from kilnline.branches.mae.sources.grids import Grid
from kilnline.branches.mae.sources.offsets import ADDED, Basis, has_lost_offset, sentinel_offsets
from kilnline.branches.mae.sources.products import SENTINEL_PRODUCTS, Scene, band_key
from kilnline.branches.mae.sources.rasters import opened
from kilnline.branches.mae.sources.urls import RasterFile, Url
from kilnline.core.errors import KilnlineError, Wording

PARAMS = "mae.data."
_MOST_SPECTRAL_BANDS = 13  # Sentinel-2's. Above it, a multiple of the channels is dates.


@dataclass(frozen=True)
class Reading:
    """How images are to be read, by the ingest stage or for a trained model."""

    channels: int
    bands: Sequence[int | str] = ()  # the user's choice, by number from 1 or by name
    bands_per_date: int | None = None
    nodata: float | None = None
    sentinel_offset: int | None = None  # of the scenes whose pixels do not tell
    applies_tags: bool = True  # false for a model whose band statistics are at version 1
    trained_names: Sequence[str] = ()  # the model's own bands, taken where a file has them all
    trained_choice: Sequence[int | str] = ()  # what its training chose from files with more bands
    prefix: str = PARAMS  # of a setting's name, where the user gives it

    def option(self, name: str) -> str:
        """Return a setting's name as this user would give it: as a param or as a flag."""
        if self.prefix == "--":
            return f"--{name.replace('_', '-')}"
        return self.prefix + name

    @property
    def offset_advice(self) -> Wording:
        return (
            f"Set {self.option('sentinel_offset')} to {ADDED} if such scenes have the offset, or "
            "to 0 if they do not."
        )


class Channel(NamedTuple):
    file: RasterFile
    number: int  # in that file, from 1
    label: str  # as the file calls it; may be empty
    name: str  # its common name, or else the label normalised
    grid: Grid
    dtype: str
    nodata: float | None
    scale: float  # the physical value is the stored number * scale + offset
    offset: float
    unit: str
    offset_basis: Basis = Basis.CERTAIN

    @property
    def is_scaled(self) -> bool:
        return self.scale != 1 or self.offset != 0

    @property
    def conversion(self) -> tuple[float, float]:
        """The gain and shift that give our units. Without a scale or offset, numbers stay."""
        if not self.is_scaled:
            return 1.0, 0.0
        # They are rounded, since tags often went through float32.
        gain = float(f"{self.scale * UNITS_PER_REFLECTANCE:.7g}")
        shift = float(f"{self.offset * UNITS_PER_REFLECTANCE:.7g}")
        return gain, shift


def dated_channels(
    acquisition: Acquisition, reading: Reading
) -> list[tuple[date | None, tuple[Channel, ...]]]:
    """Return the date and its channels: once, or once for each date that a file stacks as bands."""
    if acquisition.scene:
        return [(acquisition.day, _scene_channels(acquisition.scene, reading))]
    (file,) = acquisition.rasters()
    with opened(file) as raster:
        bands = [_channel(file, raster, number) for number in raster.indexes]
        ends_in_alpha = raster.colorinterp[-1].name == "alpha"
    if ends_in_alpha and len(bands) == reading.channels + 1 and not reading.bands:
        bands.pop()

    size = _bands_per_date(file, bands, reading)
    groups = [bands[start : start + size] for start in range(0, len(bands), size)]
    days = [date_in_name(group[0].label) for group in groups]
    if len(groups) == 1 or not all(days):
        days = [acquisition.day] + [None] * (len(groups) - 1)
    dated = []
    for day, group in zip(days, groups, strict=True):
        chosen = _choose_bands(file, [{band.name} for band in group], reading)
        dated.append((day, tuple(group[index] for index in chosen)))
    return dated


def _channel(file: RasterFile, raster: Any, number: int) -> Channel:
    index = number - 1
    if raster.dtypes[index].startswith("complex") or raster.transform.is_degenerate:
        raise KilnlineError(f"{file}: needs real values and a pixel size. Convert it.")
    label = raster.descriptions[index] or ""
    return Channel(
        file=file,
        number=number,
        label=label,
        name=band_key(without_date(label)),
        grid=Grid.of(raster),
        dtype=raster.dtypes[index],
        nodata=raster.nodatavals[index],
        scale=raster.scales[index],
        offset=raster.offsets[index],
        unit=raster.units[index] or "",
    )


def _bands_per_date(file: RasterFile, bands: list[Channel], reading: Reading) -> int:
    """Return how many of a file's bands belong to each date: all, unless it stacks dates."""
    count = len(bands)
    if reading.bands_per_date:
        if count % reading.bands_per_date:
            raise KilnlineError(
                f"{file} has {count} bands, which is no multiple of {reading.bands_per_date}. "
                f"Correct {reading.option('bands_per_date')}."
            )
        return reading.bands_per_date
    if count == reading.channels:
        return count

    names = [band.name for band in bands]
    days = [date_in_name(band.label) for band in bands]
    size = days.count(days[0]) if all(days) else len(set(names))
    dates_in_equal_runs = days == [day for day in dict.fromkeys(days) for _ in range(size)]
    names_repeat = names == names[:size] * (count // size)
    if (all(days) and dates_in_equal_runs) or (all(names) and names_repeat):
        return size
    is_unexplained = not (reading.bands or reading.trained_choice or any(names))
    if is_unexplained and count > _MOST_SPECTRAL_BANDS and count % reading.channels == 0:
        return reading.channels
    return count


def _choose_bands(
    file: RasterFile,
    names: list[set[str]],
    reading: Reading,
    usual: Sequence[str] = (),
    how_to_add: str = Wording("Add that band"),
) -> list[int]:
    """Return the index of each channel among the bands, each of which goes by some `names`.

    The user's choice comes first, then the model's, then the product's `usual` bands.
    """
    wanted = reading.bands or _default_choice(names, reading, usual)
    key = reading.option("bands")
    if not wanted:
        if len(names) == reading.channels:
            return list(range(len(names)))
        if reading.prefix == PARAMS:
            key += " or set mae.data.channels"
        raise KilnlineError(
            f"{file}: expected {reading.channels} bands but found {len(names)}. Choose bands by "
            f"name or number with {key}. If it stacks several dates, set "
            f"{reading.option('bands_per_date')}."
        )
    indices = []
    for band in wanted:
        index = _find_band(band, names)
        if index is None:
            known = ["/".join(sorted(own)) or str(number) for number, own in enumerate(names, 1)]
            raise KilnlineError(
                f"{file} has no band {band}; it has {', '.join(known)}. {how_to_add}, or choose "
                f"others with {key}."
            )
        indices.append(index)
    return indices


def _default_choice(
    names: list[set[str]], reading: Reading, usual: Sequence[str]
) -> Sequence[int | str]:
    """Return the bands to read when the user names none. Empty means all, as they stand."""
    choices: list[Sequence[int | str]] = [reading.trained_names, usual]
    if len(names) != reading.channels:
        choices.append(reading.trained_choice)
    for choice in choices:
        indices = {_find_band(band, names) for band in choice}
        if None not in indices and len(indices) == reading.channels:
            return choice
    # One of the usual bands is missing, and choosing them makes the error say which.
    return usual if len(usual) == reading.channels else ()


def _find_band(band: int | str, names: list[set[str]]) -> int | None:
    if isinstance(band, int):
        return band - 1 if 1 <= band <= len(names) else None
    key = band_key(band)
    keys = ("nir", "nir_narrow", "nir_broad") if key == "nir" else (key,)
    for key in keys:
        for index, own in enumerate(names):
            if key and key in own:
                return index
    return None


def _scene_channels(scene: Scene, reading: Reading) -> tuple[Channel, ...]:
    """Open the chosen bands of a scene, and give them their product's names, fill and scale."""
    product = scene.product
    channels = []
    for label, file in _scene_bands(scene, reading):
        with opened(file) as raster:
            channel = _channel(file, raster, 1)
        nodata = product.fill if channel.nodata is None else channel.nodata
        name = product.bands.get(label, label)
        channels.append(channel._replace(label=label, name=name, nodata=nodata))
    if product in SENTINEL_PRODUCTS:
        channels = _without_stale_offset(scene, channels)

    # A file's own tags come first, and one of floats has been converted already.
    raw = [
        channel.label for channel in channels if "int" in channel.dtype and not channel.is_scaled
    ]
    if not raw or product.scale is None:
        return tuple(channels)
    offsets = dict.fromkeys(raw, product.offset)
    basis = Basis.CERTAIN
    if product in SENTINEL_PRODUCTS:
        given = reading.sentinel_offset
        offsets, basis = sentinel_offsets(scene, raw, given, reading.offset_advice)
    for index, channel in enumerate(channels):
        if channel.label in raw:
            channels[index] = channel._replace(
                scale=product.scale, offset=offsets[channel.label], offset_basis=basis
            )
    return tuple(channels)


def _without_stale_offset(scene: Scene, channels: list[Channel]) -> list[Channel]:
    """Drop a tag of Sentinel-2's offset that the pixels disprove, such as a catalogue's."""
    tagged = [channel.label for channel in channels if channel.conversion == (1, -ADDED)]
    if not (tagged and has_lost_offset(scene, tagged)):
        return channels
    return [
        channel._replace(offset=0.0, offset_basis=Basis.REMOVED)
        if channel.label in tagged
        else channel
        for channel in channels
    ]


def _scene_bands(scene: Scene, reading: Reading) -> list[tuple[str, RasterFile]]:
    common_names = scene.product.bands
    names = [{label, common_names.get(label, label)} for label, _ in scene.bands]
    # Here a number is the product's own: 4 is B04, whichever other files were fetched.
    bands = [f"B{band}" if isinstance(band, int) else band for band in reading.bands]
    usual = PRITHVI_BANDS if common_names else ()
    is_remote = isinstance(scene.bands[0][1], Url)
    how_to_add = (
        Wording("Give each band's URL a row in the manifest")
        if is_remote
        else Wording("Add that band")
    )
    chosen = _choose_bands(scene.path, names, replace(reading, bands=bands), usual, how_to_add)
    return [scene.bands[index] for index in chosen]
