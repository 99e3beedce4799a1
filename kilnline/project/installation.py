"""Makes a project of its own from the installed package.

Its `kilnline`, `tasks` and `flows` are links to the installed code. So one dvc.yaml serves both a
checkout and such a project, and an upgrade reruns exactly the stages whose code it changed.
"""

import os
import shutil
import subprocess
from pathlib import Path

from kilnline.core.errors import KilnlineError
from kilnline.core.files import write_text
from kilnline.project.links import LINKS, PLACEHOLDER
from kilnline.project.params import BRANCHES

PACKAGES = ("kilnline", "tasks", "flows")
_INSTALLED = Path(__file__).resolve().parents[2]
_FILES = ("params.yaml", "dvc.yaml", "prefect.yaml", ".gitignore", ".dvcignore")
_DVC_FILES = (".dvc/config", ".dvc/.gitignore")
_IGNORED_LINKS = "".join(
    ["# Links to the installed package. `kilnline init .` makes them in a clone.\n"]
    + [f"/{name}\n" for name in PACKAGES]
)


def create_project(root: Path) -> list[str]:
    """Write what is missing and overwrite nothing. Return the files that differ from ours."""
    is_new = not (root / "dvc.yaml").exists()
    if is_new:
        for name in (*PACKAGES, "params.yaml", "presets", ".dvc"):
            if os.path.lexists(root / name):
                raise KilnlineError(
                    f"{root / name} is in the way of a new project. Choose another folder."
                )
        if shutil.which("git") is None:
            raise KilnlineError("DVC needs git, which is not installed. Install it.")
    elif not (root / LINKS).is_dir():
        raise KilnlineError(f"{root} holds another DVC pipeline. Choose another folder.")
    root.mkdir(parents=True, exist_ok=True)
    if is_new and not (root / ".git").exists():
        subprocess.run(["git", "init", "--quiet"], cwd=root, check=True)
    for branch in BRANCHES:
        for section in ("source", "data", "tokenizer", "model"):
            if not os.path.lexists(link := root / LINKS / f"{branch}.{section}"):
                write_text(link, PLACEHOLDER)
    differing = []
    for name, source in _templates().items():
        text, target = source.read_text("utf-8"), root / name
        if name == ".gitignore" and (is_new or not target.exists()):
            text += _IGNORED_LINKS
        if not target.exists():
            write_text(target, text)
        elif is_new and name.endswith("ignore"):
            with target.open("a") as own:
                own.write(f"\n{text}")
        elif (name == "dvc.yaml" or name.startswith("presets/")) and (
            target.read_bytes() != source.read_bytes()
        ):
            differing.append(name)
    link_library(root)
    return differing


def link_library(root: Path) -> None:
    """Point the project's links at the code that is running. A checkout has folders instead."""
    for name in PACKAGES:
        link, code = root / name, _INSTALLED / name
        if link.resolve() != code and (link.is_symlink() or not link.exists()):
            scratch = link.with_name(f".{name}.{os.getpid()}.partial")
            scratch.symlink_to(code)
            scratch.replace(link)


def _templates() -> dict[str, Path]:
    """In a wheel they have a suffix, so that DVC and git never take them for a project's own."""
    packaged = _INSTALLED / "kilnline" / "template"
    folder, suffix = (packaged, ".in") if packaged.is_dir() else (_INSTALLED, "")
    presets = {f"presets/{file.name}": file for file in sorted(folder.glob("presets/[!.]*"))}
    return {name: folder / f"{name}{suffix}" for name in (*_FILES, *_DVC_FILES)} | presets
