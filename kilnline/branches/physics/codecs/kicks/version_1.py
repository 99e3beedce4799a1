"""How version 1 of `kilnline-codec` locates joints, which the models stored in it still expect.

Any touch spoils a frame, arcs are not used, and a pin that has not swung takes the median length
of the others.
"""

import numpy as np

from kilnline.branches.physics.data.scene import Scene
from kilnline.branches.physics.geometry import anchors
from kilnline.branches.physics.geometry.vectors import unit


def locate_joints_v1(scene: Scene) -> np.ndarray:
    if scene.first_frame != 1:  # version 1 read no other scenes
        return anchors.locate_joints(scene)
    links, pins = anchors.start_links(scene)
    unswung = _place_pins(scene.first(anchors.MOST_FRAMES), links, pins) if pins else {}
    anchors.measure_lengths(scene, links)
    lengths = links["length"][[pin for pin in pins if pin not in unswung]]
    lengths = lengths[lengths > 1]
    length = np.median(lengths) if len(lengths) else anchors.UNSEEN_LENGTH
    anchors.guess_anchors(links, unswung, length)
    return links


def _place_pins(scene: Scene, links: np.ndarray, pins: list[int]) -> dict[int, np.ndarray]:
    _, touches = anchors.touches_in(scene, scene.states)
    is_touched = anchors.bodies_in(touches, scene.states)
    unswung = {}
    for pin in pins:
        pulls = anchors.pulls_of(pin, links, scene, scene.states, is_touched)
        anchor = pulls.crossing()
        if anchor is not None:
            anchors.move_anchor(links, pin, anchor)
        elif len(pulls.directions):
            unswung[pin] = pulls.directions[0]
        else:
            unswung[pin] = unit(-np.array(scene.gravity))
    return unswung
