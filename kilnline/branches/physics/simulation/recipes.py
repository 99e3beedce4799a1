"""How each of the public data set's 30 scene types is laid out.

A recipe draws on a sketch `s`, at a difficulty `d` from 1 to 5. A point is (x, y) in pixels, a
body's material is (mass, friction, elasticity), and a static surface is (friction, elasticity).
"""

import math
from collections.abc import Callable

from kilnline.branches.physics.simulation.sketch import FLOOR, Sketch, polar

Recipe = Callable[[Sketch, int], None]


def billiards(s: Sketch, d: int) -> None:
    s.gravity = (0, 0)
    s.tub((0.05, 0.9))
    s.lid((0.05, 0.9))
    ball = (1, 0.05, 0.92)
    for row in range(d + 1):
        for place in range(row + 1):
            s.disc((500 + 23 * row, 300 + 26 * (place - row / 2)), 12, ball)
    s.disc((150, s.around(300, 10)), 12, ball, polar(s.between(400, 800), s.around(0, 5)))


def bowling(s: Sketch, d: int) -> None:
    s.tub()
    for column in range(min(d + 1, 4)):
        for place in range(column + 1):
            s.box((550 + 25 * column, 65 + 20 * (place - column / 2)), (8, 30), (0.5, 0.6, 0.3))
    s.disc((100, 72), 20, (8, 0.8, 0.2), (200 + 60 * d, 0))


def explosion(s: Sketch, d: int) -> None:
    s.tub()
    count = 5 + 5 * d
    for index in range(count):
        heading = s.around(360 * index / count, 6)
        velocity = polar(s.around(200 + 120 * d, 60), heading)
        at = polar(s.between(5, 15), heading, (400, 300))
        s.disc(at, s.between(8, 20), s.mixed(0.5, 10), velocity)


def head_on(s: Sketch, d: int) -> None:
    s.tub()
    for centre, sign in ((140, 1), (660, -1)):
        for _ in range(2 * d):
            at = (s.around(centre, 60), s.between(100, 400))
            velocity = (sign * s.around(150 + 80 * d, 30), s.around(0, 50))
            s.disc(at, s.between(10, 25), s.mixed(0.5, 10), velocity)


def projectile(s: Sketch, d: int) -> None:
    s.tub()
    for level in range(2 * d):
        size = (s.between(30, 50), s.between(20, 30))
        s.box((s.around(600, 20), 65 + 30 * level), size, s.mixed(1, 5))
    for index in range(d):
        velocity = polar(s.between(300, 600), s.between(25, 65))
        s.disc((80, 90 + 35 * index), s.between(10, 20), s.mixed(2, 8), velocity)


def bridge(s: Sketch, d: int) -> None:
    s.tub()
    span = s.around(100 + 30 * d, 8)
    levels = d + 2
    for side in (-1, 1):
        for level in range(levels):
            s.box((300 + side * span / 2, 62.5 + 25 * level), (30, 25), (5, 0.8, 0.15))
    deck = FLOOR + 25 * levels + 20
    pitch = span / levels
    for plank in range(levels):
        s.box((300 - span / 2 + pitch * (plank + 0.5), deck), (pitch + 5, 12), (2, 0.7, 0.2))
    if d >= 3:
        s.disc((s.around(300, 15), deck + 150), 15, (8, 0.5, 0.3))


def dominos(s: Sketch, d: int) -> None:
    s.tub()
    pitch = s.around(21, 2)
    for index in range(5 + 4 * d):
        s.box((100 + pitch * index, 66), (6, 30), (1, 0.6, 0.2))
    s.disc((50, 71), 10, (3, 0.5, 0.3), (s.around(150, 25), 0))


def jenga(s: Sketch, d: int) -> None:
    s.tub()
    rows = 3 + 2 * d
    absent = set(s.rng.choice(range(3, 3 * rows - 3), d - 1, replace=False))
    centre = s.around(400, 5)
    for index in sorted(set(range(3 * rows)) - absent):
        row, place = divmod(index, 3)
        size, pitch = ((12, 19), 18) if row % 2 else ((19, 12), 20)
        s.box((centre + pitch * (place - 1), 56 + 12.5 * row), size, (s.around(1, 0.1), 0.6, 0.15))


def pyramid(s: Sketch, d: int) -> None:
    s.tub()
    for row in range(d + 2):
        count = d + 2 - row
        for place in range(count):
            at = (399 + 27 * (place - (count - 1) / 2), 62.5 + 26 * row)
            s.box(at, (25, 25), (s.between(1, 3), 0.7, 0.2))


def tower(s: Sketch, d: int) -> None:
    s.tub()
    for level in range(3 + 3 * d):
        s.box((s.around(400, 2), 60 + 21 * level), (60 - 5 * d, 20), (s.between(1, 3), 0.7, 0.2))
    if d >= 3:
        s.disc(
            (s.around(400, 100), 500), 15, (5, 0.5, 0.3), (s.around(0, 100), -s.between(100, 200))
        )


