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

_PER_TYPE = 4
_FRAMES = 124


def brick_wall(sketch: Sketch, difficulty: int) -> None:
    sketch.tub()
    for row, place in itertools.product(range(4 + difficulty), range(5)):
        sketch.box((400 + 41 * place + 20 * (row % 2), 60 + 16 * row), (40, 16), (1, 0.7, 0.1))
    sketch.disc(
        (150, sketch.between(90, 160)), 20, (15, 0.5, 0.2), polar(sketch.between(600, 900), 12)
    )


def box_row(sketch: Sketch, difficulty: int) -> None:
    sketch.tub()
    for place in range(6 + 2 * difficulty):
        sketch.box((220 + 30.5 * place, 67), (30, 30), (sketch.between(1, 3), 0.2, 0.4))
    sketch.box((70, 72), (40, 40), (20, 0.2, 0.4), (sketch.between(400, 700), 0))


def crate_drop(sketch: Sketch, difficulty: int) -> None:
    sketch.tub()
    for row, place in itertools.product(range(3 + difficulty), range(5)):
        at = (sketch.around(310 + 45 * place, 4), 120 + 45 * row)
        sketch.box(
            at,
            (sketch.between(20, 36), sketch.between(20, 36)),
            sketch.mixed(1, 5),
            angle=sketch.around(0, 0.3),
        )


def ball_pit(sketch: Sketch, difficulty: int) -> None:
    sketch.path((300, 500), (300, 50), (500, 50), (500, 500))
    for row, place in itertools.product(range(3 + difficulty), range(8)):
        sketch.disc((sketch.around(316 + 24 * place, 1), 66 + 24 * row), 11, (1, 0.4, 0.4))
    sketch.disc((sketch.around(400, 40), 400), 30, (25, 0.4, 0.2), (0, -300))


def shelves(sketch: Sketch, difficulty: int) -> None:
    sketch.tub()
    for level in range(1 + difficulty):
        for side in (-1, 1):
            sketch.box((500 + side * 45, 77 + 60 * level), (12, 50), (1, 0.7, 0.1))
        sketch.box((500, 107 + 60 * level), (120, 10), (2, 0.7, 0.1))
    sketch.disc(
        (150, 120), 15, (5, 0.5, 0.3), polar(sketch.between(600, 800), sketch.between(10, 25))
    )


def rope_bridge(sketch: Sketch, difficulty: int) -> None:
    sketch.floor()
    count = 9 + 2 * difficulty
    places = [(200 + 24 * at, 350 - 40 * np.sin(np.pi * at / (count - 1))) for at in range(count)]
    for at, place in enumerate(places):
        sketch.disc(place, 10, (1, 0.6, 0.2))
        if at:
            sketch.link(at - 1, at)
    for end in (0, count - 1):
        sketch.hang(end, places[end], pivot=True)
    sketch.disc((sketch.around(200 + 12 * count, 40), 450), 22, (sketch.between(3, 8), 0.6, 0.2))


def net(sketch: Sketch, difficulty: int) -> None:
    sketch.tub()
    side = 3 + difficulty // 2
    velocity = polar(sketch.between(100, 300), sketch.between(0, 180))
    for row, place in itertools.product(range(side), repeat=2):
        knot = sketch.disc((350 + 30 * place, 250 + 30 * row), 7, (1, 0.5, 0.3), velocity)
        if place:
            sketch.link(knot - 1, knot)
        if row:
            sketch.link(knot - side, knot)
    sketch.peg((sketch.around(390, 30), 130), 30, (0.5, 0.3))


def gas(sketch: Sketch, difficulty: int) -> None:
    sketch.gravity = (0, 0)
    sketch.path((250, 150), (550, 150), (550, 450), (250, 450), (250, 150), surface=(0, 1))
    for row, place in itertools.product(range(3 + difficulty), range(6)):
        velocity = polar(sketch.between(50, 300), sketch.between(0, 360))
        sketch.disc((290 + 44 * place, 180 + 34 * row), 9, (1, 0, 0.98), velocity)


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
