"""The impulses codec: its labels, its passes with true answers, and a real run."""

from dataclasses import replace

import numpy as np

from benchmarks.floors import ImpulseLaws, true_answers
from kilnline import api
from kilnline.branches.physics.codecs.impulses import words
from kilnline.branches.physics.codecs.impulses.codec import ImpulseCodec
from kilnline.branches.physics.codecs.impulses.rollout import roll_out
from kilnline.branches.physics.simulation.sketch import Sketch
from tests.project import Project
from tests.scenes import simulated, write_packed

CODEC = ImpulseCodec(steps_per_scene=300, passes=10, remember=True)


def error(states, scene, context):
    truth = scene.states[context : context + len(states)]
    return np.sqrt(((states - truth)[..., :2] ** 2).sum(-1).mean())


def labels(*scenes):
    documents = CODEC.documents(*scenes)
    levels = documents.prompts - (0, words.NUMBER.first, words.LEADS[0], words.NUMBER.first)
    return levels.T, words.multiple_at(documents.answers[:, 0] - words.NUMBER.first)


def test_the_impulses_read_from_frames_follow_the_simulators_laws():
    levels, answers = labels(*(simulated("tangled", number) for number in range(3)))
    misses = np.abs(answers - true_answers(*levels))
    for question in words.QUESTIONS:
        own = misses[levels[0] == question]
        assert len(own) > 30 and np.quantile(own, 0.85) < 0.03


def test_the_answers_come_from_the_frames_and_not_from_the_header():
    scene = simulated("billiards")
    bodies = scene.bodies.copy()
    bodies["elasticity"] = 0.1  # the balls bounced with 0.92
    levels, answers = labels(replace(scene, bodies=bodies))
    assert answers[levels[0] == words.HIT].max() > 1.8


def test_a_scene_gives_the_same_documents_and_rollout_alone_as_with_others():
    scenes = [simulated(name, frames=40) for name in ("seesaw", "tangled", "tower")]
    alone = np.concatenate([CODEC.documents(scene).answers for scene in scenes])
    assert np.array_equal(CODEC.documents(*scenes, scenes[0].first(2)).answers, alone)
    together = roll_out(scenes, 5, CODEC, true_answers)
    for scene, states in zip(scenes, together, strict=True):
        np.testing.assert_allclose(roll_out([scene], 5, CODEC, true_answers)[0], states, atol=1e-6)


def test_true_answers_hold_chains_and_stacks_for_two_seconds():
    scenes = [simulated(name, 1, 124) for name in ("chain", "pyramid", "dominos", "billiards")]
    predictions = ImpulseLaws().predict([scene.first(4) for scene in scenes], 120)
    for scene, states in zip(scenes, predictions, strict=True):
        assert error(states, scene, 4) < 6, scene.type


def test_without_answers_the_codec_resolves_nothing():
    scene = simulated("tangled").first(20)
    (states,) = roll_out([scene], 9, CODEC, lambda question, *_: np.zeros(len(question)))
    gained = states[-1, :, 3:] - scene.states[-1, :, 3:]
    np.testing.assert_allclose(gained, np.tile([*scene.gravity, 0], (len(gained), 1)) * 9 / 60)


def test_any_answers_conserve_momentum():
    sketch = Sketch(np.random.default_rng(0))
    sketch.gravity = (0, 0)
    first = sketch.disc((0, 0), 20, (1, 0.5, 0.5), (50, 0))
    sketch.link(first, sketch.box((25, 5), (30, 20), (7, 0.5, 0.5), (0, 9)))
    scene, rng = sketch.simulate("pair", 2), np.random.default_rng(0)
    (states,) = roll_out([scene], 5, CODEC, lambda question, *_: rng.random(len(question)))
    assert np.abs(states[-1, :, 3:5] - scene.states[-1, :, 3:5]).min() > 0.01
    np.testing.assert_allclose(scene.bodies["mass"] @ states[-1, :, 3:5], [50, 63])


def test_a_short_run_learns_and_its_export_predicts(tmp_path):
    splits = {"train": {"tangled": range(12), "pyramid": [1]}, "val": {"pyramid": [0]}}
    write_packed(tmp_path / "scenes", splits)
    project = Project(
        tmp_path,
        "physics.source=scenes",
        "physics.data={train_per_type: 12, frames: 91}",
        "physics.tokenizer={codec: impulses, max_scenes: 2, steps_per_scene: 500, passes: 4}",
        "physics.tokenize.block_size=24",
        "physics.model={hidden: 32, mlp: 64, layers: 1, heads: 2}",
        "physics.train={steps: 200, batch_size: 32}",
        "physics.evaluate.long_horizon=40",
    )
    project.run_here("physics")
    errors = project.json("reports/physics/metrics.json")["long"]["pixels"]
    assert errors["model"] < 0.2 * errors["untrained"]
    assert project.json("reports/physics/TOKENIZER_STATS.json")["vocab_size"] == 512
    scene = simulated("pyramid")
    (states,) = api.load_predictor(tmp_path / "data/physics/export").predict([scene.first(61)], 9)
    assert error(states, scene, 61) < 3
