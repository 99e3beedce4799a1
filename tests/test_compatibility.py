"""What earlier releases stored still opens, and the public names are still there."""

import inspect
import json
import re
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest

from kilnline import api
from kilnline.branches.mae import filling
from kilnline.branches.physics.codecs.registry import load_codec
from kilnline.branches.physics.model.trained import trained_by_model
from kilnline.branches.text.data.corpus import read_documents
from kilnline.cli.main import build_parser, main
from kilnline.compare.diff import DIFF
from kilnline.engine.history import History
from kilnline.engine.snapshots import Stored
from kilnline.export.checks import read_checks
from kilnline.export.folder import read_export
from kilnline.project.checkpoint_notes import read_notes
from kilnline.project.fingerprint import read_fingerprint
from kilnline.project.kinds import KINDS
from kilnline.project.layout import Layout
from kilnline.project.params import load_params
from kilnline.project.pins import read_pins
from kilnline.report.rollouts import packed_rollouts
from kilnline.runs.listing import LISTING
from kilnline.runs.records import read_record
from kilnline.runs.request import Request
from kilnline.runs.sweep import SWEEP, Result, expand
from kilnline.runs.sweep_plan import command_of, read_plan
from kilnline.scoring.evaluation import read_evaluation
from kilnline.scoring.held_out import shared_examples
from tests.imagery import kilnline, read_tiff
from tests.project import ROOT, Project
from tests.tiny import ALONE

STORED = Path(__file__).with_name("stored")
# A later release's folder holds only the formats that were new in it.
every_release = pytest.mark.parametrize("stored", [STORED / "0.1"], ids=lambda path: path.name)
COMMANDS = (
    "bench --only tokens --json --seconds 1 --text builtin --data d",
    "chat m hello --system s --max-tokens 1 --temperature 1 --top-k 1 --top-p 1 --seed 1",
    "chat m --device cpu --trust-remote-code --no-think",
    "check --set a=b",
    "checkpoints --clear a b",
    "classify m a b --out f --probe s --bands 1,B02 --bands-per-date 6 --trust-units --device cpu",
    "diff a b --json --html f",
    "diff --markdown",
    "diff a b --fail-if-worse",
    "embed m a b --out f --nodata 0",
    "env-server --port 1 --host 127.0.0.1",
    "generate m p --max-tokens 1 --temperature 1 --top-k 1 --top-p 1 --seed 1",
    "generate m p --trust-remote-code",
    "init d",
    "pack s --out d",
    "params w",
    "predict m a --context all --scale 100 --out d",
    "predict m a b --context 1 --frames 1 --out d --gif",
    "reconstruct m a --out d --mask f --nodata 0",
    "reconstruct m a --out d --widen 1",
    "repair d",
    "run --set a=b --target t --force --name n",
    "run --seeds 3",
    "runs",
    "runs --csv",
    "runs --json",
    "runs s --markdown --html f --budget 1e15 --check r",
    "score m d --json",
    "score m d --labels l",
    "score m d --scale 100 --long-horizon 0",
    "score m n d --task minimal-pairs --data a=b --context 1 --device cpu --trust-remote-code",
    "serve --port 1",
    "summary d",
    "sweep a=b,c --set a=b --target t --force --name n --json",
    "sweep a=b,c --seeds 3 --csv",
    "sweep a=b,c --markdown",
)


@every_release
@pytest.mark.parametrize("branch", KINDS)
@pytest.mark.slow
def test_stored_data_and_models_score_as_they_did(stored, branch, tmp_path):
    project = Project(tmp_path, f"branches=[{branch}]", "runtime.device=cpu")
    shutil.copytree(stored / branch, tmp_path / "data" / branch)
    project.run_here(branch, "evaluate", "report")
    assert read_export(stored / branch / "export", branch)["branch"] == branch
    now, then = map(
        read_evaluation, (tmp_path / "data" / branch / "evaluation", stored / branch / "export")
    )
    assert [item.id for item in now.items] == [item.id for item in then.items]
    # Other processors round otherwise, and a rollout can turn that into another word.
    assert now.headline.value == pytest.approx(
        then.headline.value, rel=0.05 if branch == "physics" else 1e-3
    )


@every_release
def test_a_stored_export_predicts_as_it_did(stored, tmp_path):
    model, scene = stored / "physics/export", stored / "scene.jsonl"
    assert main(["predict", str(model), str(scene), "--frames", "5", "--out", str(tmp_path)]) == 0

    def velocities(folder):
        frames = map(json.loads, (folder / "scene.jsonl").read_text().splitlines()[1:])
        return [[*body["velocity"].values()] for frame in frames for body in frame["objects"]]

    np.testing.assert_allclose(velocities(tmp_path), velocities(stored / "predicted"), atol=0.01)


