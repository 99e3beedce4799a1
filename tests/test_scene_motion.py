"""The motion codec: what its text says, what it leaves to the model, and a real run."""

import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.floors import MotionReplay
from kilnline import api
from kilnline.branches.physics.codecs.motion.codec import ANSWER, MotionCodec, world_of
from kilnline.branches.physics.data.store import SceneStore
from kilnline.branches.physics.scoring.trials import run_trials
from kilnline.branches.physics.simulation.sketch import Sketch
from kilnline.branches.physics.sources.packing import scene_text
from kilnline.cli.main import main
from kilnline.core.errors import KilnlineError
from kilnline.export.checks import read_checks
from kilnline.export.settings import find_llama_server
from kilnline.tokens.bpe import load_tokenizer
from kilnline.tokens.packed import IGNORED, TokenFile
from tests.browser import check_report, opened
from tests.downloads import downloads
from tests.project import STAGES, Project
from tests.scenes import simulated, write_packed
from tests.tuning import named_run, write_foreign

CODEC = MotionCodec(neighbours=4, steps_per_scene=50)
BALL = (1, 0.5, 0.5)


def sketch():
    return Sketch(np.random.default_rng(0))


def lines_of(scene, codec=CODEC):
    return [line for line in codec.document(scene).splitlines() if ">" in line]


def answering(answer, asked=None):
    def write(passages):
        if asked is not None:
            asked.append([passage.lines[0].prompt for passage in passages])
        return [[answer] for _ in passages]

    return write


def test_a_document_has_a_line_of_words_and_integers_for_each_body_and_frame():
    scene = simulated("wrecking_ball", frames=20)
    lines = lines_of(scene)
    assert len(lines) == 19 * len(scene.bodies)
    assert all(re.fullmatch(f"[a-z0-9 -]+ >{ANSWER}", line) for line in lines)
    assert CODEC.document(replace(scene, type="other")) == CODEC.document(scene)
    windows = CODEC.windows(scene, 64, np.random.default_rng(0))
    assert windows and {w.prompt + w.answer for w in windows} <= {f"{line}\n" for line in lines}


def test_a_wall_is_listed_before_it_is_touched_and_the_model_must_tell():
    drop = sketch()
    drop.floor()
    drop.disc((400, 70), 12, BALL)
    lines = lines_of(drop.simulate("drop", 12))
    kinds = [("wall" in line, line.split("> ")[1].split()[0]) for line in lines]
    assert list(dict.fromkeys(kinds))[:3] == [(False, "free"), (True, "free"), (True, "push")]


def test_a_thick_wall_reads_as_a_usual_one_with_the_same_surface():
    drop = sketch()
    drop.floor()
    drop.disc((400, 70), 12, BALL)
    scene = drop.simulate("drop", 30)
    thick = scene.statics.copy()
    thick["position"] -= (0, 10)
    assert lines_of(replace(scene, statics=thick)) != lines_of(scene)
    thick["radius"] += 10
    assert lines_of(replace(scene, statics=thick)) == lines_of(scene)


def test_without_neighbours_the_text_has_positions_and_no_geometry():
    scene = simulated("seesaw", frames=40)
    bare = replace(scene, statics=scene.statics[:0], joints=scene.joints[:0])
    lines = lines_of(scene, MotionCodec(0, 50))
    assert lines == lines_of(bare, MotionCodec(0, 50))
    assert all(re.match(r"(disc|box)( -?\d+)+ at -?\d+ -?\d+ moves", line) for line in lines)


def test_the_codec_neither_stops_nor_corrects_a_body():
    """With answers that ignore them, floors and joints do nothing."""
    scene, asked = simulated("chain", frames=4), []
    (states,) = CODEC.predict(answering(" free\n", asked), [scene], 90)
    seconds = np.arange(1, 91)[:, None] * scene.timestep
    np.testing.assert_allclose(states[..., 4], scene.states[-1, :, 4] - 981 * seconds, atol=1e-6)
    assert states[-1, :, 1].max() < 0
    assert [*map(len, asked)] == [len(scene.bodies)] * 90


