"""The main job, through a real `dvc repro`. The tests share one project and run in order."""

import json
import re
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

from kilnline import api
from kilnline.branches.physics.scoring.trials import BASELINES
from kilnline.branches.physics.sources.packing import scene_text
from kilnline.cli.main import main
from kilnline.core.files import content_hash
from tests.browser import check_report
from tests.project import SHARED, STAGES, Project, needs_shared, wait_for
from tests.scenes import simulated, write_packed

SMALL = (
    "physics.data={train_per_type: 1, random_scenes: 12, frames: 91}",
    "physics.tokenizer.codec=impulses",  # which beats the baselines after seconds of training
    "physics.model={hidden: 32, mlp: 64, layers: 1, heads: 2}",
    "physics.train={steps: 200, batch_size: 16}",
    "runtime.checkpoint_seconds=0",
)


def names(*stages):
    return [f"{stage}@physics" for stage in stages]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """Run to the end, after a `kill -9` in the middle of training."""
    project = Project(tmp_path_factory.mktemp("a project é"), *SMALL)
    project.shares_warm_process = False  # a plain `dvc repro`
    killed = project.start("dvc", "repro")
    wait_for(
        lambda: list(project.root.glob(".kilnline/checkpoints/*/*/*.safetensors")) or killed.poll()
    )
    killed.send_signal(signal.SIGKILL)
    killed.communicate()  # returns only once the stage, which shares the pipe, has ended too
    project.resumed = project.run("dvc", "repro").stdout
    project.shares_warm_process = True
    return project


@pytest.fixture(scope="module")
def export(project, tmp_path_factory):
    return shutil.copytree(
        project.root / "data/physics/export", tmp_path_factory.mktemp("m") / "model"
    )


def test_a_killed_run_resumes_and_gives_the_bytes_of_a_clean_one(project, export, tmp_path):
    assert (
        "resuming at step" in project.resumed and "Running stage 'tokenize" not in project.resumed
    )
    clean = Project(tmp_path, *SMALL, "runtime.checkpoint_seconds=1000", "runtime.workers=2")
    clean.run_here("physics", "link", *STAGES)
    for output in (project.root / "data/physics").iterdir():
        assert content_hash(output) == content_hash(tmp_path / "data/physics" / output.name), output


def test_the_trained_model_beats_the_best_baseline_and_the_untrained_one(project):
    metrics = json.loads(project.run("dvc", "metrics", "show", "--json").stdout)[""]["data"]
    for side in ("seen", "unseen"):
        errors = metrics["reports/physics/metrics.json"]["data"][side]["pixels"]
        assert errors["model"] < 0.6 * min(errors[one] for one in (*BASELINES, "untrained"))
    statistics = metrics["reports/physics/TOKENIZER_STATS.json"]["data"]
    assert (statistics["vocab_size"], statistics["n_train_scenes"]) == (512, 12)
    assert 0 < statistics["median_tokens_per_scene"] <= statistics["p90_tokens_per_scene"]
    assert statistics["p90_tokens_per_scene"] <= statistics["max_tokens"]


def test_the_report_works_in_a_browser(project):
    text = check_report(project.root / "reports/physics/index.html")
    assert "times the best baseline" in text and "LFM2" not in text
    assert "Its codec, impulses, is a rigid-body solver" in text


def test_nothing_reruns_for_no_change_or_a_runtime_setting(project, tmp_path):
    project = project.copied_into(tmp_path)
    project.set("runtime.workers=2", "runtime.progress=false", "text.train.lr=0.5")
    assert project.repro() == []


def test_a_learning_rate_reruns_training_and_what_follows(project, tmp_path):
    project = project.copied_into(tmp_path)
    project.set("physics.train.lr=0.02", "physics.train.steps=5")
    assert project.repro() == names("train", "evaluate", "export", "report")


def test_bad_params_stop_the_run_before_any_work(project, tmp_path):
    project = project.copied_into(tmp_path)
    project.set("physics.evaluate.scenes=1", "physics.data.seed=1")
    failed = project.run("dvc", "repro", check=False)
    assert failed.returncode and "physics.evaluate.scenes: unknown key" in failed.stdout
    assert "Traceback" not in failed.stdout and "ingest" not in failed.stdout


def test_a_changed_source_file_reruns_ingest(tmp_path):
    source = write_packed(tmp_path / "scenes", {"train": {"orbit": [0]}, "val": {"orbit": [1]}})
    project = Project(tmp_path / "project", "physics.source=../scenes", "physics.data.frames=95")
    assert project.repro("ingest") == names("ingest")
    assert project.repro("ingest") == []
    write_packed(source, {"train": {"orbit": [0, 2]}})
    assert project.repro("ingest") == names("ingest")
    assert project.json("data/physics/dataset/dataset.json")["counts"]["train"] == {"orbit": 2}
    source.rename(tmp_path / "moved")
    project.set("physics.source=../moved")
    assert project.repro("ingest") == names("ingest")


