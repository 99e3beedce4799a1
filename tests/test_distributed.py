"""The train stage under torchrun and Slurm, sharded, and under `kill -9`."""

import os
import shlex
import shutil
import signal
import subprocess
import sys

import psutil
import pytest
import torch
from safetensors.torch import load_file

from kilnline.config.runtime import Runtime
from kilnline.core.errors import KilnlineError
from kilnline.engine.checkpoints import Checkpoints, step_of
from kilnline.engine.torchrun import placed
from kilnline.lm.models import load_model
from kilnline.project.training import TENSORBOARD
from tests.doors import listening
from tests.pipelines import TINY_TEXT, free_port
from tests.project import ENVIRONMENT, ROOT, Project, wait_for
from tests.ranks import CASES, run_case
from tests.tiny import sentences, tiny_model, write_tiny_tokens

pytestmark = pytest.mark.slow

TRAIN = (sys.executable, "-m", "tasks", "text", "train")
SETTINGS = (
    *("branches=[text]", "text.source=corpus.txt", "text.tokenize.block_size=32"),
    "text.model={hidden: 32, mlp: 64, layers: 1, heads: 2}",
    # Five rows, so that the ranks get unequal shares.
    "text.train={steps: 150, batch_size: 5, accumulation: 2, ema: 0.9, precision: float32}",
    *("text.train.optimizer=adamw", "text.train.lr=0.002"),
    "runtime.checkpoint_seconds=0",
)


def weights(project):
    return load_file(project.root / "data/text/model/model.safetensors")


def distance(model, expected):
    return sum((value - expected[key]).norm() for key, value in model.state_dict().items())


def checkpoints(project):
    return list(project.root.glob(".kilnline/checkpoints/*/*/[0-9]*.safetensors"))


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    root = tmp_path_factory.mktemp("alone")
    (root / "corpus.txt").write_text("\n\n".join(sentences(400)))
    project = Project(root, *SETTINGS)
    project.run_here("text", "ingest", "tokenizer", "tokenize", "train")
    return project


def untrained_copy(alone, root, *overrides):
    root.mkdir(exist_ok=True)
    shutil.copy(alone.root / "corpus.txt", root)
    project = Project(root, *SETTINGS, *overrides)
    for name in ("tokenizer", "tokens"):
        shutil.copytree(alone.root / "data/text" / name, root / "data/text" / name)
    return project


def test_a_dead_rank_fails_the_run_and_one_process_resumes_it(alone, tmp_path):
    project = untrained_copy(alone, tmp_path, "runtime.processes=2")
    process = project.start(*TRAIN)
    wait_for(lambda: any(int(one.name[:9]) > 20 for one in checkpoints(project)) or process.poll())
    ranks = psutil.Process(process.pid).children()
    (second,) = [rank for rank in ranks if rank.environ().get("RANK") == "1"]
    open_ports = listening(process.pid)
    os.kill(second.pid, signal.SIGKILL)
    output, _ = process.communicate(timeout=120)
    assert {host for host, _ in open_ports} == {"127.0.0.1"}  # gloo's; the ranks meet in files
    assert process.returncode == 1 and "rank 1 was killed by SIGKILL" in output
    assert "Traceback" not in output and not any(rank.is_running() for rank in ranks)
    project.set("runtime.processes=1")
    assert "resuming at step" in project.run(*TRAIN).stdout
    torch.testing.assert_close(weights(project), weights(alone), atol=2e-4, rtol=0)


def test_two_nodes_resume_one_process_and_match_it(alone, tmp_path):
    address = f"runtime.rendezvous=127.0.0.1:{free_port()}"
    nodes = [untrained_copy(alone, tmp_path / str(rank)) for rank in (0, 1)]
    # Killed while it writes a checkpoint at every step, so most likely in the middle of one.
    killed = nodes[0].start(*TRAIN)
    wait_for(
        lambda: (
            list(nodes[0].root.glob(".kilnline/*/*/*/.000000[0-1][1-9]*.partial")) or killed.poll()
        )
    )
    killed.kill()
    killed.communicate()
    for rank, node in enumerate(nodes):
        node.set("runtime.nodes=2", f"runtime.node_rank={rank}", address)
    processes = [node.start(*TRAIN) for node in nodes]
    outputs = [process.communicate(timeout=300)[0] for process in processes]
    assert [process.returncode for process in processes] == [0, 0], outputs
    assert "resuming at step" in outputs[0] and not (nodes[1].root / "data/text/model").exists()
    torch.testing.assert_close(weights(nodes[0]), weights(alone), atol=2e-4, rtol=0)


def test_the_trainer_engine_runs_on_two_processes(alone, tmp_path):
    changes = ("text.train.engine=hf", "text.train.batch_size=4", "text.train.steps=10")
    one = untrained_copy(alone, tmp_path / "one", *changes[1:])
    one.run_here("text", "train")
    two = untrained_copy(alone, tmp_path / "two", *changes, "runtime.processes=2")
    two.run(*TRAIN)
    torch.testing.assert_close(weights(two), weights(one), atol=2e-4, rtol=0)


