"""`kilnline bench --only gpu`, at the size that it has on a CPU."""

import json
import os
import subprocess
import sys

import pytest
import torch

from kilnline.bench import gpu, gpu_speed
from kilnline.bench.peer import steady_trainer_rate
from kilnline.bench.projects import Project
from kilnline.cli.main import main
from kilnline.engine.learner import Learner
from kilnline.project.checks import check_project
from kilnline.project.kinds import KINDS
from tests.installed import absent_on_a_bare_machine
from tests.project import ROOT

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")


def test_it_proves_every_branch_on_a_bare_machine(tmp_path):
    # Every Python that starts loads this, and so does the training that gets killed.
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys; sys.modules.update(dict.fromkeys({absent_on_a_bare_machine()}))"
    )
    command = [sys.executable, "-m", "kilnline", "bench", "--only", "gpu", "--json"]
    variables = os.environ | {"PYTHONPATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-4000:]
    rows = {row["name"].removeprefix("gpu:"): row for row in json.loads(done.stdout)}
    assert set(rows) == {
        *(f"{name}:training" for name in (*KINDS, *gpu.VARIANTS)),
        *(f"{name}:score" for name in KINDS),
        *("text:peak", "mae:peak", "physics:peak", "moe:peak", "text:trainer", "text:checkpoints"),
    }
    for branch in KINDS:
        step = rows[f"{branch}:training"]["note"].partition("killed at step ")[2].partition(";")[0]
        assert 0 < int(step) <= gpu.STEPS and f"resuming at step {step}\n" in done.stderr
    assert "needs accelerate" in rows["text:trainer"]["note"]
    assert "gpu:lora was not measured" in done.stderr
    # A row is printed before the next part starts.
    assert done.stderr.index("gpu:text:peak: ours") < done.stderr.index("resuming at step")


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    root = tmp_path_factory.mktemp("bench") / "data"
    return Project.prepared(root, "text", *gpu.overrides("text", False), "text.train.steps=8")


def test_a_device_that_learns_wrongly_fails_and_the_other_parts_still_run(
    text, monkeypatch, capsys
):
    step = Learner.step

    def spoilt(learner, at):
        if learner.dtype == torch.float16:
            learner._peaks = [0.0] * len(learner._peaks)
        return step(learner, at)

    def prepared(root, branch, *overrides):
        if branch == "mae":
            raise RuntimeError("no kernel image\nis available")
        return text

    monkeypatch.setattr(Learner, "step", spoilt)
    monkeypatch.setattr(Project, "prepared", prepared)
    assert main(["bench", "--only", "gpu", "--parts", "mae", "float16"]) == 1
    printed = capsys.readouterr()
    assert "error: gpu:mae, gpu:float16:training failed" in printed.err
    assert "RuntimeError: no kernel image" in printed.out and "is below 0.99" in printed.out


def test_the_peer_is_the_trainer_where_accelerate_is_installed(text):
    rate, what = steady_trainer_rate(text.settings, text.paths.tokenizer, text.paths.tokens, CPU)
    assert rate > 0 and what.startswith("the Trainer")


def test_lora_is_timed_with_two_waits_for_the_device(text, monkeypatch):
    times = iter([10.0, 13.0])
    monkeypatch.setattr(gpu_speed, "now", lambda _: next(times))
    [row] = gpu_speed.lora_speed(text, CPU)
    assert row.name == "gpu:lora:peak" and "512 tokens/s" in row.note  # 3 steps of 8 rows of 64


def test_parts_need_their_group(capsys):
    assert main(["bench", "--parts", "text"]) == 1
    assert "Add --only gpu" in capsys.readouterr().err


@pytest.mark.parametrize("branch", gpu.FULL)
def test_a_cards_params_are_valid(branch):
    params = check_project(ROOT, [f"branches=[{branch}]", *gpu.overrides(branch, True)])
    assert params.preset == "gpu"


def test_a_card_is_timed_for_as_long_whatever_its_speed():
    slow, fast, faster = (gpu_speed.steps_to_time(1e14, peak) for peak in (1e9, 1e15, 2e15))
    assert slow == 3 and fast > 30 and abs(faster - 2 * fast) <= 1
