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
    doubts = []
    for place, scene in zip(places, (scene.scaled(scale) for scene in scenes), strict=True):
        sentences = outside(scene, ranges, scale) if ranges else []
        with naming_crowds([place] * len(scene.states)):
            guessed = guessed_pins(scene) if of_anchors else []
        if guessed:
            sentences.append(
                f"the frames do not show where {len(guessed)} pin(s) hang from, such as "
                f"constraints[{guessed[0]}], so that is guessed. Give the point as the anchor of "
                "the static end."
            )
        doubts += [f"warning: {place}: {sentence}" for sentence in sentences]
    if (more := len(doubts) - _MOST_WARNINGS) > 0:
        doubts[_MOST_WARNINGS:] = [f"warning: and {more:,} more such warnings"]
    for doubt in doubts:
        print(doubt, file=sys.stderr)


@contextmanager
def naming_crowds(places: Sequence[str]) -> Iterator[None]:
    """`places` names the scenes that are rolled out together inside."""
    try:
        yield
    except Crowded as error:
        raise KilnlineError(f"{places[error.group % len(places)]}: {error}") from None
