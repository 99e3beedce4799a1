"""Seeded six-band landscapes whose seasons follow latitude and date."""

import numpy as np

from kilnline.branches.mae.data.chips import Chip

DESCRIPTION = (
    "Synthetic six-band landscapes: fields, forest, water and towns, with seasons that follow "
    "latitude and date. No pixel is a real observation."
)
SITE = "synthetic"
DTYPE = np.dtype(np.int16)

# Reflectance x 10000: blue, green, red, narrow NIR, SWIR1, SWIR2.
_LEAF = np.array([250, 600, 300, 4600, 1700, 700])
_SNOW = np.array([6500, 6600, 6500, 5800, 700, 600])
_HAZE = np.array([1.0, 0.75, 0.55, 0.3, 0.15, 0.1])
_COVERS = {  # share of the parcels, bare spectrum, least and most leaf, spread of the peak in days
    "crop": (0.45, (900, 1250, 1550, 2400, 3200, 2600), 0.05, 0.95, 45),
    "grass": (0.18, (700, 1000, 1200, 2300, 3000, 2000), 0.35, 0.8, 15),
    "broadleaf": (0.14, (400, 550, 650, 1700, 1900, 1200), 0.15, 0.9, 6),
    "conifer": (0.09, (200, 300, 250, 1200, 700, 400), 0.3, 0.4, 6),
    "water": (0.06, (450, 550, 350, 150, 80, 50), 0.0, 0.0, 0),
    "town": (0.08, (1300, 1450, 1600, 2000, 2300, 2100), 0.05, 0.15, 10),
}
_SHARE, _BARE, _LEAST, _MOST, _SPREAD = map(np.array, zip(*_COVERS.values(), strict=True))
_PARCEL_SIDE = 11  # pixels, on average
_NORTHERN_PEAK = 200  # the greenest day of the year
_YEAR = 365
_SENSOR_NOISE = 25
_CLOUDY_SHARE = 0.15


def landscape(seed: int, number: int, dates: int, size: int) -> Chip:
    """Make one chip. Each pixel mixes its parcel's bare soil with leaves, snow and haze."""
    rng = np.random.default_rng([seed, number])
    latitude = rng.uniform(-55, 68)
    longitude = rng.uniform(-180, 180)
    elapsed = rng.integers(8 * _YEAR) + rng.integers(15, 75, dates).cumsum()
    day = elapsed % _YEAR + 1
    from_peak = day[:, None] - _NORTHERN_PEAK - (_YEAR / 2 if latitude < 0 else 0)
    seasonality = min(abs(latitude) / 40, 1.0)

    # Each parcel has one cover, whose leaves come and go with the season.
    parcel = _parcels(rng, size)
    count = parcel.max() + 1
    cover = rng.choice(len(_COVERS), count, p=rng.dirichlet(8 * _SHARE))
    phase = 2 * np.pi * (from_peak - rng.normal(0, _SPREAD[cover])) / _YEAR
    growth = 0.6 + seasonality * (((1 + np.cos(phase)) / 2) ** 1.5 - 0.6)
    leaf = (_LEAST[cover] + (_MOST - _LEAST)[cover] * growth)[:, parcel]
    leaf = np.clip(leaf * (1 + 0.12 * _smooth(rng, size, 2)), 0, 1)[:, None]
    bare = _BARE[cover] * rng.lognormal(0, 0.15, (count, 1)) * rng.lognormal(0, 0.06, 6)
    ground = bare[parcel].transpose(2, 0, 1) * (1 + 0.08 * _smooth(rng, size, 1))
    pixels = ground * (1 - leaf) + _LEAF[:, None, None] * leaf

    # Snow, shade, haze and noise lie over the ground.
    relief = _smooth(rng, size, 5)
    winter = -np.cos(2 * np.pi * from_peak / _YEAR)[..., None, None]
    snow = np.clip((abs(latitude) - 68) / 12 + winter + 0.15 * relief, 0, 0.8)
    pixels += (_SNOW[:, None, None] - pixels) * snow
    pixels *= 1 + (0.05 + 0.03 * seasonality * winter) * relief  # a low sun casts more shade
    pixels += rng.exponential(80, (dates, 1, 1, 1)) * _HAZE[:, None, None]
    pixels += rng.normal(0, _SENSOR_NOISE, pixels.shape)

    usable = np.ones((dates, size, size), bool)
    for cloudy in np.flatnonzero(rng.random(dates) < _CLOUDY_SHARE):
        cloud = _smooth(rng, size, 4)
        usable[cloudy] = cloud <= np.quantile(cloud, rng.uniform(0.6, 0.95))
    time = np.stack([2016 + elapsed // _YEAR, day], 1)
    pixels = pixels.clip(0, 10_000).round().astype(DTYPE)
    return Chip(SITE, pixels, usable, time, np.array([latitude, longitude]))


def _parcels(rng: np.random.Generator, size: int) -> np.ndarray:
    """Number each pixel's parcel. Strips run at a random angle, each cut at its own places."""
    angle = rng.uniform(0, np.pi)
    rows, columns = np.mgrid[:size, :size] + 0.6 * _smooth(rng, size, 4)
    across = rows * np.cos(angle) + columns * np.sin(angle)
    along = columns * np.cos(angle) - rows * np.sin(angle)
    cuts = 6 * size // _PARCEL_SIDE + 2
    strip = np.digitize(across, (rng.uniform(0.5, 1.5, cuts) * _PARCEL_SIDE).cumsum() - 2 * size)
    length = rng.uniform(0.7, 2, cuts + 1) * _PARCEL_SIDE
    shift = rng.random(cuts + 1)
    segment = np.floor(along / length[strip] + shift[strip])
    _, numbers = np.unique(strip * 8 * size + segment, return_inverse=True)
    return numbers.reshape(size, size)


def _smooth(rng: np.random.Generator, size: int, scale: float) -> np.ndarray:
    """Draw noise of about unit spread, blurred over `scale` pixels."""
    margin = int(3 * scale)
    distance = np.arange(size)[:, None] - np.arange(-margin, size + margin)
    blur = np.exp(-0.5 * (distance / scale) ** 2)
    blur /= np.linalg.norm(blur, axis=1, keepdims=True)
    return blur @ rng.standard_normal((size + 2 * margin,) * 2) @ blur.T
