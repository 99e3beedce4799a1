"""Images are pooled only if their units, offsets and bands agree."""

import itertools
import sys
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from kilnline.branches.mae.data.units import LARGEST_FACTOR, Summary, summary
from kilnline.branches.mae.sources.images import Image, by_site, read_area
from kilnline.branches.mae.sources.offsets import ADDED, Basis
from kilnline.branches.mae.sources.products import COMMON_NAMES
from kilnline.core.errors import KilnlineError, Wording

# Files that are stored differently are held closer: Landsat's raw numbers are about 5 times ours.
_FACTOR_BETWEEN_ENCODINGS = 4
_CLEARLY_NEARER = 0.5  # one offset wins if it leaves at most this share of the other's difference


def sampled(image: Image) -> Summary | None:
    """Summarise some pixels from all over the image. None means that none of them is usable."""
    area = image.grid.area
    pixels, usable = read_area(image, area, area.sample_shape())
    return summary(image.name, pixels, usable)


def require_same_units(images: Sequence[Image]) -> None:
    """Refuse images whose unit tags differ, or whose values are of quite different sizes."""
    by_unit = {image.channels[0].unit.casefold(): image for image in images}
    units = [unit for unit in by_unit if unit]
    if len(units) > 1:
        raise KilnlineError(
            f"{by_unit[units[0]].name} is in {units[0]!r} but {by_unit[units[1]].name} is in "
            f"{units[1]!r}. Convert them to the same units."
        )
    by_encoding = defaultdict(list)
    for image in images:
        values = sampled(image)
        if values and values.level:
            by_encoding[image.stored_type, image.conversion is None].append(values)
    if not by_encoding:
        return
    typical = [_median_summary(own) for own in by_encoding.values()]
    for values in typical:
        _require_similar_level(values, typical[0], _FACTOR_BETWEEN_ENCODINGS)
    summaries = list(itertools.chain(*by_encoding.values()))
    middle = _median_summary(summaries)
    for values in summaries:
        _require_similar_level(values, middle, LARGEST_FACTOR)


def _median_summary(summaries: list[Summary]) -> Summary:
    return sorted(summaries, key=lambda values: values.level)[len(summaries) // 2]


def _require_similar_level(first: Summary, other: Summary, factor: float) -> None:
    if not 1 / factor < first.level / other.level < factor:
        raise KilnlineError(
            f"{first.name} has values up to about {first.level:.4g}, but {other.name} up to about "
            f"{other.level:.4g}: their units differ. Convert them to the same units, such as "
            "reflectance x 10000, or tag each with the scale and offset that give reflectance."
        )


def check_offsets(images: Sequence[Image]) -> None:
    """Test each Sentinel-2 offset that was only assumed, and say what was found.

    An assumption is refused where the scene's own ground on other dates speaks against it, or where
    it takes the offset to be there although the provider took it off other scenes.
    """
    removed = [image for image in images if _basis(image) is Basis.REMOVED]
    unconfirmed = []
    for own in by_site(images).values():
        unconfirmed += _unconfirmed_offsets(own)
    with_offset = [image for image in unconfirmed if image.channels[0].offset]
    without_offset = [image for image in unconfirmed if not image.channels[0].offset]
    advice = images[0].reading.offset_advice
    if removed and with_offset:
        raise KilnlineError(
            f"{with_offset[0].name} should have Sentinel-2's offset of 1,000 by its date, but the "
            f"provider took it off {removed[0].name}, and these pixels do not tell. {advice}"
        )
    overruled = [image for image in images if _basis(image) is Basis.OVERRULED]
    _note(overruled, Wording("state an offset of 1,000, which is not subtracted, since you gave 0"))
    unsure = "neither show nor state whether they have the offset of 1,000"
    _note(
        removed,
        Wording("have dark pixels, so the offset of 1,000 is off already and is not subtracted"),
    )
    _note(
        with_offset,
        Wording(f"{unsure}. It is subtracted, as ESA's scenes of that date need. {advice}"),
    )
    _note(
        without_offset,
        Wording(f"{unsure}. Earth Search mostly takes it off, so they stay. {advice}"),
    )


def _basis(image: Image) -> Basis:
    return image.channels[0].offset_basis


def _note(images: list[Image], text: str) -> None:
    if images:
        example = images[0].file.stem
        print(f"{len(images)} Sentinel-2 scenes, such as {example}, {text}", file=sys.stderr)


def _unconfirmed_offsets(images: list[Image]) -> list[Image]:
    """Return those images of one site whose assumed offset its other dates do not confirm."""
    doubted = {Basis.USUAL}
    if any(_basis(image) is Basis.REMOVED for image in images):
        doubted.add(Basis.STATED)  # a provider who removes the offset may leave the metadata
    assumed = [image for image in images if _basis(image) in doubted]
    if not assumed:
        return []
    certain = [sampled(image) for image in images if _basis(image) not in doubted]
    known_medians = np.array([values.medians for values in certain if values])
    unconfirmed = []
    for image in assumed:
        values = sampled(image)
        if values is None:  # all cloud, so its offset does not matter
            continue
        if not known_medians.size:
            unconfirmed.append(image)
            continue
        change = ADDED if image.channels[0].offset else -ADDED
        as_assumed = np.abs(values.medians - known_medians).mean(1).min()
        otherwise = np.abs(values.medians + change - known_medians).mean(1).min()
        if otherwise < _CLEARLY_NEARER * as_assumed:
            likely = "has lost" if change > 0 else "still has"
            raise KilnlineError(
                f"{image.name} differs by about 1,000 from the same ground on other dates, so it "
                f"probably {likely} Sentinel-2's offset. {image.reading.offset_advice}"
            )
        if as_assumed >= _CLEARLY_NEARER * otherwise:
            unconfirmed.append(image)
    return [image for image in unconfirmed if _basis(image) is Basis.USUAL]


def common_names(images: Sequence[Image], trained: Sequence[str] = ()) -> list[str]:
    """Return the channels' names if all images that name them agree, and otherwise none.

    Names that contradict each other, or the `trained` model's, are refused.
    """
    owners = {tuple(trained): "the model"} if trained else {}  # who first has each list of names
    for image in images:
        names = tuple(channel.name for channel in image.channels)
        if all(names):
            owners.setdefault(names, image.name)
    reading = images[0].reading
    is_by_number = reading.bands and all(isinstance(band, int) for band in reading.bands)
    has_scenes = any(image.acquisition.scene for image in images)
    if has_scenes or not is_by_number:
        for first, other in itertools.combinations(owners, 2):
            if _contradict(first, other):
                raise KilnlineError(
                    f"{owners[first]} has the bands {', '.join(first)}, but {owners[other]} has "
                    f"{', '.join(other)}. Choose bands that they share, by name, with "
                    f"{reading.option('bands')}; or give numbers there to take them as they stand."
                )
    if len(owners) != 1:
        return []
    return list(next(iter(owners)))


def _contradict(first: tuple[str, ...], other: tuple[str, ...]) -> bool:
    """B02 may well be blue. But a name must keep its place, and red is not green."""
    for ours, theirs in zip(first, other, strict=True):
        if ours == theirs:
            continue
        has_moved = ours in other or theirs in first
        are_both_infrared = ours.startswith("nir") and theirs.startswith("nir")
        if has_moved or ({ours, theirs} <= COMMON_NAMES and not are_both_infrared):
            return True
    return False
