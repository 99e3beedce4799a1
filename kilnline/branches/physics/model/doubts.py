"""What a command says about users' scenes, with the names of their files."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from kilnline.branches.physics.data.scene import Scene
from kilnline.branches.physics.geometry.anchors import guessed_pins
from kilnline.branches.physics.geometry.proximity import Crowded
from kilnline.branches.physics.model.ranges import Ranges, outside
from kilnline.core.errors import KilnlineError

_MOST_WARNINGS = 10


def print_doubts(
    places: Sequence[str],
    scenes: Sequence[Scene],
    ranges: Ranges | None,
    scale: float,
    of_anchors: bool = False,
) -> None:
    """Warn about scenes outside the model's `ranges`, and with `of_anchors` about guessed pins."""
    doubts = []
    for place, scene in zip(places, scenes, strict=True):
        in_pixels = scene.scaled(scale)
        sentences = outside(in_pixels, ranges, scale) if ranges else []
        if of_anchors:
            with naming_crowds([place]):
                sentences += _anchor_doubts(in_pixels)
        doubts += [f"{place}: {sentence}" for sentence in sentences]
    for doubt in doubts[:_MOST_WARNINGS]:
        print(f"warning: {doubt}", file=sys.stderr)
    if len(doubts) > _MOST_WARNINGS:
        print(f"warning: and {len(doubts) - _MOST_WARNINGS:,} more such warnings", file=sys.stderr)


def _anchor_doubts(scene: Scene) -> list[str]:
    guessed = guessed_pins(scene)
    if not guessed:
        return []
    return [
        f"the frames do not show where {len(guessed)} pin(s) hang from, such as "
        f"constraints[{guessed[0]}], so that is guessed. Give the point as the anchor of the "
        "static end."
    ]


@contextmanager
def naming_crowds(places: Sequence[str]) -> Iterator[None]:
    """Add its file's name to the error for a crowded scene. `places` names the scenes in order."""
    try:
        yield
    except Crowded as error:
        raise KilnlineError(f"{places[error.group % len(places)]}: {error}") from None