def test_sharded_training_matches_one_process_and_their_checkpoints_mix(tmp_path):
    write_tiny_tokens(tmp_path)
    for name in CASES:
        run_case(name, tmp_path, "shared", stop=2)
    launcher = (sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2")
    meeting = ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")
    ended = subprocess.run(
        [*launcher, *meeting, "-m", "tests.ranks", tmp_path],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert ended.returncode == 0, ended.stderr
    assert ended.stderr.count("resuming at step 2") == len(CASES)
    for name in CASES:
        expected = run_case(name, tmp_path, "alone").model.state_dict()
        assert step_of(Checkpoints(tmp_path / f"shared-{name}").newest()) == 4
        for model in (
            run_case(name, tmp_path, "shared").model,
            load_model(tmp_path / f"model-{name}"),
        ):
            if name == "bfloat16":  # whose rounding can flip a single weight's step
                assert distance(model, expected) < 0.1 * distance(tiny_model(), expected)
            else:
                torch.testing.assert_close(model.state_dict(), expected, atol=2e-4, rtol=0)


FAULTY = """
import os
import torch

def build(model, lr):
    steps = iter(range(10**6))

    def fail(_, inputs, __):
        if os.environ["RANK"] == "1" and torch.is_grad_enabled() and next(steps) >= 20:
            {fault}

    model.get_input_embeddings().register_forward_hook(fail)
    return torch.optim.SGD(model.parameters(), lr)
"""


def test_ranks_start_again_with_smaller_micro_batches_and_outlive_a_shell_under_nohup(
    alone, tmp_path
):
    changes = ("text.train.optimizer=faulty:build", "text.train.steps=30", "runtime.processes=2")
    project = untrained_copy(alone, tmp_path, *changes, "text.train.batch_size=8")
    project.append("faulty.py", FAULTY.format(fault="torch.empty(2**60 * (len(inputs[0]) > 1))"))
    until_training = f"until [ -e {TENSORBOARD} ] || ! kill -0 $!; do sleep 0.1; done"
    line = f"nohup {shlex.join(TRAIN)} >log 2>&1 & echo $!; {until_training}"
    stage = psutil.Process(int(project.run("sh", "-c", line).stdout))
    stage.send_signal(signal.SIGHUP)
    wait_for(lambda: not stage.is_running() or stage.status() == psutil.STATUS_ZOMBIE)
    output = (tmp_path / "log").read_text()
    assert "starting the ranks again" in output and "8 rows a step in 4 micro-batches" in output, (
        output
    )
    assert "resuming at step" in output and weights(project) and "Traceback" not in output


def slurm_task(rank, tasks, nodes, port):
    names = ("PROCID", "LOCALID", "STEP_NUM_TASKS", "STEP_NUM_NODES", "JOB_ID", "STEP_NODELIST")
    values = (rank, rank if nodes == 1 else 0, tasks, nodes, 7, "127.0.0.[1-2],gpu9")
    pairs = zip(names, values, strict=True)
    return {f"SLURM_{name}": str(value) for name, value in pairs} | port


def test_sruns_tasks_are_ranks_and_one_that_fails_ends_them_all(alone, tmp_path):
    project = untrained_copy(alone, tmp_path, "text.train.optimizer=faulty:build")
    project.append("faulty.py", FAULTY.format(fault="raise ValueError('a bug')"))
    port = {"MASTER_PORT": str(free_port())}
    tasks = [project.start(*TRAIN, env=slurm_task(rank, 2, 1, port)) for rank in (0, 1)]
    first, second = (task.communicate(timeout=300)[0] for task in tasks)
    assert [task.returncode for task in tasks] == [1, 1]
    assert "2 processes with DDP" in first and "another training rank died" in first
    assert "a bug" in second and checkpoints(project)


# Two tasks on this machine, with the variables that Slurm gives each.
SRUN = """#!/bin/sh
shift
echo srun >>sruns
export SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=1 SLURM_STEP_NODELIST=127.0.0.1
SLURM_PROCID=1 SLURM_LOCALID=1 "$@" &
SLURM_PROCID=0 SLURM_LOCALID=0 "$@" && wait $!
"""


def test_the_sbatch_script_trains_on_its_tasks_and_only_once(tmp_path):
    project = Project(tmp_path, *TINY_TEXT, "text.model.init=bigram")
    project.append("bin/srun", SRUN)
    (tmp_path / "bin/srun").chmod(0o755)
    job = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "2", "MASTER_PORT": str(free_port())}
    job["PATH"] = f"{tmp_path / 'bin'}{os.pathsep}{ENVIRONMENT['PATH']}"
    first, second = (
        project.run("bash", ROOT / "docs/train.sbatch", "text", env=job).stdout for _ in range(2)
    )
    assert "2 processes with DDP" in first and "Running stage 'train" not in first
    assert "Running stage 'report" in first and second.count("Running stage") == 2  # link, twice
    assert (tmp_path / "sruns").read_text() == "srun\n"


def test_places_come_from_the_launcher(monkeypatch):
    def under(variables, **changes):
        monkeypatch.setattr(os, "environ", dict(variables))
        found = placed(Runtime(**changes))
        return found.processes, found.nodes, found.node_rank, found.rendezvous

    assert under(slurm_task(1, 2, 2, {}), processes=8) == (8, 2, 1, "127.0.0.1:20007")
    assert under({"RANK": "3", "WORLD_SIZE": "16"}) == (16, 1, 0, None)
    batch_script = {"SLURM_NTASKS": "8", "SLURM_PROCID": "0", "SLURM_JOB_ID": "7"}
    assert under(batch_script) == (1, 1, 0, None) and "RANK" not in os.environ
    node = {"SLURM_NODEID": "1", "SLURM_NNODES": "2", "SLURM_JOB_NODELIST": "g[08-09]"}
    assert under(batch_script | node, nodes=2) == (1, 2, 1, "g08:20007")
    with pytest.raises(KilnlineError, match="--ntasks-per-node=1"):
        under(slurm_task(1, 16, 2, {}), processes=8)
