import itertools
from dataclasses import replace

import numpy as np
import pymunk
import pytest

from kilnline.branches.physics.codecs.kicks import words
from kilnline.branches.physics.codecs.kicks.answers import (
    STILL,
    apply_answers,
    measure_speeds,
    write_answers,
)
from kilnline.branches.physics.codecs.kicks.codec import KickCodec
from kilnline.branches.physics.codecs.kicks.rollout import roll_out
from kilnline.branches.physics.codecs.kicks.version_1 import locate_joints_v1
from kilnline.branches.physics.codecs.words.corpus import END, in_groups, pack
from kilnline.branches.physics.codecs.words.vocabulary import NO_WORD
from kilnline.branches.physics.data.scene import (
    JOINT,
    POSE,
    SHAPE,
    VELOCITY,
    Scene,
    box,
    disc,
    segment,
)
from kilnline.branches.physics.data.settings import TokenizerSettings
from kilnline.branches.physics.geometry.anchors import locate_joints
from kilnline.branches.physics.geometry.proximity import REACH, find_touches
from kilnline.branches.physics.geometry.world import build_world
from kilnline.branches.physics.simulation.recipes import RECIPES
from kilnline.branches.physics.simulation.sketch import Sketch
from kilnline.branches.physics.sources.files import Raw
from kilnline.branches.physics.sources.packing import scene_text
from kilnline.tokens.bpe import train_bpe
from kilnline.tokens.packed import START, TARGET
from tests.project import Project
from tests.scenes import simulated, write_packed

CODEC = KickCodec(neighbours=4, steps_per_scene=200)


def _round_trip(axes, kick, push, falling):
    answers = write_answers(axes, measure_speeds(axes, kick, push), falling + kick)
    return answers[:, 0], words.speed_at(answers[:, 1:] - words.SPEED.first)


def test_a_speed_survives_being_spelt():
    speeds = np.random.default_rng(0).uniform(-1, 1, 20_000) ** 5 * words.FASTEST
    decoded = words.speed_at(words.SPEED.words(speeds) - words.SPEED.first)
    share = np.where(speeds > 0, 0.047, 0.106)
    assert (np.abs(decoded - speeds) <= share * np.hypot(speeds, 3)).all()


@pytest.mark.parametrize("name", [*RECIPES, "random"])
def test_true_answers_replay_a_scene_within_a_pixel_or_so(name):
    """Each step is spelt from the decoded state, so rounding must not pile up over 90 frames."""
    scene, frames = simulated(name, number=1), itertools.count(3)
    fall = np.array([*scene.gravity, 0]) * scene.timestep
    state = {}

    def oracle(prompts):
        frame = next(frames)
        now, after = scene.states[frame], scene.states[frame + 1]
        pose = state.get("pose", now[:, POSE])
        falling = state.get("velocity", scene.states[frame - 1, :, VELOCITY]) + fall
        push = (after[:, POSE] - pose) / scene.timestep - now[:, VELOCITY]
        answer = _round_trip(prompts.axes, now[:, VELOCITY] - falling, push, falling)
        velocity, push = apply_answers(prompts.axes, *answer, falling)
        velocity = now[:, VELOCITY] if frame == 3 else velocity
        state.update(velocity=velocity, pose=pose + (velocity + push) * scene.timestep)
        return answer

    (states,) = roll_out([scene.first(4)], 90, CODEC, oracle)
    error = np.abs(states - scene.states[4:94])
    kicks = np.abs(np.diff(scene.states[..., 3:5], axis=0)).max()
    assert error[..., :2].max() < (0.2 * kicks + 10 * STILL) * scene.timestep
    assert error[..., :2].mean() < 0.1 and error[..., 2].mean() < 0.01


def _still(bodies, statics=(), angles=0):
    bodies = np.array(bodies, SHAPE)
    states = np.zeros((2, len(bodies), 6))
    states[..., :2], states[..., 2] = bodies["position"], angles
    statics, joints = np.array(list(statics), SHAPE), np.empty(0, JOINT)
    return Scene("still", (0, -981), 1 / 60, bodies, statics, joints, states)


