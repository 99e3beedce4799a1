"""Several branches of one kind, of which one starts from another's export."""

import json
import re
import shutil

import pytest
from safetensors.numpy import load_file

from kilnline.cli.main import main
from kilnline.core.errors import KilnlineError
from kilnline.core.yaml_files import parse_yaml, read_yaml
from kilnline.project.chains import follow_branches
from kilnline.project.checks import check_project
from kilnline.project.params import load_params
from tests.project import ROOT, STAGES, Project
from tests.tiny import write_corpus
from tests.tuning import CHATS

PAGE = (ROOT / "docs/tuning.md").read_text()
(CHAIN,) = (block for block in re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL) if "kind" in block)
NAMED = (
    "branches=[base, tuned]",
    "base.kind=text",
    "tuned={kind: text, model: {checkpoint: base}}",
)


@pytest.fixture
def root(tmp_path, monkeypatch):
    assert main(["init", str(tmp_path), "--branch", "text"]) == 0
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_init_writes_one_branch_alone(root, capsys):
    assert list(read_yaml(root / "params.yaml")) == [
        "version",
        "preset",
        "branches",
        "text",
        "runtime",
    ]
    assert list(check_project(root).branches) == ["text"]
    assert "text.train.lr" in (root / "README.md").read_text()
    assert main(["check", "--set", "branches=[mae]"]) == 1
    assert "kilnline init --branch mae" in capsys.readouterr().err


def test_init_writes_a_deleted_pipeline_again(root):
    """As the changelog tells a project of release 0.1 to do."""
    for name in ("params.yaml", "presets/text.yaml"):
        shutil.copy(ROOT / "tests/stored/0.1" / name, root / name)
    for name in ("dvc.yaml", ".gitignore"):
        (root / name).unlink()
    assert main(["init", "."]) == 0
    assert read_yaml(root / "dvc.yaml") == read_yaml(ROOT / "dvc.yaml")
    assert main(["check"]) == 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (["branches=[tuned]"], "base is a branch that does not come before tuned"),
        (["branches=[tuned, base]"], r"List it first, as in `branches: \[base, tuned\]`"),
        (["base.model.checkpoint=base"], "does not come before base"),
        (["base.kind=physics"], "base is a physics branch. Name a text one"),
        (["tuned.model.checkpoint=base@20"], "base keeps no model at step 20"),
        (["tuned.train.lrr=1"], r"tuned.train.lrr: unknown key. Did you mean tuned.train.lr\?"),
    ],
)
def test_a_chain_that_cannot_run_is_refused(changes, message):
    with pytest.raises(KilnlineError, match=message):
        check_project(ROOT, [*NAMED, *changes])


def test_the_files_follow_the_branches_and_keep_the_users_edits(root):
    pipeline = (root / "dvc.yaml").read_text() + "\n  mine:  # my remark\n    cmd: echo ${preset}\n"
    (root / "dvc.yaml").write_text(pipeline)
    params = (root / "params.yaml").read_text()
    assert follow_branches(root, load_params(root)) == []

    (root / "params.yaml").write_text(re.sub(r"(?m)^branches: .*\n", f"{CHAIN}\n", params))
    shutil.copy(ROOT / "presets/agent.yaml", root / "presets")
    before = load_params(root).branches
    assert len(follow_branches(root, load_params(root))) == 2
    assert follow_branches(root, load_params(root)) == []
    after = load_params(root).branches
    assert [branch.settings for branch in after.values()] == [b.settings for b in before.values()]
    assert [branch.after for branch in after.values()] == [None, "base", "tuned"]
    assert set(params.splitlines()) - set((root / "params.yaml").read_text().splitlines()) == {
        "branches: [text]"
    }

    follow_branches(root, load_params(root, ["branches=[text]"]))
    assert (root / "dvc.yaml").read_text() == pipeline