@every_release
def test_stored_params_and_checkpoints_open(stored):
    for preset in ("smoke", "laptop", "gpu"):
        params = load_params(stored, [f"preset={preset}", f"branches=[{','.join(KINDS)}]"])
        assert params.branches["physics"].settings.tokenizer.vocab_size == 512
    tensors = Stored(stored / "checkpoint.safetensors", ALONE)
    assert tensors.record["history"]["steps"] == 10 and tensors["weight/lm_head.weight"].shape == (
        280,
        16,
    )


def test_stored_checkpoint_notes_and_an_unfinished_sweep_open(tmp_path):
    checkpoints = STORED / "0.3/checkpoints"
    record = Stored(checkpoints / "checkpoint.safetensors", ALONE).record
    assert History(**record["history"]).versions["torch"] == ["2.13.0+cpu"]
    assert read_notes(checkpoints).models == ["3fabddd96169f8fd399670ee9437214f"]
    shutil.copytree(STORED / "0.3/unfinished-sweep", tmp_path / ".kilnline/sweeps/old")
    points = expand(["text.data.max_documents=5,6"])
    command = command_of(Request("old", target="side"), points, seeds=1)
    assert len(read_plan(tmp_path, "old", command).inputs) == 2


def includes(now, then):
    """Every stored key still has its value, and new keys may have come."""
    if isinstance(then, dict):
        return all(key in now and includes(now[key], value) for key, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(includes, now, then))
    return now == (pytest.approx(then, rel=1e-4) if isinstance(then, float) else then)


@every_release
def test_a_stored_run_opens_and_differs_as_it_did(stored, monkeypatch, capsys):
    monkeypatch.chdir(stored)
    assert read_record(stored / "run").overrides == ["physics.train.seed=1"]
    assert main(["diff", "physics/export", "run", "--json"]) == 0
    assert includes(json.loads(capsys.readouterr().out), DIFF.read(stored / "diff.json"))
    outputs = Layout(stored / "run", "physics")
    assert [check.file for check in read_checks(outputs.export)][:1] == ["model.onnx"]
    assert packed_rollouts(outputs.evaluation)[0]["type"] == "pendulum"
    (result,) = (Result(**one) for one in SWEEP.read(stored / "sweep.json")["results"])
    assert result.value == read_evaluation(outputs.evaluation).headline.value


@every_release
def test_a_stored_export_embeds_as_it_did(stored, tmp_path, monkeypatch):
    monkeypatch.chdir(stored)
    assert main(["embed", "mae/export", "chips.npz", "--out", str(tmp_path / "now.npz")]) == 0
    with np.load(tmp_path / "now.npz") as now, np.load("embeddings.npz") as then:
        assert includes(
            *({key: one[key].tolist() for key in one if key != "embeddings"} for one in (now, then))
        )
        np.testing.assert_allclose(now["embeddings"], then["embeddings"], atol=1e-4)


@pytest.mark.slow
def test_a_stored_mae_with_a_refiner_and_a_probe_scores_maps_and_fills_as_it_did(
    tmp_path, monkeypatch
):
    stored, project = STORED / "0.2/imagery", Project(tmp_path, "branches=[mae]")
    shutil.copytree(stored / "mae", tmp_path / "data/mae")
    project.set(f"mae.evaluate.labels={stored / 'labels'}", "runtime.device=cpu")
    project.run_here("mae", "evaluate")
    now, then = map(read_evaluation, (tmp_path / "data/mae/evaluation", stored / "mae/export"))
    assert now.headline.value == pytest.approx(then.headline.value, rel=1e-3)
    assert now.tables[-1].rows[-1] == then.tables[-1].rows[-1]
    project.run_here("mae", "export")
    assert kilnline("diff", stored / "mae/export", tmp_path / "data/mae/export") == 0
    assert shared_examples([then, now]).is_everything

    def with_dates(*arguments, inputs=filling._inputs):
        """That release told the autoencoder the dates while it filled."""
        batch = inputs(*arguments)
        return batch | {"time": batch["refiner_time"]}

    monkeypatch.setattr(filling, "_inputs", with_dates)
    inputs = (stored / "mae/export", stored / "images/farm/2020-04-14.tif", stored / "images/farm")
    for command, error in (("classify", 0.01), ("embed", 1e-3), ("reconstruct", 0.01)):
        assert kilnline(command, *inputs, "--out", tmp_path / f"{command}.tif") == 0
        found, made = (read_tiff(folder / f"{command}.tif") for folder in (tmp_path, stored))
        assert np.abs(found * 1.0 - made).mean() < error


@pytest.mark.slow
def test_a_stored_run_with_plugins_opens_and_predicts_as_it_did(tmp_path):
    project = Project(tmp_path)
    stored = shutil.copytree(STORED / "0.2/plugins", tmp_path, dirs_exist_ok=True)
    fingerprint = read_fingerprint(stored / "run/data/physics/fingerprints/train.json")
    assert (
        fingerprint.params["physics.model.options.width"] == 8 and "ungated.py" in fingerprint.code
    )
    scene = STORED / "0.1/scene.jsonl"
    options = ("--frames", 3, "--out", "now")
    assert (
        "changed"
        not in project.kilnline("predict", "run/data/physics/export", scene, *options).stdout
    )
    assert (stored / "now/scene.jsonl").read_text() == (
        stored / "predicted/scene.jsonl"
    ).read_text()


