"""What each stage's fingerprint covers. test_cache.py holds DVC to it."""

import itertools
import os
import random
import sys

import pytest

from kilnline.core import hashes
from kilnline.core.code import loaded_modules, syntax_hash
from kilnline.core.errors import KilnlineError
from kilnline.core.files import content_hash
from kilnline.project import dependencies
from kilnline.project.absent import current_fingerprints
from kilnline.project.branch import STAGES
from kilnline.project.checks import check_project
from kilnline.project.fingerprint import read_fingerprint
from kilnline.project.inputs import declared_inputs
from kilnline.project.kinds import KINDS
from kilnline.project.layout import Layout
from tests.faults.__main__ import BRANCHES as TINY
from tests.installed import absent_on_a_bare_machine
from tests.project import ROOT, Project, wait_for

LATER = ("train", "evaluate", "export", "report")


@pytest.fixture
def project(tmp_path, monkeypatch):
    project = Project(tmp_path / "project", f"branches=[{','.join(KINDS)}]")
    monkeypatch.chdir(project.root)
    return project


def fingerprints(project):
    return {
        f"{stage}@{branch}": found
        for branch, described in check_project(project.root).branches.items()
        for stage, found in current_fingerprints(described).items()
    }


def changed_by(project, edit):
    before = fingerprints(project)
    edit()
    return {name for name, found in fingerprints(project).items() if found != before[name]}


def stages(names, *branches):
    return {f"{name}@{branch}" for name in names for branch in branches or KINDS}


@pytest.mark.slow
def test_an_edit_reaches_exactly_the_stages_that_load_the_file(project):
    scored = ("train", "evaluate")
    for file, expected in {
        "kilnline/engine/optimizers/muon.py": stages(["train"]),
        "kilnline/engine/optimizers/lion.py": set(),
        "kilnline/branches/text/kind.py": set(),
        "kilnline/engine/settings.py": stages(LATER),
        "kilnline/lm/settings.py": stages(LATER, "physics", "text", "agent") | {"report@mae"},
        "kilnline/lm/architectures/llama.py": stages(scored, "physics", "text") | {"train@agent"},
        "kilnline/lm/architectures/mamba.py": set(),
        "kilnline/lm/hf_engine.py": set(),
        "kilnline/export/onnx_file.py": set(),
        "kilnline/branches/physics/simulation/recipes.py": {"ingest@physics"},
        "kilnline/report/assets/charts.js": stages(["report"]),
        "kilnline/project/params.py": set(),
        "kilnline/compare/render.py": set(),
    }.items():
        assert changed_by(project, lambda file=file: project.append(file, "x = 1")) == expected, (
            file
        )


def test_a_stage_depends_on_its_own_function_alone(project):
    def edit():
        project.replace(
            "kilnline/branches/text/stages.py", "def tokenize(", "@cache\ndef tokenize("
        )

    assert changed_by(project, edit) == {"tokenize@text"}


def test_comments_docstrings_and_layout_change_nothing(project):
    def edit():
        for file in (*project.root.glob("kilnline/**/*.py"), *project.root.glob("tasks/*.py")):
            text = file.read_text().replace('"""', '"""Reworded. ', 1)
            file.write_bytes(f"# A remark.\n\n{text}".replace("\n", "\r\n").encode("utf-8-sig"))

    assert changed_by(project, edit) == set()


def test_programs_that_differ_have_different_hashes():
    same = ["def f(a):\n  pass", 'def f(a):\n    """Nothing."""', "def f(\n a,\n): ...  # a"]
    assert len({syntax_hash(text.encode(), "") for text in same}) == 1
    atoms = ["0", "0.0", "False", "None", "''", "b''", "[]", "()", "a", "'a'", "-a", "f'{a}'"]
    forms = ["x = {}, {}", "x = [{}, [{}]]", "x = [[{}], {}]", "x = {{**{}, {}: 1}}", "f({})({})"]
    forms += ["x[{}:{}]", "x[{}::{}]", "def f(*, a={}, b): {}()", "def f(*, a, b={}): {}()"]
    forms += ["if a:\n x = {}\ny = {}", "if a:\n x = {}\n y = {}"]
    rng = random.Random(0)
    texts = {rng.choice(forms).format(*rng.choices(atoms, k=2)) for _ in range(600)}
    assert len({syntax_hash(text.encode(), "") for text in texts}) == len(texts) > 400


