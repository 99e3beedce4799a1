"""The builtin source: seeded scenes of the 30 types, and random ones beyond them."""

import zlib
from typing import NamedTuple

import numpy as np

from kilnline.branches.physics.data.scene import Material, Scene
from kilnline.branches.physics.simulation.recipes import RECIPES
from kilnline.branches.physics.simulation.sketch import Sketch, polar

RANDOM = "random"
TANGLED = "tangled"


class Order(NamedTuple):
    split: str
    type: str
    number: int
    seed: int
    frames: int


def simulate(order: Order) -> Scene:
    labels = zlib.crc32(f"{order.split}/{order.type}".encode())
    sketch = Sketch(np.random.default_rng([order.seed, labels, order.number]))
    recipe = {RANDOM: _random, TANGLED: _tangled, **RECIPES}[order.type]
    recipe(sketch, sketch.difficulty)
    return sketch.simulate(order.type, order.frames)


def _any_surface(s: Sketch) -> tuple[float, float]:
    """Draw a friction and an elasticity."""
    return s.between(0, 1), s.between(0, 1) ** 0.5


def _any_material(s: Sketch) -> Material:
    mass = float(np.exp(s.around(0.7, 1.5)))
    return mass, *_any_surface(s)


def _random(s: Sketch, d: int) -> None:
    """Anything thrown about a box. The recipes are mostly at rest and cover few materials."""

    def anywhere() -> tuple[float, float]:
        return s.between(50, 750), s.between(90, 550)

    if s.rng.random() < 0.4:
        s.gravity = polar(s.rng.choice((0, s.between(0, 1500))), s.between(0, 360))
    s.tub(_any_surface(s))
    s.lid(_any_surface(s))
    for _ in range(s.rng.integers(4)):
        start = anywhere()
        s.path(start, polar(s.between(40, 400), s.between(0, 360), start), surface=_any_surface(s))
    for _ in range(s.rng.integers(5)):
        s.peg(anywhere(), s.between(4, 30), _any_surface(s))
    box_share = s.rng.choice((0, 0.3, 0.7))
    hung_share = s.rng.choice((0, 0, 0.4))
    for _ in range(6 + 2 * d):
        at = anywhere()
        material = _any_material(s)
        velocity = polar(s.between(0, 900), s.between(0, 360))
        spin = s.around(0, 8)
        if s.rng.random() < box_share:
            size = (s.between(8, 70), s.between(8, 45))
            s.box(at, size, material, velocity, spin, s.between(0, 3.2))
        elif s.rng.random() < hung_share:
            anchor = polar(s.between(60, 300), s.around(90, 90), at)
            s.hang(s.disc(at, s.between(8, 30), material), anchor)
        else:
            s.disc(at, s.between(5, 30), material, velocity, spin)


def _tangled(s: Sketch, d: int) -> None:
    """Small clusters of any shapes, pinned together or piled up, in a narrow box."""

    def body(at: tuple[float, float], speed: float) -> int:
        material = _any_material(s)
        velocity = polar(s.between(0, speed), s.between(0, 360))
        if s.rng.random() < 0.25:
            size = (s.between(10, 50), s.between(10, 40))
            return s.box(at, size, material, velocity, s.around(0, 4), s.between(0, 3.2))
        return s.disc(at, s.between(8, 28), material, velocity, s.around(0, 4))

    s.gravity = polar(s.between(100, 1500), s.around(-90, 40))
    right = s.between(200, 500)
    s.path((10, 50), (right, 50), (right, 590), (10, 590), (10, 50), surface=_any_surface(s))
    for _ in range(3 + d):
        at = (s.between(70, right - 60), s.between(110, 530))
        speed = s.rng.choice((20, 150, 700))
        is_pinned = s.rng.random() < 0.5
        last = body(at, speed)
        for _ in range(s.rng.integers(1, 3)):
            at = polar(s.between(45, 70) if is_pinned else s.between(5, 45), s.between(0, 360), at)
            earlier = last
            last = body(at, speed)
            if is_pinned:
                s.link(earlier, last)
