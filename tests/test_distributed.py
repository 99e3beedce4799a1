"""The train stage under torchrun, and under `kill -9`."""

import os
import shutil
import signal
import socket
import sys

import psutil
import pytest
import torch
from safetensors.torch import load_file

from tests.project import Project, wait_for
from tests.tiny import sentences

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
    os.kill(second.pid, signal.SIGKILL)
    output, _ = process.communicate(timeout=120)
    assert process.returncode == 1 and "rank 1 was killed by SIGKILL" in output
    assert "Traceback" not in output and not any(rank.is_running() for rank in ranks)
    project.set("runtime.processes=1")
    assert "resuming at step" in project.run(*TRAIN).stdout
    torch.testing.assert_close(weights(project), weights(alone), atol=2e-4, rtol=0)


def test_two_nodes_resume_one_process_and_match_it(alone, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"runtime.rendezvous=127.0.0.1:{probe.getsockname()[1]}"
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
