"""Makes a project of its own, which holds params, a pipeline and results but none of our code."""

import json
import os
import shutil
import subprocess
from importlib import metadata
from pathlib import Path

from kilnline.core.code import INSTALLED, PACKAGES
from kilnline.core.errors import KilnlineError
from kilnline.core.files import write_text
from kilnline.core.packages import own_version
from kilnline.core.yaml_files import read_yaml
from kilnline.project.layout import PIN_FILE

_FILES = ("params.yaml", "dvc.yaml", "prefect.yaml", ".gitignore", ".dvcignore")
_DVC_FILES = (".dvc/config", ".dvc/.gitignore")
_README = f"""\
# A kilnline project

`params.yaml` says what to train, and `dvc.yaml` is the pipeline that does it.

```sh
pip install -r {PIN_FILE}  # the version of kilnline that made these results
dvc pull                         # in a clone, if the project has a DVC remote
dvc repro                        # runs only what a change affects
kilnline summary                 # prints the scores, and where the model and the report are
kilnline params text.train       # explains keys of params.yaml
```

To try a change without touching those results, give it a name and compare:

```sh
kilnline run --set physics.train.lr=0.01 --name faster
kilnline diff workspace faster
```

Commit all that git does not ignore, your own Python files too. `dvc push` shares the data
and the models.
"""


def create_project(root: Path) -> list[str]:
    """Write what is missing and overwrite nothing. Return the files that differ from ours."""
    is_new = not (root / "dvc.yaml").exists()
    if is_new:
        for name in (*PACKAGES, "tasks.py", "params.yaml", "presets", ".dvc"):
            if os.path.lexists(root / name):
                raise KilnlineError(
                    f"{root / name} is in the way of a new project. Choose another folder."
                )
        if shutil.which("git") is None:
            raise KilnlineError("DVC needs git, which is not installed. Install it.")
    elif not (root / "presets").is_dir():
        raise KilnlineError(f"{root} holds another DVC pipeline. Choose another folder.")
    root.mkdir(parents=True, exist_ok=True)
    if is_new and not (root / ".git").exists():
        subprocess.run(["git", "init", "--quiet"], cwd=root, check=True)
    differing = []
    for name, source in templates().items():
        text, target = source.read_text("utf-8"), root / name
        if not target.exists():
            write_text(target, text)
        elif is_new and name.endswith("ignore"):
            with target.open("a") as own:
                own.write(f"\n{text}")
        elif (name == "dvc.yaml" or name.startswith("presets/")) and (
            read_yaml(target) != read_yaml(source)
        ):
            differing.append(name)
    write_missing_files(root)
    return differing


def write_missing_files(root: Path) -> None:
    """A README, and the version that the project runs on. A checkout needs neither."""
    if (root / "kilnline" / "__init__.py").exists():
        return
    if not (root / "README.md").exists():
        write_text(root / "README.md", _README)
    listed = (root / PIN_FILE).read_bytes() if (root / PIN_FILE).exists() else b""
    if b"kilnline" not in listed:
        with (root / PIN_FILE).open("a", encoding="utf-8") as file:
            file.write("\n" * bool(listed) + _pin())


def _pin() -> str:
    """With its origin, since a package index may give the name to a stranger's package."""
    try:
        origin = json.loads(metadata.distribution("kilnline").read_text("direct_url.json") or "{}")
    except metadata.PackageNotFoundError:
        origin = {"url": INSTALLED.as_uri()}
    url = origin.get("url")
    if vcs := origin.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    source = f"# If your copy is elsewhere, change the next line.\nkilnline @ {url}\n"
    return source * bool(url) + f"kilnline=={own_version()}\n"


def templates() -> dict[str, Path]:
    """In a wheel they have a suffix, so that DVC and git never take them for a project's own."""
    packaged = INSTALLED / "kilnline" / "template"
    folder, suffix = (packaged, ".in") if packaged.is_dir() else (INSTALLED, "")
    presets = {f"presets/{file.name}": file for file in sorted(folder.glob("presets/[!.]*"))}
    return {name: folder / f"{name}{suffix}" for name in (*_FILES, *_DVC_FILES)} | presets
