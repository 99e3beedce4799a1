"""Shards are kept, and give the same bytes on any number of workers and on a Dask cluster."""

import shutil
import sys

import pytest

from kilnline.core.errors import KilnlineError
from kilnline.core.files import content_hash
from kilnline.shards import cluster
from tests.corpora import PARAGRAPHS, write_files
from tests.pipelines import Background, free_port
from tests.project import Project, wait_for
from tests.tiny import tiny_tokenizer

pytestmark = pytest.mark.slow

FILES = 8
DATA = ("ingest", "tokenizer", "tokenize")
PHYSICS = "physics.data={train_per_type: 1, random_scenes: 70, frames: 91}"


def task(branch, stage):
    return sys.executable, "-m", "tasks", branch, stage


def made(project, stage, branch="text"):
    """The finished shards, each with its identity on disk."""
    records = project.root.glob(f".kilnline/shards/{branch}/{stage}/[!.]*/shard.json")
    return {(file.parent.name, file.stat().st_mtime_ns) for file in records}


def outputs(project, branch="text"):
    return [content_hash(project.root / "data" / branch / one) for one in ("dataset", "tokens")]


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    """Made by one process, from files that are too large for it to spare itself workers."""
    root = tmp_path_factory.mktemp("local")
    texts = (
        "\n\n".join(PARAGRAPHS.replace("warm", f"{at}-{copy}") for copy in range(60))
        for at in range(FILES)
    )
    write_files(root / "corpus", {f"{at}.txt": text for at, text in enumerate(texts)})
    tiny_tokenizer().save(str(root / "mine.json"))
    text = (
        "text.source=corpus",
        "text.tokenizer.file=mine.json",
        "text.data.validation_megabytes=9",
    )
    project = Project(
        root, "branches=[text, physics]", *text, PHYSICS, "physics.tokenizer.max_scenes=5"
    )
    for branch in ("text", "physics"):
        project.run_here(branch, *DATA)
    return project


@pytest.fixture
def project(local, tmp_path):
    """With its tokenizers alone."""
    root = shutil.copytree(local.root, tmp_path / "project")
    for folder in (root / ".kilnline", *root.glob("data/*/dataset"), *root.glob("data/*/tokens")):
        shutil.rmtree(folder)
    return local.at(root)


def test_a_killed_stage_keeps_its_shards_and_workers_change_no_byte(local, project):
    project.set("runtime.workers=3")
    project.run(*task("text", "ingest"))
    with Background(project, *task("text", "tokenize")) as run:
        wait_for(lambda: len(made(project, "tokenize")) > 1 or run.process.poll())
        run.process.kill()
        run.wait()
    finished = made(project, "tokenize")
    assert not (project.root / "data/text/tokens").exists()
    project.set("runtime.workers=2")
    assert "shards are done" in project.run(*task("text", "tokenize")).stdout
    assert finished <= made(project, "tokenize") and outputs(project) == outputs(local)
    assert not list(project.root.glob(".kilnline/shards/*/*/.*.partial"))


def test_a_new_file_redoes_only_its_own_shards_and_a_damaged_one_is_made_again(local, tmp_path):
    project = local.at(shutil.copytree(local.root, tmp_path / "project"))
    before = {stage: made(project, stage) for stage in ("ingest", "tokenize")}
    write_files(project.root, {"corpus/3a.txt": PARAGRAPHS})
    project.run_here("text", *DATA)
    assert len(made(project, "ingest") - before["ingest"]) == 1
    assert len(made(project, "tokenize") - before["tokenize"]) == 2  # its own, and validation

    (project.root / "corpus/3a.txt").unlink()
    for file in project.root.glob(".kilnline/shards/text/ingest/*/held-0.jsonl.gz"):
        file.write_bytes(file.read_bytes()[:-9])
        break
    project.run_here("text", *DATA)
    assert outputs(project) == outputs(local)
    assert len(made(project, "ingest")) == FILES, "what no run needs is removed"


def test_a_cluster_that_loses_a_worker_gives_a_local_runs_bytes(local, project, tmp_path):
    address = f"tcp://127.0.0.1:{free_port()}"
    project.set(f"runtime.cluster={address}", "runtime.server_seconds=1")
    failed = project.run(*task("text", "ingest"), check=False).stdout
    assert "no Dask scheduler answers" in failed and "Traceback" not in failed
    project.set("runtime.server_seconds=60")
    scheduler = (
        "dask",
        "scheduler",
        "--host",
        address,
        "--no-dashboard",
        "--dashboard-address=127.0.0.1:0",
    )
    worker = (
        "dask",
        "worker",
        address,
        "--host=127.0.0.1",
        "--nthreads=1",
        "--no-nanny",
        "--no-dashboard",
        "--dashboard-address=127.0.0.1:0",
    )
    with (
        Background(project, *scheduler) as watching,
        Background(project, *worker) as lost,
        Background(project, *worker),
    ):
        watching.expect("(?s)Register worker.*Register worker")
        assert "go to 2 Dask workers" in project.run(*task("text", "ingest")).stdout
        with Background(project, *task("text", "tokenize")) as run:
            wait_for(
                lambda: (
                    len(list(project.root.glob(".kilnline/shards/text/tokenize/.*.partial"))) > 1
                    or run.process.poll()
                )
            )
            lost.process.kill()
            assert run.wait() == 0, run.output
        watching.expect("Remove worker")
        for stage in ("ingest", "tokenize"):
            assert "go to 1 Dask workers" in project.run(*task("physics", stage)).stdout
        assert [outputs(project, one) for one in ("text", "physics")] == [
            outputs(local, one) for one in ("text", "physics")
        ]

        write_files(project.root, {"corpus/bad.jsonl": "{x"})
        assert (
            "error: corpus/bad.jsonl, line 1"
            in project.run(*task("text", "ingest"), check=False).stdout
        )


def test_a_worker_with_other_code_or_no_shared_disk_says_so(tmp_path):
    with pytest.raises(KilnlineError, match=r"has another kilnline/core/files\.py"):
        cluster._run(abs, (1,), tmp_path, {"kilnline/core/files.py": "0"})
    with pytest.raises(KilnlineError, match="must be on a shared disk"):
        cluster._run(abs, (1,), tmp_path / "absent", {})


def test_a_named_run_leaves_the_workspaces_shards(local, tmp_path):
    project = local.at(shutil.copytree(local.root, tmp_path / "project"))
    before = made(project, "ingest")
    project.kilnline("run", "--set", "text.data.max_documents=99", "--target", "ingest@text")
    assert before < made(project, "ingest")
