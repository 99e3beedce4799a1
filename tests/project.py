"""A throwaway copy of the project, run as a user would run it."""

import copy
import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml

from kilnline.config.layers import with_overrides
from kilnline.core.code import PACKAGES, loaded_modules
from kilnline.core.locations import ORIGIN_VARIABLE, STATE
from kilnline.project.params import load_params
from kilnline.runs.warm import warm_variables

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared" / "data"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="no sample data beside the checkout")

STAGES = ("ingest", "tokenizer", "tokenize", "train", "evaluate", "export", "report")
_COPIED = (
    *("kilnline", "tasks", "flows", "presets", ".dvc/config", ".dvc/.gitignore"),
    *("params.yaml", "dvc.yaml", "prefect.yaml", ".gitignore", ".dvcignore"),
)
ENVIRONMENT = {
    **os.environ,
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    "OMP_NUM_THREADS": "1",
    "DVC_NO_ANALYTICS": "1",
    "PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS": "300",  # 20 is too few on a busy machine
    "SHELL": "/bin/sh",  # as under cron and in containers; unlike bash, it outlives a killed DVC
}
_HASHED = ROOT / ".pytest_cache" / "hashed"  # stands in for a project that has hashed our code


def hash_our_code():
    """Once for all projects, each of which would otherwise spend a second on it."""
    files = [file for package in PACKAGES for file in (ROOT / package).rglob("*.py")]
    names = [".".join(file.relative_to(ROOT).with_suffix("").parts) for file in files]
    _HASHED.mkdir(parents=True, exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(ORIGIN_VARIABLE, str(_HASHED))
        loaded_modules(ROOT, [name.removesuffix(".__init__") for name in names])


class Project:
    """A git repository with this checkout's code and `KEY=VALUE` changes to the smoke preset."""

    # Most tests' stages fork from one process, which saves each of them seconds of imports.
    shares_warm_process = True

    def __init__(self, root, *overrides):
        self.root = root
        for name in _COPIED:
            source = ROOT / name
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            if source.is_dir():
                shutil.copytree(source, root / name)
            elif source.exists():
                shutil.copy(source, root / name)
        if (_HASHED / STATE).is_dir():
            shutil.copytree(_HASHED / STATE, root / STATE, dirs_exist_ok=True)
        self.set("preset=smoke", "runtime.workers=1", *overrides)
        self.run("git", "init", "-q", "-b", "main")
        self.run("git", "config", "user.name", "kilnline tests")
        self.run("git", "config", "user.email", "tests@example.invalid")
        self.commit()

    def set(self, *overrides):
        path = self.root / "params.yaml"
        changed = with_overrides(yaml.safe_load(path.read_text()), overrides)
        path.write_text(yaml.safe_dump(changed, sort_keys=False))

    def at(self, root):
        """A copy or a clone of this project, in the same environment."""
        other = copy.copy(self)
        other.root = root
        return other

    def copied_into(self, folder):
        """For a test that changes a project which others share."""
        return self.at(shutil.copytree(self.root, folder / self.root.name))

    def append(self, name, line):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        with (self.root / name).open("a") as file:
            file.write(f"{line}\n")

    def replace(self, name, old, new):
        text = (self.root / name).read_text()
        assert old in text
        (self.root / name).write_text(text.replace(old, new))

    def commit(self):
        self.run("git", "add", "-A")
        self.run("git", "commit", "-q", "--allow-empty", "-m", "Save")

    def run(self, *command, check=True, env=None):
        """The finished process, with stdout and stderr together in `.stdout`."""
        process = self.start(*command, env=env)
        output, _ = process.communicate(timeout=900)
        assert not check or process.returncode == 0, output
        return subprocess.CompletedProcess(command, process.returncode, output)

    def start(self, *command, env=None):
        is_shared = self.shares_warm_process and {"dvc", "kilnline"} & set(command)
        return subprocess.Popen(
            [str(part) for part in command],
            cwd=self.root,
            env=ENVIRONMENT | (warm_variables(ENVIRONMENT) if is_shared else {}) | (env or {}),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def kilnline(self, *arguments, **options):
        return self.run(sys.executable, "-m", "kilnline", *arguments, **options)

    def repro(self, *arguments, env=None):
        """Run `dvc repro`, and return the names of the stages that ran, apart from `link`."""
        self.output = self.run("dvc", "repro", *arguments, env=env).stdout
        return re.findall(r"^Running stage '(?!link@)(.*)'", self.output, re.MULTILINE)

    def run_here(self, branch, *stages):
        """Run stages in this process, without DVC: seconds quicker, as torch is already loaded."""
        from tasks.__main__ import run_stage

        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(self.root)
            for stage in stages or STAGES:
                run_stage(branch, stage)

    def params(self):
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(self.root)
            return load_params(self.root)

    def json(self, path):
        return json.loads((self.root / path).read_text())


def wait_for(condition, seconds=300):
    """A generous deadline that only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return result
