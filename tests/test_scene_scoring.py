from dataclasses import replace

import numpy as np
import pytest

from kilnline.branches.physics.geometry.anchors import locate_joints
from kilnline.branches.physics.scoring.examples import typical_and_worst
from kilnline.branches.physics.scoring.realism import measure
from kilnline.branches.physics.scoring.summary import summarise
from kilnline.branches.physics.scoring.trials import (
    ballistic,
    copy,
    linear,
    run_long_trials,
    run_trials,
)
from kilnline.branches.physics.simulation.sketch import Sketch
from kilnline.scoring.bootstrap import interval, stratified_means
from tests.scenes import simulated


class Offset:
    """Predicts the truth, moved sideways by a distance that depends on the scene's type."""

    def __init__(self, scenes, distances):
        self.scenes, self.distances = scenes, distances

    def predict(self, given, frames):
        assert [len(scene.states) for scene in given] == [4, 61] * len(self.scenes)
        truths = [scene.states[at : at + frames] for scene in self.scenes for at in (4, 61)]
        moves = [[self.distances[scene.type], 0, 0, 0, 0, 0] for scene in given]
        return [truth + move for truth, move in zip(truths, moves, strict=True)]


def test_baselines_are_exact_where_their_rule_is():
    sketch = Sketch(np.random.default_rng(0))
    sketch.floor()
    sketch.disc((100, 500), 10, (1, 0, 0), (50, 200))
    sketch.disc((400, 70), 10, (1, 0, 0))
    scene = sketch.simulate("throw", 34)
    truth, given = scene.states[4:, :, :3], scene.first(4)
    np.testing.assert_allclose(ballistic(given, 30)[:, 0], truth[:, 0], atol=1e-6)
    assert ballistic(given, 30)[-1, 1, 1] == 62
    np.testing.assert_allclose(linear(given, 30)[:, 0, 0], truth[:, 0, 0])
    assert (copy(given, 30) == given.states[-1, :, :3]).all()


def test_scenes_are_averaged_within_types_and_sides_are_kept_apart():
    scenes = [simulated("pinball", n) for n in range(3)] + [simulated("orbit"), simulated("pong")]
    trials = run_trials(scenes, {"model": Offset(scenes, {"pinball": 1, "orbit": 5, "pong": 2})})
    evaluation, metrics = summarise(trials, {"pinball", "orbit"})
    seen, unseen = metrics["seen"], metrics["unseen"]
    assert (seen["pixels"]["model"], unseen["pixels"]["model"]) == (3, 2)
    best = min(seen["pixels"][name] for name in ("copy", "linear", "ballistic"))
    assert seen["ratio"] == pytest.approx(3 / best, abs=1e-3)
    assert [item.value for item in evaluation.items] == pytest.approx([1, 1, 1, 5, 2])
    worst_first = [row[0] for row in evaluation.tables[1].rows]
    assert worst_first == evaluation.charts[0].x == ["orbit", "pong", "pinball"]
    assert "Over 30 frames, its largest error is on orbit: 5.0 pixels" in evaluation.verdict
    assert "on 2 seen types (95% interval" in evaluation.verdict
    assert "on 1 unseen type (one scene gives no interval)" in evaluation.verdict
    assert evaluation.headline.value == pytest.approx((seen["ratio"] + unseen["ratio"]) / 2)
    assert f"The mean of the two is {evaluation.headline.text}." in evaluation.verdict
    assert evaluation.tables[0].rows[0][-2:] == [None, 2]  # no interval; one frame ahead


@pytest.mark.parametrize(("count", "is_sure"), [(1, False), (3, True)])
def test_a_win_without_an_interval_below_one_could_be_chance(count, is_sure):
    scenes = [simulated("orbit", n) for n in range(count)]
    trials = run_trials(scenes, {"model": Offset(scenes, {"orbit": 0.01})})
    verdict = summarise(trials, {"orbit"})[0].verdict
    assert verdict.startswith("The model beats every baseline")
    assert ("could be chance" not in verdict) == is_sure


def test_a_missing_prediction_counts_as_the_last_known_state():
    scenes = [replace(simulated("pinball"), type="lost")]
    _, metrics = summarise(run_trials(scenes, {"model": Offset(scenes, {"lost": np.nan})}), ())
    assert metrics["missing_body_frames"] == 60
    assert metrics["unseen"]["pixels"]["model"] == metrics["unseen"]["pixels"]["copy"]


