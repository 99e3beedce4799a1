"""What kind of scenes a model was trained on, and where another scene lies outside them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from kilnline.branches.physics.data.scene import Scene, is_round
from kilnline.core.errors import Wording
from kilnline.scoring.evaluation import Cell, Table

Ranges = Mapping[str, Sequence[float]]  # by quantity, the least and the most
RANGES_KEY = "scene_ranges"  # in an export's manifest


class _Quantity(NamedTuple):
    label: str
    unit: str
    leeway: float  # the factor by which a value may leave the range
    has_floor: bool = False  # whether a small value is strange too


_QUANTITIES = {
    "size": _Quantity("a body's width", " px", 2, has_floor=True),
    "timestep": _Quantity("the timestep", " s", 1.03, has_floor=True),
    "gravity": _Quantity("gravity", " px/s^2", 1.5),
    "speed": _Quantity("a body's speed", " px/s", 1.5),
    "friction": _Quantity("friction", "", 1.1),
    "elasticity": _Quantity("elasticity", "", 1.1),
}
# For exports that recorded none: about what the public data set and our simulator cover.
USUAL: Ranges = {
    "size": (6, 70),
    "timestep": (1 / 60, 1 / 60),
    "gravity": (0, 1500),
    "speed": (0, 4000),
    "friction": (0, 1),
    "elasticity": (0, 1),
}
_EARTH = 9.81  # metres a second squared
_PIXELS_IN_A_METRE = 100  # in the public data set


def _measured(scene: Scene) -> dict[str, np.ndarray]:
    bodies = scene.bodies
    shapes = np.concatenate([scene.bodies, scene.statics])
    return {
        "size": 2 * np.where(is_round(bodies), bodies["radius"], bodies["half"].min(1)),
        "timestep": np.array([scene.timestep]),
        "gravity": np.array([math.hypot(*scene.gravity)]),
        "speed": np.hypot(scene.states[..., 3], scene.states[..., 4]),
        "friction": shapes["friction"],
        "elasticity": shapes["elasticity"],
    }


def ranges_of(scenes: Iterable[Scene]) -> dict[str, list[float]]:
    ranges = {name: [math.inf, 0.0] for name in _QUANTITIES}
    for scene in scenes:
        for name, values in _measured(scene).items():
            low, high = ranges[name]
            ranges[name] = [min(low, float(values.min())), max(high, float(values.max()))]
    return {name: [float(f"{end:.4g}") for end in ends] for name, ends in ranges.items()}


def ranges_table(ranges: Ranges) -> Table:
    rows: list[list[Cell]] = []
    for name, quantity in _QUANTITIES.items():
        rows.append([quantity.label, _span(ranges[name], quantity.unit)])
    return Table("", ["quantity", "in the training scenes"], rows)


def outside(scene: Scene, ranges: Ranges, scale: float = 1.0) -> list[Wording]:
    """Return a sentence for each quantity that is out of range. `scene` is already in pixels."""
    sentences = []
    for name, values in _measured(scene).items():
        quantity = _QUANTITIES[name]
        low, high = ranges[name]
        if quantity.has_floor and values.min() < low / quantity.leeway:
            found = values.min()
        elif values.max() > high * quantity.leeway:
            found = values.max()
        else:
            continue
        sentence = (
            f"{quantity.label} is {found:.4g}{quantity.unit}, but the model was trained on "
            f"{_span(ranges[name], quantity.unit)}."
        )
        if name == "size" and not low <= np.median(values) <= high:
            better = scale * _fitting_factor(scene, float(np.median(values)), low, high)
            sentence += f" If lengths are not in pixels, give a scale, as in --scale {better:g}."
        sentences.append(Wording(sentence))
    return sentences


def _fitting_factor(scene: Scene, size: float, low: float, high: float) -> float:
    """Suggest a scale that brings bodies of this size into the range from `low` to `high`."""
    has_earths_gravity = abs(math.hypot(*scene.gravity) / _EARTH - 1) < 0.05
    if has_earths_gravity and low <= _PIXELS_IN_A_METRE * size <= high:
        return _PIXELS_IN_A_METRE
    return float(f"{math.sqrt(low * high) / size:.1g}")


def _span(ends: Sequence[float], unit: str) -> str:
    """Write a range as "1 to 2 px", or as one value if its ends are alike."""
    return " to ".join(dict.fromkeys(f"{end:.4g}" for end in ends)) + unit