def funnel(s: Sketch, d: int) -> None:
    s.tub()
    neck = 60 - 8 * d
    for side in (-1, 1):
        s.path((400 + side * 250, 450), (400 + side * neck / 2, 250))
    for _ in range(5 + 5 * d):
        at = (s.around(400, 220), s.between(460, 550))
        s.disc(at, s.between(5, min(15, neck / 2 - 2)), s.mixed(0.5, 3))


def marble_run(s: Sketch, d: int) -> None:
    s.floor()
    pitch = 450 / (d + 2)
    for ramp in range(d + 2):
        start, end = (700, 450) if ramp % 2 else (100, 350)
        top = 550 - pitch * ramp
        s.path((start, top), (end, top - 0.6 * pitch), surface=(0.3, 0.3))
    for index in range(d):
        radius = s.between(8, 14)
        s.disc((110 + 20 * index, 555 + radius), radius, (s.between(0.5, 3), 0.3, 0.4))


def plinko(s: Sketch, d: int) -> None:
    s.tub()
    side = d + 3
    for row in range(side):
        for place in range(side):
            x = 400 + 60 * (place - (side - 1) / 2) + 30 * (row % 2)
            s.peg((x, 500 - 60 * row), 5, (0.3, 0.6))
    for index in range(d):
        s.disc((s.around(400, 30), 540 + 25 * index), 8, (1, 0.3, 0.5))


def ramp_roll(s: Sketch, d: int) -> None:
    s.floor()
    slope = -(15 + 6 * d)
    foot = polar(400, slope, (100, 400))
    s.path((100, 400), foot, (foot[0] + 50, foot[1] + 10), surface=(0.4, 0.3))
    for index in range(d + 1):
        radius = s.between(10, 22)
        x, y = polar(40 * index, slope, (100, 400))
        s.disc((s.around(x, 5), y + radius + 5), radius, s.mixed(0.5, 5))


def ski_jump(s: Sketch, d: int) -> None:
    s.floor()
    s.path((50, 500), (300, 200), (400, 250), surface=(0.3, 0.3))
    for index in range(d):
        radius = s.between(10, 18)
        s.disc((80 + 30 * index, 510 + radius), radius, (s.between(1, 4), 0.4, 0.3))


def chain(s: Sketch, d: int) -> None:
    s.floor()
    material = (s.between(0.3, 1), 0.4, 0.3)
    s.hang(s.disc((400, 500), 6, material), (400, 500))
    pitch = s.around(16.15, 1.5)
    slope = s.around(0, 10)
    for index in range(1, 5 + 3 * d):
        s.link(index - 1, s.disc(polar(pitch * index, slope, (400, 500)), 6, material))


def newtons_cradle(s: Sketch, d: int) -> None:
    s.floor()
    count = d + 3
    for index in range(count):
        anchor = (400 + 31 * (index - (count - 1) / 2), 450)
        lift = s.between(30, 60) if index == count - 1 else 0
        s.hang(s.disc(polar(200, lift - 90, anchor), 15, (2, 0.1, 0.95)), anchor)


def pendulum(s: Sketch, d: int) -> None:
    s.floor()
    for index in range(d):
        anchor = (150 + 130 * index, 500)
        lift = s.between(30, 80) * s.rng.choice((-1, 1))
        at = polar(s.between(120, 250), lift - 90, anchor)
        bob = s.disc(at, s.between(10, 20), (s.between(1, 5), 0.2, 0.3))
        s.hang(bob, anchor)
        if index == 0 and d >= 4:
            below = polar(s.between(80, 130), s.around(-90, 45), at)
            s.link(bob, s.disc(below, s.between(8, 15), (s.between(0.5, 3), 0.2, 0.3)))


def seesaw(s: Sketch, d: int) -> None:
    s.tub()
    length = 300 + 30 * d
    s.hang(s.box((400, 110), (length, 10), (3, 0.7, 0.2)), (400, 110), pivot=True)
    for side, heaviest in ((-1, 5), (1, 8)):
        for index in range(d):
            radius = s.between(10, 20)
            at = (
                400 + side * (length / 2 - 30 * (index + 1)),
                185 + 15 * side + radius + 30 * index,
            )
            s.disc(at, radius, (s.between(1, heaviest), 0.5, 0.3))


def wrecking_ball(s: Sketch, d: int) -> None:
    s.tub()
    for level in range(3 + 2 * d):
        s.box((s.around(550, 2), 60 + 21 * level), (35, 20), (1.5, 0.6, 0.2))
    at = polar(300, -90 - s.between(50, 80), (300, 500))
    s.hang(s.disc(at, 20 + 3 * d, (10 + 3 * d, 0.5, 0.3)), (300, 500))


def angry_birds(s: Sketch, d: int) -> None:
    s.tub()
    side = d + 2
    for row in range(side):
        for place in range(side):
            at = (550 + 28 * (place - side / 2), 60 + 22 * row)
            s.box(at, (25, 20), (s.between(0.5, 2), 0.5, 0.2))
    for index in range(min(d, 3)):
        velocity = polar(s.between(400, 700), s.between(30, 55))
        s.disc((80 + 30 * index, 80 + 20 * index), 12, (3 + index, 0.5, 0.3), velocity)