def test_overlaps_agree_with_pymunk():
    rng = np.random.default_rng(0)
    shapes = [
        box(at, *rng.uniform(10, 50, 2), (1, 1, 1))
        if rng.random() < 0.6
        else disc(at, 12, (1, 1, 1))
        for at in rng.uniform(0, 600, (250, 2))
    ]
    scene = _still(shapes, angles=rng.uniform(-9, 9, 250))
    touches = find_touches(build_world([(scene, locate_joints(scene), scene.states[:1])]))
    ours = {
        (int(touches.body[at]), int(touches.other[at])): (touches.gap[at], touches.normal[at])
        for at in np.flatnonzero(touches.gap < 0)
    }
    space, theirs = pymunk.Space(), {}
    for shape, state in zip(scene.bodies, scene.states[0], strict=True):
        body = pymunk.Body(1, 1)
        body.position, body.angle = tuple(state[:2]), state[2]
        outline = tuple(2 * shape["half"])
        made = pymunk.Circle(body, 12) if shape["radius"] else pymunk.Poly.create_box(body, outline)
        space.add(body, made)
        theirs[made] = len(theirs)
    hits = [(one, hit) for one in theirs for hit in space.shape_query(one)]
    assert len(hits) == 2 * len(ours) > 200
    for one, hit in hits:
        if found := ours.get((theirs[hit.shape], theirs[one])):
            contact = hit.contact_point_set
            assert found[0] == pytest.approx(
                -max(abs(point.distance) for point in contact.points), abs=0.3
            )
            np.testing.assert_allclose(found[1], contact.normal, atol=1e-6)


def test_a_box_lying_on_the_floor_touches_it_along_its_edge():
    floor = segment((0, 50), (800, 50), 1, 1)
    scene = _still(
        [box((100, 62), 40, 20, (1, 1, 1)), disc((300, 62 + REACH), 10, (1, 1, 1))], [floor]
    )
    touches = find_touches(build_world([(scene, locate_joints(scene), scene.states[:1])]))
    assert touches.gap == pytest.approx([0])
    assert sorted(touches.ends[0, :, 0]) == pytest.approx([80, 120])


def test_anchors_are_found_from_four_rounded_frames():
    errors = []
    for number in range(12):
        scene = Raw("", scene_text(simulated("pendulum", number, 4)).encode()).parse()
        links = locate_joints(scene)
        anchors = links["anchors"][links["bodies"][:, 0] < 0, 0]
        errors += [np.hypot(x - 150 - 130 * at, y - 500) for at, (x, y) in enumerate(anchors)]
    assert np.quantile(errors, 0.8) < 1


def test_an_unswung_pin_borrows_no_length_but_in_the_first_release():
    scene = simulated("newtons_cradle", frames=4)
    assert locate_joints(scene)["length"][[0, -1]] == pytest.approx([150, 200], abs=1)
    assert locate_joints_v1(scene)["length"] == pytest.approx(200, abs=1)


def test_an_anchor_is_found_from_an_arc_when_velocities_are_noisy():
    scene = simulated("pendulum", frames=40)
    noise = np.random.default_rng(0).normal(size=scene.states.shape) * (0, 0, 0, 3, 3, 0)
    links = locate_joints(replace(scene, states=scene.states + noise))
    assert links["anchors"][0, 0] == pytest.approx([150, 500], abs=8)


def test_a_pin_that_the_frames_do_not_show_lies_square_to_its_first_move():
    sketch = Sketch(np.random.default_rng(0))
    sketch.tub()  # the disc is born in the wall, so no frame shows the pin's pull alone
    sketch.hang(sketch.disc((5, 440), 30, (20, 0.5, 0.3)), (300, 500))
    scene = sketch.simulate("jammed", 61)
    for context in (4, 61):
        x, y = locate_joints(scene.first(context))["anchors"][0, 0] - (5, 440)
        assert x > 0 and y / x == pytest.approx(60 / 295, abs=0.03)


