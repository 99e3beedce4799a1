"""Stages that are forked from a warm process behave as those that start afresh."""

import signal
import sys

import psutil
import pytest
import torch

from kilnline.core.files import content_hash
from kilnline.runs.warm import warm_variables
from tests.pipelines import TINY_TEXT, Background, is_gone
from tests.project import ENVIRONMENT, STAGES, Project, wait_for

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or torch.cuda.is_available(), reason="stages are not forked here"
)

NOSY = """
import pathlib, torch

def build(model, lr):
    is_forked = "warm.py" in pathlib.Path("/proc/self/cmdline").read_text()
    print(f"forked: {is_forked}, touched: {hasattr(torch, 'touched')}")
    torch.touched = True
    return torch.optim.AdamW(model.parameters(), lr)
"""
STAND_IN = """
import atexit, os, subprocess, sys, time
from kilnline.runs.warm import run_in_fork

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
run_in_fork("train")
print("torch" in sys.modules, sys.argv[1:], os.getcwd(), os.environ["DVC_STAGE"], flush=True)
if sys.argv[1] == "stay":
    try:
        print("ids", os.getpid(), subprocess.Popen(["sleep", "600"]).pid, "end", flush=True)
        time.sleep(600)
    except KeyboardInterrupt:
        sys.exit(130)
if sys.argv[1] == "tidy":
    atexit.register(print, "goodbye", end="")
if sys.argv[1] == "careless":
    sys.left_open = open("log", "w")
    sys.left_open.write("unflushed")
sys.exit(7)
"""


@pytest.mark.slow
def test_a_sweeps_stages_are_forked_apart_and_give_the_bytes_of_fresh_ones(tmp_path):
    project = Project(tmp_path, *TINY_TEXT, "text.train.optimizer=nosy:build")
    project.shares_warm_process = False
    project.append("nosy.py", NOSY)
    output = project.kilnline("sweep", "text.train.lr=0.01,0.02", "--name", "rates").stdout
    assert output.count("forked: True, touched: False") == 2, output
    project.set("text.train.lr=0.02")
    project.kilnline("checkpoints", "--clear", "rates-2")
    project.run_here("text", "link", *STAGES[:3])
    fresh = project.run(sys.executable, "-m", "tasks", "text", "train").stdout
    assert "forked: False" in fresh and "resuming" not in fresh
    project.run_here("text", *STAGES[4:])
    for output in ("model", "evaluation", "export"):
        forked = tmp_path / ".kilnline/runs/rates-2/data/text" / output
        assert content_hash(forked) == content_hash(tmp_path / "data/text" / output), output


@pytest.fixture
def stage(tmp_path):
    project = Project(tmp_path)
    (tmp_path / "tasks/__main__.py").write_text(STAND_IN)

    def start(argument, **changes):
        variables = ENVIRONMENT | warm_variables(ENVIRONMENT) | {"DVC_STAGE": "é"} | changes
        return Background(project, sys.executable, "-m", "tasks", argument, env=variables)

    return start


@pytest.mark.parametrize(
    ("changes", "is_forked"),
    [({}, True), ({"OMP_NUM_THREADS": "3"}, False), ({"KILNLINE_WARM": "gone"}, False)],
)
def test_a_stage_is_forked_only_where_nothing_could_differ(stage, tmp_path, changes, is_forked):
    with stage("leave", **changes) as run:
        assert run.wait() == 7
    assert run.output == f"{is_forked} ['leave'] {tmp_path} é\n"


def test_a_fork_loses_nothing_as_it_ends(stage, tmp_path):
    with stage("tidy") as tidy, stage("careless") as careless:
        assert tidy.wait() == careless.wait() == 7
    assert tidy.output.startswith("True") and tidy.output.endswith("goodbye")
    assert careless.output.startswith("True") and (tmp_path / "log").read_text() == "unflushed"


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("hits_the_fork", [True, False])
def test_a_signal_to_either_process_ends_both_and_their_children(stage, number, hits_the_fork):
    with stage("stay") as run:
        found = run.expect(r"ids (\d+) (\d+) end").groups()
        fork, child = (psutil.Process(int(pid)) for pid in found)
        assert fork.pid != run.process.pid
        (fork if hits_the_fork else run.process).send_signal(number)
        assert run.wait() == (130 if number == signal.SIGINT else -number)
        wait_for(lambda: is_gone(fork) and is_gone(child))
