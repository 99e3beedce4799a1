"""A plug-in may read only the files that rerun its stage."""

import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

from kilnline.core.errors import KilnlineError
from kilnline.core.plugins import load_plugin
from kilnline.project.stage import running_stage
from tests.project import Project
from tests.tuning import TINY, due_after

HEADER = "import glob, os, pathlib, subprocess, tempfile, numpy, safetensors.numpy\n"


@pytest.fixture
def project(tmp_path, monkeypatch):
    project = Project(tmp_path / "project", *TINY, "text.evaluate.metrics=[lab.probes:read]")
    project.append("lab/words.txt", "kiln")
    project.append("lists/a.txt", "clay")
    project.append(tmp_path / "outside.txt", "glaze")
    np.save(project.root / "table.npy", np.ones(2))
    save_file({"weight": np.ones(2)}, project.root / "table.safetensors")
    monkeypatch.chdir(project.root)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    return project


def call(project, body, top=""):
    (project.root / "lab/probes.py").write_text(f"{HEADER}{top}\ndef read():\n    {body}\n")
    try:
        with running_stage(project.root, "text", "evaluate"):
            return load_plugin("lab.probes:read", "")()
    finally:
        for name in ("lab", "lab.probes"):
            sys.modules.pop(name, None)


def test_an_undeclared_read_stops_the_stage_with_a_fix_that_works(project):
    outside = project.root.parent / "outside.txt"
    for body, name in {
        "return pathlib.Path(__file__).with_name('words.txt').read_text()": "words.txt",
        "return numpy.load('table.npy')": "../table.npy",
        "return safetensors.numpy.load_file('table.safetensors')": "../table.safetensors",
        "return glob.glob('lists/*.txt')": "../lists",
        "return subprocess.check_output(['cat', 'lists/a.txt'])": "../lists/a.txt",
        "return pathlib.Path('params.yaml').read_text()": "../params.yaml",
        f"return pathlib.Path('{outside}').read_text()": str(outside),
        "try: pathlib.Path('lab/words.txt').read_text()\n    except Exception: pass": "words.txt",
    }.items():
        with pytest.raises(KilnlineError, match=r"^lab/probes\.py, line 4: it reads") as error:
            call(project, body)
        fix = f'__inputs__ = ["{name}"]'
        assert str(error.value).endswith(fix)
        call(project, body, fix)
    call(project, "pass", f"__inputs__ = ['{outside}']")
    assert due_after(project.root, lambda: project.append(outside, "more")) == ["evaluate"]


def test_a_read_as_the_module_loads_counts_too(project):
    with pytest.raises(KilnlineError, match=r"line 2: it reads lab/words\.txt"):
        call(project, "pass", "WORDS = pathlib.Path('lab/words.txt').read_text()")


def test_code_from_a_folder_that_it_adds_to_the_path_counts_too(project):
    helper = project.root.parent / "elsewhere/far_helper.py"
    project.append(helper, "VALUE = 1")
    body = f"import sys; sys.path.append('{helper.parent}'); import far_helper; sys.path.pop()"
    with pytest.raises(KilnlineError, match=f"it reads {helper}"):
        call(project, body)
    sys.path.pop()
    call(project, body, f"__inputs__ = ['{helper}']")


def test_its_own_output_and_the_files_of_packages_are_no_inputs(project):
    body = (
        "with open('lists/a.txt', 'a') as log: log.write('x')\n"
        "    with tempfile.TemporaryDirectory() as folder:\n"
        "        numpy.save(f'{folder}/a.npy', [3])\n"
        "        pathlib.Path(numpy.__file__).read_text()\n"
        "        return numpy.load(f'{folder}/a.npy')[0]"
    )
    assert call(project, body) == 3


def test_a_worker_process_is_watched_too(project):
    project.append("lab/work.py", "from kilnline.core.plugins import load_plugin")
    project.append("lab/work.py", "load_plugin('lab.probes:read', '')()")
    project.append("lab/probes.py", "def read():\n    open('lab/words.txt').close()")
    with running_stage(project.root, "text", "evaluate"):
        worker = subprocess.run([sys.executable, "-m", "lab.work"], capture_output=True, text=True)
    assert "it reads lab/words.txt" in worker.stderr


@pytest.mark.slow
def test_a_named_run_names_the_file_that_its_copy_lacks(project):
    (project.root / "game.py").write_text("class Game:\n    words = open('lab/words.txt').read()")
    changes = ("--set", "branches=[agent]", "--set", "agent.source=game:Game")
    failed = project.kilnline("run", *changes, "--target", "ingest", check=False)
    assert failed.returncode and '__inputs__ = ["lab/words.txt"]' in failed.stdout
