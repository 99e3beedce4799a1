"""What the model is told about one body in one frame.

Its lesser neighbours come first, then the body, then its most pressing neighbour and ASK. Vectors
are given in that neighbour's axes, mirrored so that the body slides forwards. No position is given.
"""

from typing import NamedTuple

import numpy as np

from kilnline.branches.physics.codecs.kicks import words
from kilnline.branches.physics.codecs.kicks.contacts import NONE, Contacts
from kilnline.branches.physics.codecs.kicks.words import LEVER, SPEED
from kilnline.branches.physics.codecs.words.vocabulary import NO_WORD
from kilnline.branches.physics.data.scene import gyration, is_round
from kilnline.branches.physics.geometry.vectors import cross, dot, left_of, length, middle, sign
from kilnline.branches.physics.geometry.world import World


class Prompts(NamedTuple):
    words: np.ndarray  # (bodies, slots), with NO_WORD in unused slots
    axes: np.ndarray  # (bodies, 3, 3): turns (vx, vy, spin) into the three speeds that are written


def write_prompts(world: World, contacts: Contacts, bodies: np.ndarray) -> Prompts:
    ranked = contacts.ranked[bodies]
    has_neighbour = ranked[:, 0] != NONE
    normal = np.tile((0.0, 1.0), (len(bodies), 1))
    mirror = np.ones(len(bodies))
    normal[has_neighbour] = contacts.touches.normal[ranked[has_neighbour, 0]]
    mirror[has_neighbour] = sign(contacts.sliding[ranked[has_neighbour, 0]])
    shapes = world.shapes[bodies]
    states = world.states[bodies]
    axes = np.zeros((len(bodies), 3, 3))
    axes[:, 0, :2] = normal
    axes[:, 1, :2] = -left_of(normal) * mirror[:, None]
    axes[:, 2, 2] = gyration(shapes) * mirror

    is_box = ~is_round(shapes)
    pull = -np.einsum("bij,bj->bi", axes, world.fall[bodies])
    body_words = [
        _word_if(has_neighbour & is_box, SPEED.words(states[:, 5] * axes[:, 2, 2])),
        np.where(is_box, words.BOX, words.DISC),
        _word_if(has_neighbour, SPEED.words(length(states[:, 3:5]))),
        _word_if(has_neighbour, SPEED.words(pull[:, 0])),
        _word_if(has_neighbour, SPEED.words(pull[:, 1])),
    ]
    row, rank = np.nonzero(ranked != NONE)
    described = _describe(world, contacts, ranked[row, rank], normal[row], mirror[row], rank > 0)
    neighbours = np.full((*ranked.shape, described.shape[1]), NO_WORD)
    neighbours[row, rank] = described
    lesser = [neighbours[:, rank] for rank in range(ranked.shape[1] - 1, 0, -1)]
    ask = np.full(len(bodies), words.ASK)
    return Prompts(np.column_stack([*lesser, *body_words, neighbours[:, 0], ask]), axes)


def right_aligned(prompts: np.ndarray) -> np.ndarray:
    """Move each prompt's unused slots to its left, where they are padding."""
    order = np.argsort(prompts != NO_WORD, axis=1, kind="stable")
    return np.take_along_axis(prompts, order, axis=1)


def _word_if(condition: np.ndarray, word: np.ndarray) -> np.ndarray:
    return np.where(condition, word, NO_WORD)


def _describe(
    world: World,
    contacts: Contacts,
    chosen: np.ndarray,
    main_normal: np.ndarray,
    mirror: np.ndarray,
    is_lesser: np.ndarray,
) -> np.ndarray:
    """Return (chosen, 12) words, one row for each contact.

    Words that a neighbour may lack come first, so that the rest keep their distance from ASK.
    """
    touches = contacts.touches.take(chosen)
    own = world.shapes[touches.body]
    other = world.shapes[touches.other]
    normal = touches.normal
    forwards = left_of(normal) * mirror[:, None]
    arms = (touches.ends - world.states[touches.body, None, :2]) / gyration(own)[:, None, None]
    levers = dot(arms, forwards[:, None])
    other_arm = (middle(touches.ends) - world.states[touches.other, :2]) / gyration(other)[:, None]
    is_contact = ~contacts.is_joint[chosen]
    is_movable = other["mass"] > 0
    has_lever = np.where(is_contact, ~is_round(own), length(arms[:, 0]) > 0.01)
    other_has_lever = is_contact & is_movable & ~is_round(other)
    direction = np.arctan2(cross(main_normal, normal) * mirror, dot(main_normal, normal))
    share = other["mass"] / (own["mass"] + other["mass"])
    return np.column_stack(
        [
            _word_if(is_lesser, words.DIRECTION.words(direction)),
            _word_if(other_has_lever, LEVER.words(dot(other_arm, forwards))),
            _word_if(is_movable, words.MASS_SHARE.words(share)),
            _word_if(has_lever, LEVER.words(-dot(arms.mean(1), normal))),
            _word_if(has_lever, LEVER.words(levers.min(1))),
            _word_if(has_lever, LEVER.words(levers.max(1))),
            _word_if(is_contact, words.FRICTION.words(own["friction"] * other["friction"])),
            _word_if(is_contact, words.ELASTICITY.words(own["elasticity"] * other["elasticity"])),
            contacts.kinds(chosen),
            SPEED.words(contacts.depth[chosen]),
            SPEED.words(contacts.sliding[chosen] * mirror),
            SPEED.words(contacts.closing[chosen]),
        ]
    )
