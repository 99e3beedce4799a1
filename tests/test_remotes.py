"""Hub models, Hub data sets and environment servers: one answer a run, and no stale result."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from kilnline.core.errors import KilnlineError
from kilnline.project.fingerprint import read_fingerprint
from kilnline.project.layout import Layout
from tests import imagery
from tests.audit import FIXED, audit_server
from tests.games import BRIEF, Recall, Unseeded
from tests.hub_server import COMMIT, NAME, serve_dataset
from tests.pipelines import free_port
from tests.project import STAGES, Project
from tests.scenes import write_packed
from tests.tiny import sentences
from tests.tuning import TINY, write_foreign

QUICK = (*TINY, "text.train.steps=2", "text.evaluate.samples=0")
LINK = ("python", "-m", "kilnline.project.link")


def write_rows(file, seed=0):
    rows = [
        {"text": f"{seed} {at} {text}", "question": f"{seed} {at}?", "answer": text}
        for at, text in enumerate(sentences(100, seed))
    ]
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("\n".join(map(json.dumps, rows)))


def data_by_stage(project, branch):
    paths = Layout(project.root, branch)
    return {stage: read_fingerprint(paths.fingerprint(stage)).data for stage in STAGES}


def moved_stages(project, branch, hub):
    """Those whose fingerprints the next `link` changes."""
    before = data_by_stage(project, branch)
    project.run(*LINK, branch, env=hub.environment)
    return [
        stage for stage, data in data_by_stage(project, branch).items() if data != before[stage]
    ]


def offline(hub):
    return hub.environment | {"HF_ENDPOINT": f"http://127.0.0.1:{free_port()}"}


def commit_of_data(project, folder=""):
    return project.json(f"./{folder}/data/text/dataset/dataset.json")["description"].split()[-1][
        :-1
    ]


@pytest.mark.slow
def test_a_data_set_is_read_again_when_its_data_moves_and_only_then(tmp_path):
    write_rows(tmp_path / "hub/train.jsonl")
    project = Project(tmp_path / "project", *QUICK, f"text.source=hf://{NAME}")
    project.run("dvc", "cache", "dir", tmp_path / "shared")
    newcomer = project.copied_into(tmp_path / "newcomer")
    with serve_dataset(tmp_path / "hub") as hub:
        assert project.repro("ingest", env=hub.environment) == ["ingest@text"]
        with hub.committing() as folder:
            (folder / "README.md").write_text("---\nlicense: mit\n---\nNew prose.")
            write_rows(folder / "test.jsonl")
        assert project.repro("ingest", env=hub.environment) == []

        with hub.committing() as folder:
            write_rows(folder / "train.jsonl", seed=1)
        assert project.repro("ingest", env=offline(hub)) == []
        assert "cannot be reached" in project.output and f"last commit, {COMMIT}" in project.output
        assert newcomer.repro("ingest", env=hub.environment) == ["ingest@text"]
        assert commit_of_data(newcomer) == hub.head
        project.repro("ingest", env=hub.environment)
        assert commit_of_data(project) == hub.head

        hub.requests.clear()
        assert project.repro("ingest", env=hub.environment) == []
        assert hub.requests == [f"/api/datasets/{NAME}"]

        with hub.committing() as folder:  # the card's header chooses other files
            card = [{"config_name": "default", "data_files": "test.jsonl"}]
            (folder / "README.md").write_text(f"---\nconfigs: {json.dumps(card)}\n---\n")
        assert moved_stages(project, "text", hub) == ["ingest"]


@pytest.mark.slow
def test_named_runs_follow_the_hub_and_a_sweep_asks_it_once(tmp_path):
    write_rows(tmp_path / "hub/train.jsonl")
    project = Project(tmp_path / "project", *QUICK)
    given = ("--set", f"text.source=hf://{NAME}", "--target", "ingest", "--name")
    with serve_dataset(tmp_path / "hub") as hub:
        project.kilnline("run", *given, "monday", env=hub.environment)
        with hub.committing() as folder:
            write_rows(folder / "train.jsonl", seed=1)
        hub.requests.clear()
        project.kilnline("sweep", "text.train.lr=0.1,0.2", *given, "grid", env=hub.environment)
        assert hub.requests.count(f"/api/datasets/{NAME}") == 1
    said = project.kilnline("run", *given, "cut-off", env=offline(hub)).stdout
    assert f"keeps its last commit, {hub.head}" in said
    runs = ("monday", "grid-1", "grid-2", "cut-off")
    commits = [commit_of_data(project, f".kilnline/runs/{name}") for name in runs]
    assert commits == [COMMIT, hub.head, hub.head, hub.head]


@pytest.mark.slow
def test_a_model_that_moves_between_stages_is_read_at_one_commit(tmp_path):
    write_foreign(tmp_path / "hub")
    write_rows(tmp_path / "project/rows.jsonl")
    changes = (f"text.model.checkpoint={NAME}", "text.source=rows.jsonl")
    project = Project(tmp_path / "project", *QUICK, *changes)

    def commit_of_weights():
        return project.json("data/text/model/training.json")["params"]["model"]["checkpoint_commit"]

    with serve_dataset(tmp_path / "hub") as hub:
        project.repro("tokenize", env=hub.environment)
        with hub.committing() as folder:
            weights = load_file(folder / "model.safetensors")
            halved = {name: weight / 2 for name, weight in weights.items()}
            save_file(halved, folder / "model.safetensors", {"format": "pt"})
        project.repro("--single-item", "train", env=hub.environment)  # the rest of that run
        assert commit_of_weights() == COMMIT
        assert not any(hub.head in path for path in hub.requests)

        assert project.repro("train", env=hub.environment) == ["train@text"]
        tuned = hub.head
        assert commit_of_weights() == tuned
        with hub.committing() as folder:
            (folder / "README.md").write_text("New prose.")
        assert moved_stages(project, "text", hub) == []

    # Another project finds the model in the Hub's cache, as it would without pins.
    other = Project(tmp_path / "other", *QUICK, changes[0])
    assert f"last commit, {tuned}" in other.run(*LINK, "text", env=offline(hub)).stdout
    assert data_by_stage(other, "text")["train"] == data_by_stage(project, "text")["train"]


def test_a_local_model_that_is_replaced_between_stages_stops_the_run(tmp_path):
    write_foreign(tmp_path / "start")
    project = Project(tmp_path, *QUICK, "text.model.checkpoint=start")
    project.run_here("text", "link")
    project.append("start/tokenizer.json", " ")
    with pytest.raises(KilnlineError, match=r"tokenizer\.json changed after tokenizer@text read"):
        project.run_here("text", "train")


def _write_scenes(folder, seed):
    write_packed(folder, {"train": {"orbit": [seed]}, "val": {"orbit": [9]}})


def _write_chips(folder, seed):
    imagery.write_npz(folder / "train.npz", format_version=str(seed))


def _write_weights(folder, seed):
    (folder / "config.json").write_text("{}")
    save_file({"weight": torch.full([1], seed)}, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("change", "write", "readers"),
    [
        (f"physics.source=hf://{NAME}", _write_scenes, ["ingest"]),
        (f"mae.source=hf://{NAME}", _write_chips, ["ingest"]),
        (
            f"agent.data.questions=hf://{NAME}",
            lambda folder, seed: write_rows(folder / "train.jsonl", seed),
            ["ingest"],
        ),
        (f"physics.model.checkpoint={NAME}", _write_weights, ["train"]),
        (f"mae.model.checkpoint=hf://{NAME}", _write_weights, ["train"]),
        (f"agent.model.chat_model={NAME}", _write_weights, ["train"]),
    ],
    ids=lambda value: value.partition("=")[0] if isinstance(value, str) else "",
)
@pytest.mark.slow
def test_every_branch_follows_the_files_that_it_reads(tmp_path, change, write, readers):
    branch = change.partition(".")[0]
    project = Project(tmp_path / "project", f"branches=[{branch}]", change)
    (tmp_path / "hub").mkdir()
    write(tmp_path / "hub", 0)
    with serve_dataset(tmp_path / "hub") as hub:
        project.run(*LINK, branch, env=hub.environment)
        with hub.committing() as folder:
            (folder / "README.md").write_text("New prose.")
        del hub.commits[COMMIT]  # as when the owner squashes the history
        assert moved_stages(project, branch, hub) == []
        (pin,) = project.json(f"data/{branch}/fingerprints/pins.json")["pins"].values()
        assert pin["commit"] == hub.head
        with hub.committing() as folder:
            write(folder, 1)
        assert moved_stages(project, branch, hub) == readers


@pytest.mark.slow
def test_an_absent_corpus_hides_no_change_to_the_others(tmp_path):
    write_rows(tmp_path / "hub/train.jsonl")
    paths = ("away.jsonl", "here", f"hf://{NAME}")
    mixture = json.dumps([{"path": path, "weight": 1} for path in paths])
    project = Project(tmp_path / "project", *QUICK, f"text.source={mixture}")
    write_rows(project.root / "away.jsonl", seed=1)
    write_rows(project.root / "here/a.jsonl", seed=2)
    with serve_dataset(tmp_path / "hub") as hub:
        project.repro("ingest", env=hub.environment)
        project.commit()
        shutil.move(project.root / "away.jsonl", tmp_path)
        with hub.committing() as folder:
            write_rows(folder / "train.jsonl", seed=3)
        assert project.repro("ingest", env=hub.environment) == []
        assert f"has new data, at commit {hub.head}. It is not read" in project.output

        write_rows(project.root / "here/b.jsonl", seed=4)
        for command in (("dvc", "repro"), ("kilnline", "run", "--set", "text.train.seed=1")):
            failed = project.run(*command, env=hub.environment, check=False)
            assert failed.returncode and "for the change to here/b.jsonl" in failed.stdout
        assert "here/b.jsonl" in project.kilnline("diff").stdout
        assert commit_of_data(project) == COMMIT

        shutil.move(tmp_path / "away.jsonl", project.root)
        assert project.repro("ingest", env=hub.environment) == ["ingest@text"]
        assert commit_of_data(project) == hub.head


class Stingy(Recall):
    def step(self, action):
        reply = super().step(action)
        return reply | {"reward": reply["reward"] / 2}


class Lenient(FIXED.func):
    def step(self, action):
        reply = super().step(action)
        return reply | {"reward": max(reply["reward"], -1)}


@pytest.mark.parametrize(
    ("task", "first", "second"),
    [("text", Recall, Stingy), ("audit", FIXED, lambda: Lenient("fixed"))],
)
def test_a_server_whose_rewards_change_reruns_the_stages_that_play(
    tmp_path, capsys, task, first, second
):
    port = free_port()
    changes = (f"agent.source=http://127.0.0.1:{port}", f"agent.data.task={task}")
    project = Project(tmp_path, *BRIEF, *changes)

    def linked(game):
        with audit_server(port, game):
            project.run_here("agent", "link")
        return data_by_stage(project, "agent")

    before = linked(first)
    assert linked(first) == before
    project.run_here("agent", "link")
    assert "counts as unchanged" in capsys.readouterr().err
    assert data_by_stage(project, "agent") == before
    changed = [stage for stage, data in linked(second).items() if data != before[stage]]
    assert changed == ["ingest", "train", "evaluate"]
    if task == "text":
        assert linked(Unseeded) == linked(Unseeded)
        assert "does not repeat its episodes" in capsys.readouterr().err