@pytest.mark.parametrize("size", [1, 3])
def test_intervals_cover_the_truth_even_for_tiny_groups(size, monkeypatch):
    monkeypatch.setattr("kilnline.scoring.bootstrap.RESAMPLES", 100)
    rng = np.random.default_rng(0)
    bounds = [interval(stratified_means(list(rng.normal(size=(12, size))))) for _ in range(60)]
    assert 0.85 <= np.mean([low < 0 < high for low, high in bounds]) < 1


class Ballistic:
    def predict(self, given, frames):
        poses = [ballistic(scene, frames) for scene in given]
        return [np.concatenate([one, 0 * one], axis=-1) for one in poses]


def test_long_rollouts_realism_and_lost_types_are_reported():
    scenes = [simulated("chain"), simulated("orbit"), simulated("pyramid", frames=91)]
    predictors = {"model": Ballistic()}
    long = run_long_trials(scenes, predictors, 90)
    evaluation, metrics = summarise(run_trials(scenes, predictors), {"chain", "pyramid"}, long)
    scores, realism = metrics["long"], metrics["realism"]
    assert (scores["scenes"], scores["scenes_too_short"], scores["frames"]) == (2, 1, 90)
    assert scores["pixels"]["model"] == scores["pixels"]["ballistic"] > 10
    assert "chain" in scores["types_lost"] and "without 1 scenes" in evaluation.verdict
    assert scores["pixels"]["pymunk"] < 0.05 * scores["pixels"]["model"]
    assert realism["model"]["joint_stretch"] > 5 * realism["truth"]["joint_stretch"] > 0
    assert realism["truth"]["energy_drift"] == 0 < realism["model"]["energy_drift"]


def test_published_models_appear_only_beside_a_like_task():
    trials = run_trials([simulated("orbit")], {"model": Ballistic()})
    assert "LFM2" not in str(summarise(trials, ())[0])
    assert "LFM2" in str(summarise(trials, (), beside_published=True)[0].tables[2])


def drifting(name):
    sketch = Sketch(np.random.default_rng(0))
    sketch.gravity = (0, 0)
    sketch.disc((100, 500), 10, (1, 0, 0), (50, 20))
    return sketch.simulate(name, 95)


def test_no_ratio_is_taken_to_an_exact_baseline():
    scenes = [simulated("chain"), drifting("pong")]
    trials = run_trials(scenes, {"model": Offset(scenes, {"chain": 1, "pong": 2})})
    evaluation, metrics = summarise(trials, {"chain"})
    assert metrics["unseen"]["ratio"] is metrics["unseen"]["ratio_high"] is None
    assert evaluation.headline.value == metrics["ratio"] == metrics["seen"]["ratio"] < 1
    assert "does not beat" in evaluation.verdict and "ratio is undefined" in evaluation.verdict
    assert f"is {evaluation.headline.text} times" in evaluation.verdict
    alone = run_trials(scenes[1:], {"model": Offset(scenes[1:], {"pong": 2})})
    evaluation, metrics = summarise(alone, ())
    assert (evaluation.headline.name, evaluation.headline.value) == ("error in pixels", 2)
    assert metrics["ratio"] is None and f"{evaluation.headline.text} pixels" in evaluation.verdict


def test_the_player_opens_on_the_type_that_the_verdict_names_and_plays_long_rollouts():
    scenes = [simulated("orbit", frames=124), simulated("chain", frames=124), simulated("pyramid")]
    predictors = {"model": Ballistic()}
    trials, long = run_trials(scenes, predictors), run_long_trials(scenes, predictors, 120)
    rollouts = typical_and_worst(trials, long, ())
    (first,) = (rollout for rollout in rollouts if rollout["opens"])
    assert f"largest error is on {first['type']}:" in summarise(trials, (), long)[0].verdict
    lengths = {rollout["type"]: len(rollout["tracks"][1]["poses"]) - 1 for rollout in rollouts}
    assert lengths == {"orbit": 120, "chain": 120, "pyramid": 30}


def test_the_published_measure_is_a_share_of_the_diagonal():
    scenes = [simulated("pinball")]
    _, metrics = summarise(run_trials(scenes, {"model": Offset(scenes, {"pinball": 7})}), ())
    assert metrics["unseen"]["percent_of_diagonal_at_15"]["model"] == pytest.approx(0.7)


def test_overlap_and_energy_are_measured_in_pixels():
    sketch = Sketch(np.random.default_rng(0))
    sketch.floor()
    sketch.disc((100, 62), 10, (3, 0, 0))
    given = sketch.simulate("rest", 4)
    sunk = np.array([[[100.0, 58, 0, 0, 0, 0]]])
    overlap, stretch, energy = measure(given, locate_joints(given), sunk)
    assert np.isnan(stretch) and (overlap, energy) == pytest.approx((4, -4), abs=0.3)