def test_an_immovable_body_is_never_asked_about():
    scene = sketch()
    scene.box((400, 100), (80, 20), (0, 0.5, 0.5), (30, 0))
    scene.disc((400, 300), 12, BALL)
    asked = []
    given = scene.simulate("lift", 2)
    (states,) = CODEC.predict(answering(" push 9 9 9 9 9\n", asked), [given], 3)
    assert all(prompt.startswith("disc") for prompts in asked for prompt in prompts)
    np.testing.assert_allclose(states[:, 0, :2], [[400 + n / 2, 100] for n in (3, 4, 5)])


def test_true_answers_replay_the_scene():
    scenes = [simulated(name) for name in ("avalanche", "chain", "seesaw", "billiards")]
    trials = run_trials(scenes, {"model": MotionReplay(scenes)})
    errors = dict(zip(trials.methods, trials.errors.mean((0, 2)), strict=True))
    assert errors["model"] < 0.1 * errors["ballistic"]


@pytest.mark.parametrize(("name", "frames"), [("pendulum", 4), ("newtons_cradle", 61)])
def test_pins_are_located_from_the_frames(name, frames):
    world, _ = world_of(simulated(name, frames=frames))
    heights = world.joints["at"][world.joints["other"] < 0].imag
    assert np.median(heights) == pytest.approx({"pendulum": 500, "newtons_cradle": 450}[name], 0.01)


def test_a_heap_of_thousands_is_refused():
    scene = simulated("pinball", frames=1)
    heap = replace(scene, bodies=scene.bodies.repeat(2000), states=scene.states.repeat(2000, 1))
    with pytest.raises(KilnlineError, match="more than 1,000,000 pairs"):
        CODEC.predict(answering(" free\n"), [heap], 1)


SMALL = (
    "runtime={workers: 1, progress: false, device: cpu}",
    "physics.data.frames=124",
    "physics.model={hidden: 32, mlp: 64, layers: 2, heads: 2}",
    "physics.train={steps: 150, batch_size: 16, precision: float32}",
)
TYPES = ("basketball", "pendulum", "head_on")


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    root = tmp_path_factory.mktemp("motion")
    splits = {"train": dict.fromkeys(TYPES, range(6)), "val": {"basketball": [6], "pong": [0]}}
    write_packed(root / "scenes", splits, frames=124)
    changes = ("physics.source=scenes", "physics.evaluate.long_horizon=120")
    project = Project(root, *SMALL, *changes, "physics.export.formats=[gguf]")
    project.run_here("physics")
    project.set("physics.export.formats=[]", "physics.evaluate.long_horizon=0")
    return project


def test_the_default_run_learns_a_bpe_of_whole_scenes_and_trains_on_answers(project):
    data = project.root / "data/physics"
    tokenizer = load_tokenizer(data / "tokenizer")
    scenes = SceneStore(data / "dataset", "train").read(range(12))
    lengths = [len(tokenizer.encode(CODEC.document(scene))) for scene in scenes]
    assert project.json("reports/physics/TOKENIZER_STATS.json")["max_tokens"] == max(lengths)
    assert len(tokenizer.encode(" -13", add_special_tokens=False)) == 1
    labels = TokenFile(data / "tokens", "train").read(np.arange(20))["labels"]
    assert re.fullmatch(f"({ANSWER}\n)+", tokenizer.decode(labels[labels != IGNORED]))
    metrics = project.json("reports/physics/metrics.json")
    assert (metrics["codec"], metrics["missing_body_frames"]) == ("motion", 0)
    assert metrics["loss"] < 2  # of the 6.2 that guessing among 512 tokens gives
    assert ("llama.cpp" in str(read_checks(data / "export"))) == bool(find_llama_server())


