"""Images are pooled only if their units and bands agree."""

from collections import defaultdict
from collections.abc import Sequence

from kilnline.branches.mae.data.units import LARGEST_FACTOR, Summary, summary
from kilnline.branches.mae.sources.images import Image, read_area
from kilnline.branches.mae.sources.products import COMMON_NAMES
from kilnline.core.errors import KilnlineError

# Files that are stored differently are held closer: Landsat's raw numbers are about 5 times ours.
_FACTOR_BETWEEN_ENCODINGS = 4


def sampled(image: Image) -> Summary | None:
    area = image.grid.area
    return summary(image.name, *read_area(image, area, area.sample_shape()))


def require_same_units(images: Sequence[Image]) -> None:
    units = {channel.unit.casefold(): image for image in images for channel in image.channels[:1]}
    if len(named := [*filter(None, units)]) > 1:
        raise KilnlineError(
            f"{units[named[0]].name} is in {named[0]!r} but {units[named[1]].name} is in "
            f"{named[1]!r}. Convert them to the same units."
        )
    encodings = defaultdict(list)
    for image in images:
        if (found := sampled(image)) and found.level:
            encodings[image.stored_type, image.conversion is None].append(found)
    every = [one for own in encodings.values() for one in own]
    typical = [_typical(own) for own in encodings.values()]
    pairs = [(one, typical[0], _FACTOR_BETWEEN_ENCODINGS) for one in typical]
    middle = _typical(every) if every else None
    pairs += [(one, middle, LARGEST_FACTOR) for one in every if middle]
    for one, other, factor in pairs:
        if not 1 / factor < one.level / other.level < factor:
            raise KilnlineError(
                f"{one.name} has values up to about {one.level:.4g}, but {other.name} up to about "
                f"{other.level:.4g}: their units differ. Convert them to the same units, such as "
                "reflectance x 10000, or tag each with the scale and offset that give reflectance."
            )


def _typical(summaries: list[Summary]) -> Summary:
    return sorted(summaries, key=lambda one: one.level)[len(summaries) // 2]


def common_names(images: Sequence[Image], trained: Sequence[str] = ()) -> list[str]:
    """The channels' names, where all images that name them agree; and otherwise none."""
    orders = {tuple(trained): "the model"} if trained else {}
    for image in images:
        if all(names := tuple(channel.name for channel in image.channels)):
            orders.setdefault(names, image.name)
    reading = images[0].reading
    is_by_number = reading.bands and all(isinstance(band, int) for band in reading.bands)
    is_checked = not is_by_number or any(image.acquisition.scene for image in images)
    for first in orders if is_checked else ():
        for other in orders:
            if any(_clashes(a, b, first, other) for a, b in zip(first, other, strict=True)):
                raise KilnlineError(
                    f"{orders[first]} has the bands {', '.join(first)}, but {orders[other]} has "
                    f"{', '.join(other)}. Choose bands that they share, by name, with "
                    f"{reading.option('bands')}; or give numbers there to take them as they stand."
                )
    return [*next(iter(orders))] if len(orders) == 1 else []


def _clashes(a: str, b: str, first: tuple[str, ...], other: tuple[str, ...]) -> bool:
    """B02 may well be blue. But a name must keep its place, and red is not green."""
    are_known = {a, b} <= COMMON_NAMES and not (a.startswith("nir") and b.startswith("nir"))
    return a != b and (are_known or a in other or b in first)
