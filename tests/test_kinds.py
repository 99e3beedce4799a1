"""A kind is one bundle, and shared code knows none by name."""

import ast
import json

import pytest

from kilnline.project.kinds import KINDS
from tests.project import ROOT, STAGES, Project

SHARED_CODE = ("config", "core", "engine", "lm", "export", "scoring", "shards", "tokens")
SHARED_CODE += ("project", "runs", "report", "compare")


@pytest.mark.slow
def test_a_fifth_kind_takes_one_file_its_presets_and_one_line(tmp_path):
    project = Project(tmp_path)
    project.append("kilnline/branches/toy.py", (ROOT / "tests/toy_kind.py").read_text())
    project.append("presets/toy.yaml", "smoke: {model: {smoothing: 0.5}}")
    project.replace(
        "kilnline/project/kinds.py",
        "KINDS = {\n",
        'KINDS = {\n    "toy": "kilnline.branches.toy",\n',
    )
    sections = ("data", "tokenizer", "tokenize", "model", "train", "evaluate", "export")
    project.set("branches=[toy]", "toy.source=auto", *(f"toy.{name}={{}}" for name in sections))

    assert project.repro() == [f"{stage}@toy" for stage in STAGES]
    assert "as likely as any other" in (tmp_path / "reports/toy/index.html").read_text()
    assert "toy: about 2.7e-05 million weights" in project.kilnline("check").stdout
    assert "preset smoke: 0.5" in project.kilnline("params", "smoothing").stdout

    output = project.kilnline("run", "--name", "flat", "--set", "toy.model.smoothing=99").stdout
    assert "train@toy: done" in output and "tokenize@toy: done" not in output
    diff = json.loads(project.kilnline("diff", "workspace", "flat", "--json").stdout)
    assert diff["branches"]["toy"]["scores"]["deltas"][0]["delta"] > 0


def test_shared_code_holds_no_kinds_name():
    files = [file for name in SHARED_CODE for file in (ROOT / "kilnline" / name).rglob("*.py")]
    files += [*(ROOT / "tasks").glob("*.py"), *(ROOT / "flows").glob("*.py")]
    found = [
        f"{file.relative_to(ROOT)}:{node.lineno}"
        for file in files
        for test in ast.walk(ast.parse(file.read_text()))
        if isinstance(test, ast.Compare | ast.MatchValue | ast.Subscript)
        for node in ast.walk(test)
        if isinstance(node, ast.Constant) and node.value in KINDS
    ]
    assert len(files) > 100 and found == []