@pytest.mark.parametrize("name", ["0.2/impulses", "0.3/motion"])
def test_a_stored_export_of_a_later_codec_predicts_as_it_did(name):
    scene = api.read_scene(STORED / "0.1/scene.jsonl", 4).scene
    (states,) = api.load_predictor(STORED / name / "export", "cpu").predict([scene], 5)
    assert np.isfinite(states).all()
    np.testing.assert_allclose(states, np.load(STORED / name / "predicted.npy"), atol=0.05)


def test_a_stored_codec_of_two_functions_opens(tmp_path, monkeypatch):
    shutil.copytree(STORED / "0.3/functions", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    scene = api.read_scene(STORED / "0.1/scene.jsonl", 4).scene
    text = load_codec(tmp_path).document(scene)
    assert text.count("\n") == 1 + 4 * len(scene.bodies)


def test_a_stored_export_lists_the_scenes_that_it_was_trained_on():
    trained = trained_by_model(STORED / "0.3/motion/export")
    assert trained.is_complete and trained.types == {"head_on"} and len(trained.motion_ids) == 4
    assert not trained_by_model(STORED / "0.2/impulses/export").is_complete


def test_a_stored_frames_export_now_leaves_no_state_unusable():
    scene = api.read_scene(STORED / "0.1/scene.jsonl", 4).scene
    (states,) = api.load_predictor(STORED / "0.2/frames/export", "cpu").predict([scene], 5)
    then = np.load(STORED / "0.2/frames/predicted.npy")
    assert np.isfinite(states).all() and np.isnan(then).any()
    np.testing.assert_allclose(states[0, 0], then[0, 0], atol=0.05)


def test_a_stored_sweep_and_list_of_runs_print_as_they_did(tmp_path, monkeypatch, capsys):
    stored = STORED / "0.2/sweep"
    shutil.copytree(STORED / "0.1/run", tmp_path / ".kilnline/runs/kept-1")
    monkeypatch.chdir(tmp_path)
    assert main(["runs", "--json"]) == 0
    assert includes(json.loads(capsys.readouterr().out), LISTING.read(stored / "runs.json"))
    then = SWEEP.read(stored / "ranking.json")
    for sweep in ("law", "ranking.json"):
        assert main(["runs", str(stored / sweep), "--json"]) == 0
        now = json.loads(capsys.readouterr().out)
        assert includes(now, {key: then[key] for key in ("results", "groups")})
        assert now["laws"][0].keys() >= then["laws"][0].keys()
        old, new = (one["laws"][0]["budgets"][1]["loss"] for one in (then, now))
        assert old["low"] < new["value"] < old["high"]


def test_a_stored_compressed_corpus_opens_whole():
    train, val = (list(read_documents(STORED / "0.2/corpus", split)) for split in ("train", "val"))
    assert val and sorted(train + val) == sorted(f"Document №{at}." for at in range(60))


def test_stored_pins_open():
    pin = read_pins(STORED / "0.3/pins.json")["hf://lab/notes"]
    assert (pin.commit, pin.files) == ("a" * 40, {"train.jsonl": "b" * 40})


def test_every_format_has_a_stored_sample():
    files = (one for one in Path(__file__).with_name("stored").rglob("*") if one.is_file())
    stored = b"".join(map(Path.read_bytes, files))
    stored += b"".join(
        np.load(one)["format"].item().encode() for one in ROOT.glob("tests/stored/*/embeddings.npz")
    )
    assert [name for name in format_names() if name.encode() not in stored] == []


def format_names():
    source = "".join(path.read_text() for path in (ROOT / "kilnline").rglob("*.py"))
    return set(re.findall(r'Format\("([a-z-]+)"', source))


@pytest.mark.parametrize("command", COMMANDS)
def test_public_commands_and_flags(command):
    name, *rest = command.split()
    arguments = build_parser().parse_args([name, *rest])
    assert arguments.run.__module__ == f"kilnline.cli.{name.replace('-', '_')}"
    assert f"`{name}`" in (ROOT / "docs/compatibility.md").read_text()


def test_public_functions():
    signatures = {
        api.load_predictor: ["folder", "device"],
        api.Predictor.predict: ["self", "scenes", "frames"],
        api.read_scene: ["path", "frames"],
        api.write_frames: ["path", "header", "states", "first_frame"],
    }
    for function, names in signatures.items():
        assert list(inspect.signature(function).parameters)[: len(names)] == names
    assert api.SceneFile._fields == ("header", "scene")


def test_the_docs_list_every_format_and_every_key():
    listed = set(re.findall(r"`(kilnline-[a-z-]+)`", (ROOT / "docs/compatibility.md").read_text()))
    assert format_names() == listed
    reference = runpy.run_path(str(ROOT / "docs/write_params.py"))["reference"]()
    assert (ROOT / "docs/params.md").read_text() == reference, "run python docs/write_params.py"
