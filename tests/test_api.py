"""Runs, their records and their models, through `kilnline.api`."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file, save_file

from kilnline import api
from kilnline.core.files import read_json, write_json
from kilnline.core.yaml_files import parse_yaml, write_yaml
from kilnline.runs import command
from kilnline.runs.sweep import expand
from tests.examples import files_in
from tests.odd_files import STORED
from tests.pipelines import TINY_TEXT
from tests.project import ROOT, Project
from tests.test_sweeps import keep_run, keep_sweep


def test_importing_it_loads_nothing_heavy():
    heavy = "{'torch', 'transformers', 'dvc', 'prefect', 'scipy', 'pandas'}"
    script = f"import sys, kilnline.api; assert not {heavy} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT)
    assert all(hasattr(api, name) for name in api.__all__)


def test_runs_and_curves_are_flat_records(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert api.list_runs() == api.list_curves() == []
    keep_sweep(tmp_path, "rates", ["text.train.lr=0.1,0.2"], lambda lr, seed: [lr + seed], (0, 1))
    keep_run(tmp_path, "alone", [], 5.0)
    runs = pd.DataFrame(api.list_runs())
    assert runs.groupby("group")["score"].mean().to_dict() == pytest.approx(
        {"rates-1": 0.6, "rates-2": 0.7, "alone": 5.0}
    )
    assert list(runs["text.train.lr"][:4]) == [0.1, 0.1, 0.2, 0.2] and set(runs["extra.x"]) == {2}
    for names, count in ((["rates"], 4), (["rates-2"], 2), (["rates-2-seed1", "alone"], 2)):
        assert len(api.list_runs(*names)) == count
    curves = pd.DataFrame(api.list_curves("alone")).set_index(["split", "step"])
    assert list(curves.loc["train", 10][["tokens", "loss"]]) == [200, 0.4]
    assert curves.loc["validation", 40]["loss"] == 0.2
    with pytest.raises(api.KilnlineError, match="no run, sweep or group named 'rate'"):
        api.list_runs("rate")


def test_a_named_branch_lists_the_params_that_its_kinds_preset_gave_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    kept = keep_run(tmp_path, "chain", [], 1.0)
    write_json(kept / "run.json", read_json(kept / "run.json") | {"branches": ["tuned"]})
    block = {"kind": "text", "model": {"checkpoint": "base"}}
    write_yaml(kept / "params.yaml", {"preset": "smoke", "branches": ["tuned"], "tuned": block})
    preset = {"train": {"lr": 0.5, "steps": 9}, "with_checkpoint": {"train": {"steps": 3}}}
    write_yaml(kept / "presets/text.yaml", {"smoke": preset})
    [record] = api.list_runs()
    assert {key: value for key, value in record.items() if key.startswith("tuned.")} == {
        "tuned.kind": "text",
        "tuned.model.checkpoint": "base",
        "tuned.train.steps": 3,
    }


def test_python_values_reach_a_grid_as_they_are(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    started = []
    monkeypatch.setattr(command, "_run_command", lambda root, words: started.extend(words))
    values = [1e-5, "muon", "true", "1e3", "a, b: 'é\"\n", None, False, [], {"a": [1, "x:y"]}]
    grid = {"user.value": [*values, Path("a/b"), np.int64(3)]}
    command.start(tmp_path, grid, None, "name", 1, None, False)
    read = [parse_yaml(point["user.value"], "") for point in expand(started[-1:])]
    assert read == [*values, "a/b", 3]
    for call, advice in [
        (lambda: api.sweep({"text.train.optimizer": "muon"}), "a list of values"),
        (lambda: api.run(["text.train.lr=1"]), "Give a dict"),
        (lambda: api.run({"text.train.loss": print}), "MODULE:NAME"),
    ]:
        with pytest.raises(api.KilnlineError, match=advice):
            call()


def test_the_model_of_each_kind_loads(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    kinds = ["physics", "text", "mae", "agent"]
    kept = keep_run(tmp_path, "all", [], 1.0)
    write_json(kept / "run.json", read_json(kept / "run.json") | {"branches": kinds})
    shutil.rmtree(kept / "data")
    for kind in kinds:
        shutil.copytree(STORED / kind, kept / "data" / kind)
        shutil.copytree(
            STORED / kind / "export", kept / "data" / kind / "model", dirs_exist_ok=True
        )
        loaded = api.load_model("all", kind).state_dict()
        stored = load_file(STORED / kind / "export/model.safetensors")
        assert stored and all(torch.equal(loaded[name], stored[name]) for name in stored)
    model = shutil.copytree(STORED / "text/export", kept / "data/text/model/steps/5")
    zeros = {name: 0 * tensor for name, tensor in load_file(model / "model.safetensors").items()}
    save_file(zeros, model / "model.safetensors", {"format": "pt"})
    assert not any(weights.any() for weights in api.load_model("all@5", "text").parameters())
    tokenizer = api.load_tokenizer("all", "text")
    assert tokenizer.decode(tokenizer("The end").input_ids, skip_special_tokens=True) == "The end"
    for call, advice in [
        (lambda: api.load_model("all"), "choose one of those of all: physics, text"),
        (lambda: api.load_model("all@6", "text"), r"Choose among \[5\]"),
        (lambda: api.load_model("none"), "no run named 'none'"),
        (lambda: api.load_tokenizer("all", "mae"), "no tokenizer"),
    ]:
        with pytest.raises(api.KilnlineError, match=advice):
            call()


@pytest.mark.slow
def test_the_study_in_the_docs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(Project(tmp_path, *TINY_TEXT).root)
    study = {}
    exec(files_in((ROOT / "docs/experiments.md").read_text())["study.py"], study)
    runs = study["runs"]
    assert list(runs["text.train.lr"]) == [0.003, 0.012] and set(runs["text.train.steps"]) == {20}
    for name, score in zip(runs["name"], runs["score"], strict=True):
        metrics = read_json(tmp_path / ".kilnline/runs" / name / "reports/text/metrics.json")
        assert score == pytest.approx(metrics["bits_per_byte"], abs=1e-4)
    assert {"learning_rate", "gradient_norm"} <= set(study["curves"])
    assert "train: step 20/20" in capsys.readouterr().out

    with pytest.raises(api.KilnlineError, match=r"^text\.train\.lr: found 'fast'"):
        api.run({"text.train.lr": "fast"})
