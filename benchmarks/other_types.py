"""Scenes of types outside the public data set's 30: `python -m benchmarks.other_types FOLDER`.

They are for `kilnline score` alone. No model trains on them, and they choose no setting.
"""

import itertools
import sys
from pathlib import Path

import numpy as np

from kilnline.branches.physics.data.scene import Scene
from kilnline.branches.physics.simulation.sketch import Sketch, polar
from kilnline.branches.physics.sources.packing import scene_text, write_archive

_PER_TYPE, _FRAMES = 4, 124


def brick_wall(s: Sketch, d: int) -> None:
    s.tub()
    for row, place in itertools.product(range(4 + d), range(5)):
        s.box((400 + 41 * place + 20 * (row % 2), 60 + 16 * row), (40, 16), (1, 0.7, 0.1))
    s.disc((150, s.between(90, 160)), 20, (15, 0.5, 0.2), polar(s.between(600, 900), 12))


def box_row(s: Sketch, d: int) -> None:
    s.tub()
    for place in range(6 + 2 * d):
        s.box((220 + 30.5 * place, 67), (30, 30), (s.between(1, 3), 0.2, 0.4))
    s.box((70, 72), (40, 40), (20, 0.2, 0.4), (s.between(400, 700), 0))


def crate_drop(s: Sketch, d: int) -> None:
    s.tub()
    for row, place in itertools.product(range(3 + d), range(5)):
        at = (s.around(310 + 45 * place, 4), 120 + 45 * row)
        s.box(at, (s.between(20, 36), s.between(20, 36)), s.mixed(1, 5), angle=s.around(0, 0.3))


def ball_pit(s: Sketch, d: int) -> None:
    s.path((300, 500), (300, 50), (500, 50), (500, 500))
    for row, place in itertools.product(range(3 + d), range(8)):
        s.disc((s.around(316 + 24 * place, 1), 66 + 24 * row), 11, (1, 0.4, 0.4))
    s.disc((s.around(400, 40), 400), 30, (25, 0.4, 0.2), (0, -300))


def shelves(s: Sketch, d: int) -> None:
    s.tub()
    for level in range(1 + d):
        for side in (-1, 1):
            s.box((500 + side * 45, 77 + 60 * level), (12, 50), (1, 0.7, 0.1))
        s.box((500, 107 + 60 * level), (120, 10), (2, 0.7, 0.1))
    s.disc((150, 120), 15, (5, 0.5, 0.3), polar(s.between(600, 800), s.between(10, 25)))


def rope_bridge(s: Sketch, d: int) -> None:
    s.floor()
    count = 9 + 2 * d
    places = [(200 + 24 * at, 350 - 40 * np.sin(np.pi * at / (count - 1))) for at in range(count)]
    for at, place in enumerate(places):
        s.disc(place, 10, (1, 0.6, 0.2))
        if at:
            s.link(at - 1, at)
    for end in (0, count - 1):
        s.hang(end, places[end], pivot=True)
    s.disc((s.around(200 + 12 * count, 40), 450), 22, (s.between(3, 8), 0.6, 0.2))


def net(s: Sketch, d: int) -> None:
    s.tub()
    side, velocity = 3 + d // 2, polar(s.between(100, 300), s.between(0, 180))
    for row, place in itertools.product(range(side), repeat=2):
        knot = s.disc((350 + 30 * place, 250 + 30 * row), 7, (1, 0.5, 0.3), velocity)
        for other in [knot - 1] * bool(place) + [knot - side] * bool(row):
            s.link(other, knot)
    s.peg((s.around(390, 30), 130), 30, (0.5, 0.3))


def gas(s: Sketch, d: int) -> None:
    s.gravity = (0, 0)
    s.path((250, 150), (550, 150), (550, 450), (250, 450), (250, 150), surface=(0, 1))
    for row, place in itertools.product(range(3 + d), range(6)):
        velocity = polar(s.between(50, 300), s.between(0, 360))
        s.disc((290 + 44 * place, 180 + 34 * row), 9, (1, 0, 0.98), velocity)


TYPES = (brick_wall, box_row, crate_drop, ball_pit, shelves, rope_bridge, net, gas)


def simulate(kind: int, number: int, frames: int = _FRAMES) -> Scene:
    sketch = Sketch(np.random.default_rng([kind, number]))
    TYPES[kind](sketch, sketch.difficulty)
    return sketch.simulate(TYPES[kind].__name__, frames)


def main(arguments: list[str]) -> None:
    if len(arguments) != 1:
        sys.exit("error: give one folder, as in `python -m benchmarks.other_types other`.")
    for kind, recipe in enumerate(TYPES):
        name = recipe.__name__
        members = (
            (f"{name}/0/scene_{number}.jsonl", scene_text(simulate(kind, number)))
            for number in range(_PER_TYPE)
        )
        write_archive(Path(arguments[0], f"{name}.tar.gz"), members)


if __name__ == "__main__":
    main(sys.argv[1:])