@pytest.mark.slow
def test_params_count_as_the_stage_gets_them(project):
    def edit_preset(old, new):
        return changed_by(project, lambda: project.replace("presets/text.yaml", old, new))

    assert edit_preset("steps: 150", "steps: 151") == {"train@text"}
    assert edit_preset("steps: 600", "steps: 601") == set(), "that is another preset"
    project.set("text.train.steps=5")
    assert edit_preset("steps: 151", "steps: 152") == set(), "params.yaml beats it"
    assert changed_by(project, lambda: project.set("runtime.workers=2")) == set()


def test_imports_are_followed_into_packages_and_functions(tmp_path):
    files = {
        "lab/__init__.py": "from . import eager",
        "lab/eager.py": "x = 1",
        "lab/nets.py": "import torch, plain\nfrom .deep import part\ndef f():\n import late.one",
        "lab/deep/part.py": "from ..sibling import y\nif TYPE_CHECKING:\n import hinted",
        **dict.fromkeys(("lab/sibling.py", "plain.py", "late/one.py"), "y = 1"),
    }
    for name, text in {**files, "hinted.py": "z = 1", "lab/unused.py": "z = 1"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert {one.path for one in loaded_modules(tmp_path, ["lab.nets"]).values()} == set(files)


def test_a_file_is_read_once_until_it_changes(project, monkeypatch):
    source = project.root / "corpus.txt"
    source.write_text("one")
    wait_for(lambda: hashes._is_settled(source))
    (first,) = hashes.file_hashes([source])
    with monkeypatch.context() as patch:
        patch.delattr(hashes.hashlib, "file_digest")
        assert hashes.file_hashes([source]) == [first]
    before = source.stat()
    source.write_text("two")
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert hashes.file_hashes([source]) == [content_hash(source)] != [first]
    (project.root / ".kilnline/hashes.sqlite").write_text("damaged " * 100)
    assert hashes.file_hashes([source]) == [content_hash(source)]


def test_a_source_of_very_many_files_gets_one_hash(project, monkeypatch):
    monkeypatch.setattr(dependencies, "_MOST_FILES_NAMED", 2)
    for name in "abc":
        project.append(f"corpus/{name}.txt", name)
    project.set("text.source=corpus")
    assert list(fingerprints(project)["ingest@text"].data) == ["corpus"]
    assert changed_by(project, lambda: project.append("corpus/c.txt", "x")) == {"ingest@text"}


@pytest.mark.parametrize(
    ("changes", "read"),
    [
        (["mae.source=site/2020-01-01.tif"], "site/masks/2020-01-01.tif"),
        (["mae.source=lists"], "site/2020-01-01.tif"),
        (["mae.source=lists/scenes.csv"], "site/masks/2020-01-01.tif"),
        (["mae.source=other", "mae.data.manifest=lists/scenes.csv"], "site/2020-01-01.tif"),
    ],
)
def test_images_that_a_source_leads_to_are_tracked(project, changes, read):
    for name in ("site/2020-01-01.tif", "site/masks/2020-01-01.tif", "other/2020-01-02.tif"):
        project.append(name, "pixels")
    project.append("lists/scenes.csv", "path,date\n../site/2020-01-01.tif,2020-01-01")
    project.set("branches=[mae]", *changes)
    assert changed_by(project, lambda: project.append(read, "more")) == {"ingest@mae"}
    assert changed_by(project, lambda: project.append("site/notes.txt", "more")) == set()


def test_a_plugins_declared_files_are_tracked(project):
    project.append("lab/probes.py", '__inputs__ = ["words"]\ndef count(): ...')
    project.set("text.evaluate.metrics=[lab.probes:count]")
    with pytest.raises(KilnlineError, match=r"lab/probes\.py: __inputs__ names 'words'"):
        fingerprints(project)
    project.append("lab/words/a.txt", "a")
    assert changed_by(project, lambda: project.append("lab/words/a.txt", "b")) == {"evaluate@text"}


@pytest.mark.parametrize("stage", STAGES)
def test_dvc_yaml_declares_each_stages_fingerprint_and_sections(stage):
    declared = declared_inputs(ROOT, stage, "text", "laptop")
    assert [dep for dep in declared.deps if not dep.startswith("data/")] == []
    assert f"data/text/fingerprints/{stage}.json" in declared.deps
    assert [key for _, key in declared.params] == [f"text.{one}" for one in STAGES[stage]]


# Each stage runs in a fork of a process that has the slow libraries loaded, and none of ours.
_LOADED = """
import json, os, runpy, sys, torch, transformers
transformers.LlamaForCausalLM
def own_files():
    files = [vars(one).get("__file__") or "" for one in list(sys.modules.values()) if one]
    return [os.path.relpath(file) for file in files if file.startswith(os.getcwd())]
for stage in sys.argv[2:]:
    if not os.fork():
        sys.argv[1:] = sys.argv[1], stage
        import kilnline.project.stage as runner
        runner.load_params(runner.Path.cwd())
        json.dump(own_files(), open(f"{stage}.runner", "w"))
        try:
            runpy.run_module("tasks", run_name="__main__")
        except SystemExit as end:
            json.dump(own_files(), open(f"{stage}.loaded", "w"))
            os._exit(end.code)
    assert os.wait()[1] == 0
"""


@pytest.mark.parametrize(
    ("branch", "changes"),
    [
        ("physics", ["physics.model.architecture=moe", "physics.export.formats=[gguf]"]),
        ("text", ["text.model.architecture=gru", "text.train.engine=hf"]),
        ("mae", ["mae.train.optimizer=lion"]),
        ("agent", []),
    ],
)
@pytest.mark.slow
def test_a_fingerprint_lists_the_modules_that_the_real_stage_loads(tmp_path, branch, changes):
    project = Project(tmp_path, f"branches=[{branch}]", *TINY[branch][0], *changes)
    project.run(sys.executable, "-c", _LOADED, branch, *STAGES, env={"PYTHONPATH": ""})
    for stage in STAGES:
        files = project.json(f"{stage}.loaded")
        loaded = {file for file in files if syntax_hash((tmp_path / file).read_bytes(), "")}
        listed = read_fingerprint(Layout(tmp_path, branch).fingerprint(stage)).code
        listed = {path for path in listed if path.endswith(".py")}
        # What merges the params and starts the stage hands over only what the fingerprint holds.
        assert loaded - set(project.json(f"{stage}.runner")) <= listed <= loaded, stage


@pytest.mark.slow
def test_training_scoring_and_benchmarks_import_on_a_bare_machine(project):
    absent = absent_on_a_bare_machine()
    found = fingerprints(project)
    paths = {path for name in stages(("train", "evaluate")) for path in found[name].code}
    paths = {path for path in paths if "/simulation/" not in path}  # for one optional row of scores
    modules = [path.removesuffix(".py").replace("/", ".") for path in sorted(paths)]
    modules += ["kilnline.bench.throughput", "kilnline.bench.rollouts"]
    script = f"import sys; sys.modules.update(dict.fromkeys({absent})); import {', '.join(modules)}"
    assert {"dvc", "prefect", "datasets", "pyarrow"} <= set(absent)
    project.run(sys.executable, "-c", script)


@pytest.mark.parametrize(
    "script",
    [
        "import kilnline.cli.main as m; m.build_parser()",
        "import kilnline.project.link as m, pathlib; m.link(pathlib.Path.cwd(), 'physics')",
    ],
)
def test_the_command_line_and_link_start_without_heavy_imports(project, script):
    loaded = project.run(sys.executable, "-c", f"{script}; import sys; print(*sys.modules)").stdout
    assert not {"torch", "numpy", "dvc", "prefect", "transformers"} & set(loaded.split())


def test_an_answer_is_worked_out_once_for_each_method_and_question(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    turns = map(str, itertools.count())

    def ask(method, question):
        with hashes.remembering(method) as answer:
            return answer(question, lambda: next(turns))

    asked = [(b"a", b"bc"), (b"ab", b"c"), (b"a", b"c"), (b"a", b"bc")]
    assert [ask(*one) for one in asked] == ["0", "1", "2", "0"]
