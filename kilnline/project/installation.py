"""Makes a project of its own, which holds params, a pipeline and results but none of our code."""

import json
import os
import re
import shutil
import subprocess
from importlib import metadata
from pathlib import Path

from kilnline.core.code import INSTALLED, PACKAGES
from kilnline.core.errors import KilnlineError
from kilnline.core.files import write_text
from kilnline.core.packages import own_version
from kilnline.core.user_stages import chained_branches
from kilnline.core.yaml_files import parse_yaml, read_yaml
from kilnline.project.chains import follow_branches
from kilnline.project.kinds import KINDS
from kilnline.project.layout import PIN_FILE
from kilnline.project.params import load_params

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
kilnline params train            # explains keys of params.yaml
```

To try a change without touching those results, give it a name and compare:

```sh
kilnline run --set BRANCH.train.lr=0.01 --name faster
kilnline diff workspace faster
```

Commit all that git does not ignore, your own Python files too. `dvc push` shares the data
and the models.
"""


def create_project(root: Path, kind: str | None = None) -> list[str]:
    """Write what is missing and overwrite nothing. Return the files that differ from ours.

    With `kind`, a new project gets that branch alone.
    """
    presets = [root / "presets" / f"{name}.yaml" for name in KINDS]
    is_new = not any(preset.exists() for preset in presets)
    if is_new:
        _start_repository(root)
    elif kind:
        raise KilnlineError(f"{root} is a project already. Set `branches` in its params.yaml.")

    differing = []
    for name, text in _template_texts(kind).items():
        target = root / name
        follows_release = name == "dvc.yaml" or name.startswith("presets/")
        if not target.exists():
            write_text(target, text)
        elif is_new and name.endswith("ignore"):
            with target.open("a") as own:
                own.write(f"\n{text}")
        elif name == "dvc.yaml" and chained_branches(root):
            continue  # we rewrote it ourselves
        elif follows_release and read_yaml(target) != parse_yaml(text, name):
            differing.append(name)
    _write_readme_and_pin(root, kind or "physics")
    return differing


def update_pipeline(root: Path) -> list[str]:
    """Make the project's files follow its branches, and say what was changed."""
    try:
        return follow_branches(root, load_params(root))
    except KilnlineError as error:
        return [f"dvc.yaml was not checked against the branches: {error}"]


def _start_repository(root: Path) -> None:
    if (root / "dvc.yaml").exists():
        raise KilnlineError(f"{root} holds another DVC pipeline. Choose another folder.")
    for name in (*PACKAGES, "tasks.py", "params.yaml", "presets", ".dvc"):
        if os.path.lexists(root / name):
            raise KilnlineError(
                f"{root / name} is in the way of a new project. Choose another folder."
            )
    if shutil.which("git") is None:
        raise KilnlineError("DVC needs git, which is not installed. Install it.")
    root.mkdir(parents=True, exist_ok=True)
    if not (root / ".git").exists():
        subprocess.run(["git", "init", "--quiet"], cwd=root, check=True)


def _template_texts(kind: str | None) -> dict[str, str]:
    texts = {name: source.read_text("utf-8") for name, source in templates().items()}
    if kind is None:
        return texts
    params = re.sub(r"(?m)^branches: .*", f"branches: [{kind}]", texts["params.yaml"])
    for other in KINDS.keys() - {kind}:
        del texts[f"presets/{other}.yaml"]
        params = re.sub(rf"(?m)^{other}:\n( .*\n)+\n", "", params)  # up to the next blank line
    return texts | {"params.yaml": params}


def _write_readme_and_pin(root: Path, branch: str) -> None:
    """A checkout of kilnline needs neither, since it is its own version."""
    if (root / "kilnline" / "__init__.py").exists():
        return
    if not (root / "README.md").exists():
        write_text(root / "README.md", _README.replace("BRANCH", branch))
    listed = (root / PIN_FILE).read_bytes() if (root / PIN_FILE).exists() else b""
    if b"kilnline" not in listed:
        with (root / PIN_FILE).open("a", encoding="utf-8") as file:
            file.write(f"\n{_pin()}" if listed else _pin())


def _pin() -> str:
    """Name the package's origin too, since an index may give its name to a stranger's."""
    try:
        origin = json.loads(metadata.distribution("kilnline").read_text("direct_url.json") or "{}")
    except metadata.PackageNotFoundError:
        origin = {"url": INSTALLED.as_uri()}
    url = origin.get("url")
    vcs = origin.get("vcs_info")
    if vcs:
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    source = (
        f"# If your copy is elsewhere, change the next line.\nkilnline @ {url}\n" if url else ""
    )
    return f"{source}kilnline=={own_version()}\n"


def templates() -> dict[str, Path]:
    """In a wheel they have a suffix, so that DVC and git never take them for a project's own."""
    packaged = INSTALLED / "kilnline" / "template"
    folder = packaged if packaged.is_dir() else INSTALLED
    suffix = ".in" if packaged.is_dir() else ""
    presets = {f"presets/{file.name}": file for file in sorted(folder.glob("presets/[!.]*"))}
    return {name: folder / f"{name}{suffix}" for name in (*_FILES, *_DVC_FILES)} | presets
