"""The package built and installed outside the checkout."""

import os
import shutil
import site
import sys
import venv
from importlib import metadata

from packaging.requirements import Requirement

from tests.project import ENVIRONMENT, ROOT, Project


class InstalledProject(Project):
    """A folder in which `python` and `kilnline` are those of another environment."""

    shares_warm_process = False

    def __init__(self, root, environment):
        self.root, self.environment = root, environment
        root.mkdir(exist_ok=True)

    def start(self, *command, env=None):
        path = f"{self.environment / 'bin'}{os.pathsep}{ENVIRONMENT['PATH']}"
        return super().start(*command, env={"PATH": path, "PYTHONPATH": "", **(env or {})})


def install(source, environment, requirement):
    """Into a new environment, which borrows this one's dependencies."""
    venv.create(environment, symlinks=True)
    [packages] = environment.glob("lib/python*/site-packages")
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    options = ("--no-deps", "--no-build-isolation", "--no-index", "--no-compile", "-I")
    source.run(environment / "bin/python", "-m", "pip", "install", *options, requirement)
    return packages


def source_repository(folder):
    source = Project(folder)
    for name in ("pyproject.toml", "README.md", "params.yaml", *ROOT.glob("LICENSE*")):
        shutil.copy(ROOT / name, source.root)
    source.commit()
    return source


def install_wheel(source, top):
    """Built by way of an sdist. Returns the environment."""
    source.run(sys.executable, "-m", "build", "--no-isolation", "--outdir", top)
    install(source, top / "venv", *top.glob("*.whl"))
    return top / "venv"


def new_project(root, environment, *overrides):
    InstalledProject(root.parent, environment).run("kilnline", "init", root.name)
    project = InstalledProject(root, environment)
    project.set("preset=smoke", *overrides)
    project.run("git", "config", "user.name", "kilnline tests")
    project.run("git", "config", "user.email", "tests@example.invalid")
    return project


def absent_on_a_bare_machine():
    """The modules installed here that a machine with only the training libraries lacks."""
    pending = ["torch", "transformers", "tokenizers", "safetensors", "numpy"]
    pending += ["msgspec", "ruamel.yaml", "scipy", "tensorboard"]
    pending.append("outlines-core")  # only to score scenes
    present = set()
    while pending:
        name = metadata.distribution(pending.pop()).name
        if name not in present:
            present.add(name)
            needs = map(Requirement, metadata.requires(name) or ())
            pending += [one.name for one in needs if not one.marker or one.marker.evaluate()]
    owners = metadata.packages_distributions().items()
    return [name for name, found in owners if not {"kilnline", *present} & set(found)]