def test_the_text_ignores_place_and_type():
    scene = simulated("wind")
    shift = np.array([-4096.0, -8192.0])
    bodies, statics, states = scene.bodies.copy(), scene.statics.copy(), scene.states.copy()
    bodies["position"] += shift
    statics["position"] += shift
    states[..., :2] += shift
    moved = replace(scene, type="other", bodies=bodies, statics=statics, states=states)

    def prompts(one):
        seen = []

        def free(asked):
            seen.append(asked.words)
            return np.full(len(asked.words), words.FREE), np.zeros((len(asked.words), 6))

        roll_out([one.first(61)], 3, CODEC, free)
        return np.array(seen)

    assert (prompts(scene) != NO_WORD).sum() > 200
    assert (prompts(scene) == prompts(moved)).mean() > 0.995  # but for rounding at a word's edge


def test_the_bpe_gives_each_word_one_token_and_lookup_equals_encoding():
    documents = CODEC.documents(simulated("projectile"))
    table = np.column_stack([documents.prompts, documents.answers])
    text = words.VOCABULARY.text(table)
    tokenizer = train_bpe(["".join(words.VOCABULARY.words), text], 512)
    assert tokenizer.get_vocab_size() == 512
    looked_up = words.VOCABULARY.tokens(tokenizer)[table[table != NO_WORD]].tolist()
    assert tokenizer.encode(text).ids == looked_up and tokenizer.decode(looked_up) == text
    assert table.shape[1] + 1 == TokenizerSettings(codec="kicks").longest_document


def test_packing_keeps_documents_whole_and_puts_the_loss_on_answers():
    documents = CODEC.documents(simulated("random", 3))
    packed, flags = pack(documents, 64, np.random.default_rng(0))
    assert (flags[::64] == START).all()
    starts = np.flatnonzero(flags == START)[1:]
    pieces = zip(np.split(packed, starts), np.split(flags, starts), strict=True)
    found = [
        (piece[marks != TARGET].tolist(), piece[marks == TARGET].tolist())
        for piece, marks in pieces
    ]
    expected = [
        (prompt[prompt >= 0].tolist(), [*answer[answer >= 0].tolist(), END])
        for prompt, answer in zip(documents.prompts, documents.answers, strict=True)
    ]
    assert sorted(pair for pair in found if pair[1]) == sorted(expected)


def test_speeds_beyond_the_scale_are_counted():
    scene = simulated("explosion")
    assert CODEC.documents(scene).too_fast == 0
    assert CODEC.documents(replace(scene, states=scene.states * [1, 1, 1, 99, 99, 1])).too_fast > 0


def test_scenes_encoded_together_give_the_documents_of_each_alone():
    scenes = [simulated(name) for name in [*RECIPES, "random"] * 2]
    scenes[3] = replace(scenes[3], timestep=0.01, gravity=(40.0, -300.0))
    scenes[5] = scenes[5].first(2)  # too short to hold a step
    groups = list(in_groups(scenes))
    assert 1 < len(groups) < len(scenes) / 2
    together = [CODEC.documents(*group) for group in groups]
    alone = [CODEC.documents(scene) for scene in scenes]
    for column in ("prompts", "answers"):
        found, expected = (
            np.concatenate([getattr(one, column) for one in parts]) for parts in (together, alone)
        )
        assert np.array_equal(found, expected)


@pytest.mark.slow
def test_a_short_run_of_kicks_beats_the_best_baseline(tmp_path):
    splits = {"train": {"random": range(20), "pyramid": [1, 2]}, "val": {"head_on": [0, 1]}}
    write_packed(tmp_path / "scenes", splits)
    project = Project(
        tmp_path,
        "physics.source=scenes",
        "physics.data={train_per_type: 20, frames: 91}",
        "physics.tokenizer={codec: kicks, steps_per_scene: 400}",
        "physics.model={hidden: 32, mlp: 64, layers: 1, heads: 2}",
        "physics.train={steps: 300, batch_size: 16}",
    )
    project.run_here("physics")
    assert project.json("data/physics/export/codec.json")["format"] == "kilnline-codec"
    assert project.json("reports/physics/metrics.json")["ratio"] < 0.9