def predict(export, *arguments):
    return main(["predict", str(export), *map(str, arguments)])


def test_predict_reads_only_the_context_and_writes_the_scene_format(export, tmp_path):
    lines = scene_text(simulated("wrecking_ball")).splitlines()
    (tmp_path / "whole.jsonl").write_text("\n".join(lines))
    (tmp_path / "cut.jsonl").write_text("\n".join([*lines[:7], "never read"]))
    for name in ("whole.jsonl", "cut.jsonl"):
        options = ["--context", 6, "--frames", 9, "--out", tmp_path / "out", "--gif"]
        assert predict(export, tmp_path / name, *options) == 0
    written = (tmp_path / "out/whole.jsonl").read_text()
    assert written == (tmp_path / "out/cut.jsonl").read_text()
    header, *frames = written.splitlines()
    assert header == lines[0]
    assert [json.loads(frame)["frame"] for frame in frames] == list(range(7, 16))
    ours, true = json.loads(frames[0])["objects"], json.loads(lines[7])["objects"]
    assert [list(one) for one in ours] == [list(one) for one in true]
    assert ours[-1]["position"] == pytest.approx(true[-1]["position"], abs=2)
    assert (tmp_path / "out/whole.gif").read_bytes().startswith(b"GIF8")
    scene = api.read_scene(tmp_path / "whole.jsonl", 6).scene
    (states,) = api.load_predictor(export).predict([scene], 9)
    assert states[0, -1, 0] == pytest.approx(ours[-1]["position"]["x"], abs=1e-4)


def test_predict_handles_one_frame_hundreds_of_bodies_and_missing_keys(export, tmp_path):
    material = {"mass": 1, "friction": 0.5, "elasticity": 0.5}
    places = [{"x": 9 * (at % 25), "y": 9 * (at // 25)} for at in range(600)]
    bodies = [
        {"id": 7 * at, "type": "circle", "radius": 5, "position": place, "material": material}
        for at, place in enumerate(places)
    ]
    bodies[0]["material"] = material | {"mass": float("inf")}
    header = {"gravity": {"x": 0, "y": -981}, "timestep": 0.01, "objects": bodies}
    frame = {
        "frame": 1,
        "objects": [body | {"velocity": {"x": 0, "y": 0}} for body in bodies[::-1]],
    }
    (tmp_path / "a.jsonl").write_text(f"{json.dumps(header)}\n{json.dumps(frame)}")
    (states,) = api.load_predictor(export).predict([api.read_scene(tmp_path / "a.jsonl").scene], 3)
    assert states.shape == (3, 600, 6) and np.isfinite(states).all() and not states[:, 0].any()


def test_predict_refuses_to_lose_or_misread_anything(export, tmp_path, capsys):
    scene = tmp_path / "a.jsonl"
    scene.write_text(scene_text(simulated("pinball", frames=4)))
    other = shutil.copytree(export, tmp_path / "other")
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    tokenizer["model"]["merges"].pop()
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    newer = shutil.copytree(export, tmp_path / "newer")
    (newer / "codec.json").write_text('{"format": "kilnline-codec", "format_version": 99}')
    out = tmp_path / "out"
    for arguments, message in [
        ((export, scene, "--out", tmp_path), "would overwrite"),
        ((export, scene, scene, "--out", out), "2 scenes are named a.jsonl"),
        ((export, scene, "--context", 5, "--out", out), "ends after 4 frames"),
        ((export, tmp_path / "absent.jsonl", "--out", out), "absent.jsonl: No such file"),
        ((tmp_path, scene, "--out", out), "is no export"),
        ((other, scene, "--out", out), "not the one that this model was trained with"),
        ((newer, scene, "--out", out), "version 99 is not one that this release reads"),
    ]:
        assert predict(*arguments) == 1
        assert message in capsys.readouterr().err
    assert not out.exists()


def test_the_model_cards_example_runs_without_kilnline(export):
    card = (export / "README.md").read_text()
    assert json.loads((export / "kilnline.json").read_text())["hashes"]["dataset"] in card
    assert "radius of 2 px" in card and "| the timestep | 0.01667 s |" in card
    example = (
        "import sys; sys.modules['kilnline'] = None\n" + card.split("```python")[1].split("```")[0]
    )
    printed = subprocess.check_output([sys.executable, "-c", example], cwd=export, text=True)
    assert re.fullmatch(r" h El a Ja [A-J][a-z]<eos>\n", printed)


@needs_shared
def test_the_public_samples_can_be_predicted_and_scored(export, tmp_path, capsys):
    (loose,) = SHARED.glob("scenes/loose/*.jsonl")
    assert predict(export, loose, "--context", 61, "--frames", 30, "--out", tmp_path) == 0
    assert len((tmp_path / loose.name).read_text().splitlines()) == 31
    capsys.readouterr()
    assert main(["score", str(export), str(SHARED / "scenes/val/pong.tar.gz"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["unseen"]["scenes"] == 3