@pytest.mark.slow
def test_the_chain_of_the_docs_runs_in_order_and_a_clone_has_nothing_to_do(tmp_path):
    blocks = [f"{key}={json.dumps(value)}" for key, value in parse_yaml(CHAIN, "").items()]
    short = "{steps: 2, batch_size: 2, validations: 1}"
    project = Project(
        tmp_path / "project",
        *blocks,
        "base={tokenizer: {vocab_size: 400}, model: {hidden: 16, mlp: 32, layers: 1, heads: 2}}",
        *(f"{name}={{train: {short}, evaluate: {{samples: 0}}}}" for name in ("base", "tuned")),
        "auditor.data={held_out_cases: 6, warm_cases: 20}",
        "auditor.train={steps: 1, batch_size: 2, validations: 1, validation_cases: 2}",
        "auditor.evaluate={unconstrained_cases: 0}",
    )
    write_corpus(project.root / "books.txt")
    for chat in CHATS:
        project.append("chats.jsonl", json.dumps({"messages": chat}))
    assert "Run `kilnline init .`" in project.kilnline("check").stdout
    assert "dvc.yaml now follows" in project.kilnline("init", ".").stdout

    ran = project.repro()
    assert set(ran) == {
        f"{stage}@{name}" for stage in STAGES for name in ("base", "tuned", "auditor")
    }
    assert ran.index("export@base") < ran.index("tokenizer@tuned")
    assert ran.index("export@tuned") < ran.index("train@auditor")
    trained = project.json("data/tuned/export/training.json")
    assert trained["params"]["model"]["checkpoint"] == "data/base/export"
    tuned = load_file(project.root / "data/tuned/export/model.safetensors")
    before = load_file(project.root / "data/auditor/model/before/model.safetensors")
    assert all((before[name] == tuned[name]).all() for name in tuned)

    # A named run tunes its own base, and leaves the workspace's.
    changes = ("--set", "base.train.seed=1", "--target", "train@tuned")
    output = project.kilnline("run", "--name", "other", *changes).stdout
    assert "train@tuned: done" in output and "tokenize@base: done" not in output
    weights = "data/tuned/model/model.safetensors"
    other = project.root / ".kilnline/runs/other"
    assert (other / weights).read_bytes() != (project.root / weights).read_bytes()

    project.run("dvc", "remote", "add", "-d", "team", tmp_path / "remote")
    project.run("dvc", "push")
    project.commit()
    project.run("git", "clone", "-q", project.root, tmp_path / "clone")
    clone = project.at(tmp_path / "clone")
    clone.run("dvc", "pull")
    assert clone.repro() == []

    clone.set("base.train.seed=1")
    again = clone.repro("train@tuned")
    assert {"train@base", "train@tuned"} <= set(again) and "ingest@tuned" not in again
    assert (clone.root / weights).read_bytes() == (other / weights).read_bytes()

    clone.set("branches=[base, tuned]")
    assert "run the command again" in clone.run("dvc", "repro", check=False).stdout
    assert list(read_yaml(clone.root / "dvc.yaml")["stages"]["link"]["foreach"]) == [
        "base",
        "tuned",
    ]


@pytest.mark.slow
def test_a_sweep_reaches_the_users_own_stage(tmp_path):
    page = (ROOT / "docs/extending.md").read_text()
    blocks = re.findall(r"```yaml\n(.*?)```", page, re.DOTALL)
    (user,) = (block for block in blocks if block.startswith("user:"))
    (stage,) = (block for block in blocks if "shorten:" in block)
    project = Project(tmp_path, "branches=[text]", "text.source=short.txt")
    project.append("params.yaml", user)
    project.append("dvc.yaml", stage.removeprefix("stages:"))
    write_corpus(tmp_path / "books.txt")
    project.kilnline("sweep", "user.words=5,9", "--name", "cut", "--target", "ingest")
    texts = [file.read_text() for file in sorted(tmp_path.glob(".kilnline/runs/cut-*/short.txt"))]
    assert [max(len(line.split()) for line in text.splitlines()) for text in texts] == [5, 9]