def test_every_page_names_the_codec_and_the_player_opens_on_the_worst_type(project, capsys):
    sentence = "Its codec, motion, moves bodies by inertia and gravity"
    main(["summary", str(project.root)])
    assert sentence in capsys.readouterr().out
    assert sentence in (project.root / "data/physics/export/README.md").read_text()
    report = project.root / "reports/physics/index.html"
    assert "LFM2" not in check_report(report)
    with opened(report) as page:
        verdict = page.inner_text("#verdict")
        assert sentence in verdict and "one frame ahead" in page.inner_text("header")
        assert f"largest error is on {page.input_value('#type')}:" in verdict
        assert page.locator("#scene option:checked").inner_text() == "worst"
        assert page.get_attribute("#time", "max") == "120"


def test_the_export_continues_a_scene_without_kilnline(project, tmp_path):
    export = shutil.copytree(project.root / "data/physics/export", tmp_path / "model")
    (tmp_path / "a.jsonl").write_text(scene_text(simulated("wrecking_ball")))
    script = (
        "import runpy, sys; sys.modules['kilnline'] = sys.modules['outlines_core'] = None;"
        "runpy.run_path('model/continue_scene.py', run_name='__main__')"
    )
    command = [sys.executable, "-c", script, "a.jsonl", "--context", "40", "--frames", "4"]
    (tmp_path / "b.jsonl").write_bytes(subprocess.check_output(command, cwd=tmp_path))
    alone = api.read_scene(tmp_path / "b.jsonl").scene
    given = api.read_scene(tmp_path / "a.jsonl", 40).scene
    predictor = api.load_predictor(export, "cpu")
    predictor.ranges = None
    assert alone.first_frame == 41
    np.testing.assert_allclose(alone.states, predictor.predict([given], 4)[0], atol=1e-4)


def scored(capsys, *arguments):
    capsys.readouterr()
    assert main(["score", *map(str, arguments), "--long-horizon", "0", "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_a_chain_of_runs_is_never_scored_on_what_it_trained_on(project, capsys):
    root = project.root
    splits = {"train": {"orbit": [0]}, "val": {"basketball": [0, 7], "pinball": [0]}}
    write_packed(root / "later", splits, frames=124)
    changes = ("physics.source=later", "physics.data.val_per_type=2", "physics.train.steps=1")
    first = named_run(root, "first", *changes, "physics.model.checkpoint=data/physics/export")
    second = named_run(root, "second", *changes, "physics.model.checkpoint=first")
    for run in (first, second):
        assert (run.metrics()["seen"]["scenes"], run.metrics()["unseen"]["scenes"]) == (1, 1)
        assert "1 validation scene(s) that an earlier run trained on are left out" in run.page()
        assert "is incomplete" not in run.page()
    assert scored(capsys, second.export, root / "later/val")["training_scenes_dropped"] == 1


@pytest.fixture
def one_scene(tmp_path):
    return write_packed(tmp_path / "scenes", {"val": {"pinball": [0]}})


def tune_and_score(project, checkpoint, one_scene, capsys):
    assert scored(capsys, checkpoint, one_scene)["missing_body_frames"] == 0
    write_packed(one_scene, {"train": {"pinball": [1]}})
    changes = (f"physics.source={one_scene}", "physics.data.frames=95", "physics.train.steps=2")
    changes += ("physics.train.batch_size=2", f"physics.model.checkpoint={checkpoint}")
    tuned = named_run(project.root, one_scene.parent.name, *changes, stages=STAGES)
    assert tuned.metrics()["missing_body_frames"] == 0
    assert "training data is incomplete" in tuned.page()
    return load_tokenizer(tuned.export)


def test_any_language_model_is_scored_and_tuned_with_its_own_tokenizer(project, one_scene, capsys):
    checkpoint = write_foreign(project.root / "gpt", max_position_embeddings=128)
    assert tune_and_score(project, checkpoint, one_scene, capsys).get_vocab_size() == 293
    assert main(["score", str(checkpoint), str(one_scene), "--codec", "kicks"]) == 1
    assert "Give motion, frames or a function" in capsys.readouterr().err


@downloads
@pytest.mark.slow
def test_distilgpt2_is_scored_and_tuned(project, one_scene, capsys):
    tokenizer = tune_and_score(project, "distilbert/distilgpt2", one_scene, capsys)
    assert tokenizer.get_vocab_size() == 50257