def basketball(s: Sketch, d: int) -> None:
    s.tub()
    x = 550 + 20 * d
    y = 300 + 20 * d
    for side in (-1, 1):
        s.path((x + side * 20, y), (x + side * 46, y), surface=(0.3, 0.5))
    s.path((x + 46, y), (x + 46, y + 60), surface=(0.5, 0.6))
    for index in range(d):
        velocity = polar(s.between(350, 550), s.between(50, 70))
        s.disc((80 + 20 * index, 80 + 15 * index), 12, (1.5, 0.7, 0.6), velocity)


def breakout(s: Sketch, d: int) -> None:
    s.tub()
    s.lid((0.3, 0.8))
    s.path((350, 80), (450, 80), surface=(0.5, 0.8))
    for row in range(d + 2):
        for place in range(d + 3):
            s.box((90 + 64 * place, 500 - 19 * row), (60, 15), (0.5, 0.3, 0.5))
    s.disc((400, 110), 8, (1, 0.1, 0.9), (s.around(0, 100), 400 + 50 * d))


def pinball(s: Sketch, d: int) -> None:
    s.tub()
    for _ in range(3 + 2 * d):
        s.peg((s.between(100, 700), s.between(150, 500)), s.between(15, 30), (0.1, 0.9))
    for side in (-1, 1):
        s.path((400 + side * 150, 80), (400 + side * 50, 120), surface=(0.3, 0.8))
    s.disc((400, 80), 10, (1, 0.1, 0.85), (s.around(0, 50), 500 + 100 * d))


def pong(s: Sketch, d: int) -> None:
    s.gravity = (0, 0)
    for rail in (10, 590):
        s.path((0, rail), (800, rail), surface=(0.3, 0.9))
    for x in (30, 770):
        y = s.between(200, 400)
        half = 50 - 5 * d
        s.path((x, y - half), (x, y + half), surface=(0.3, 0.9))
    for _ in range(min(d, 3)):
        velocity = polar(300 + 80 * d, s.around(s.rng.choice((0, 180)), 45))
        s.disc((s.around(400, 50), s.around(300, 100)), 8, (1, 0.1, 0.95), velocity)


def avalanche(s: Sketch, d: int) -> None:
    s.floor()
    s.path((790, FLOOR), (790, 600))
    s.path((50, 500), (500, 100), surface=(0.2, 0.3))
    for _ in range(10 + 8 * d):
        along = s.between(0.05, 0.85)
        radius = s.between(6, 18)
        at = (s.around(50 + 450 * along, 20), 500 - 400 * along + s.between(0, 25))
        s.disc(at, radius, s.mixed(0.5, 5))


def conveyor(s: Sketch, d: int) -> None:
    s.tub()
    s.path((150, 150), (650, 150))
    count = 3 + 3 * d
    for index in range(count):
        radius = s.between(10, 20)
        s.disc((250 + 500 * index / count, 153 + radius), radius, s.mixed(0.3, 3))
    s.box((130, 183), (30, 60), (50, 0.8, 0.2), (100 + 40 * d, 0))


def hourglass(s: Sketch, d: int) -> None:
    neck = max(40 - 5 * d, 18)
    for side in (-1, 1):
        x = 400 + side * 150
        s.path((x, 550), (x, 320), (400 + side * neck / 2, 300), (x, 280), (x, FLOOR))
    s.path((250, FLOOR), (550, FLOOR))
    for _ in range(10 + 6 * d):
        at = (s.around(400, 130), s.between(325, 530))
        s.disc(at, s.between(4, min(12, neck / 2 - 1)), s.mixed(0.3, 2))


def orbit(s: Sketch, d: int) -> None:
    s.gravity = (0, 0)
    s.tub((0.1, 0.8))
    s.lid((0.1, 0.8))
    s.disc((400, 300), 25, (50, 0.3, 0.5))
    count = 3 + 2 * d
    for index in range(count):
        heading = s.around(360 * index / count, math.degrees(0.2))
        at = polar(s.between(80, 250), heading, (400, 300))
        velocity = polar(s.between(100, 300), heading + 90)
        s.disc(at, s.between(6, 14), (s.between(0.5, 3), 0.2, 0.7), velocity)


def wind(s: Sketch, d: int) -> None:
    s.tub()
    s.gravity = (float(s.rng.choice((-1, 1))) * (100 + 80 * d), -981)
    for _ in range(5 + 4 * d):
        at = (s.between(100, 700), s.between(200, 550))
        if s.rng.random() < 0.5:
            s.disc(at, s.between(8, 25), s.mixed(0.5, 10))
        else:
            s.box(at, (s.between(15, 45), s.between(15, 45)), s.mixed(0.5, 10))


RECIPES: dict[str, Recipe] = {
    recipe.__name__: recipe
    for recipe in (
        *(billiards, bowling, explosion, head_on, projectile),
        *(bridge, dominos, jenga, pyramid, tower),
        *(funnel, marble_run, plinko, ramp_roll, ski_jump),
        *(chain, newtons_cradle, pendulum, seesaw, wrecking_ball),
        *(angry_birds, basketball, breakout, pinball, pong),
        *(avalanche, conveyor, hourglass, orbit, wind),
    )
}
