"""What a `source` can be (`builtin`, a Hub data set, a server, a path), and a model's name."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from kilnline.core.errors import SettingError
from kilnline.core.files import walk_files
from kilnline.core.user_stages import Output, outputs_at

BUILTIN = "builtin"
STATE = Path(".kilnline")  # untracked: checkpoints, runs, locks and remembered hashes
RUNS = STATE / "runs"
ORIGIN_VARIABLE = "KILNLINE_ORIGIN"
_HUB_MODEL = re.compile(r"(hf://)?\w[\w.-]*/\w[\w.-]*(@[\w./-]+)?")
_HUB = re.compile(r"hf://(?:datasets/)?([\w.-]+/[\w.-]+)(?:@([\w./-]+))?/?")


class HubDataset(NamedTuple):
    name: str
    revision: str | None


def origin() -> Path:
    """The user's project folder, also while a stage runs in a snapshot of it or in DVC's copy."""
    if named := os.environ.get(ORIGIN_VARIABLE):
        return Path(named)
    here = Path.cwd()
    copies = (one for one in here.parents if one.parts[-3:] == (".dvc", "tmp", "exps"))
    return next((one.parents[2] for one in copies), here)


def hub_dataset(location: str, key: str = "source") -> HubDataset | None:
    if not location.startswith("hf://"):
        return None
    match = _HUB.fullmatch(location)
    if match is None:
        raise SettingError(key, f"cannot read {location!r}. Write hf://OWNER/NAME[@REVISION].")
    return HubDataset(match[1], match[2])


def local_path(location: str | None) -> Path | None:
    """The path that a value names, or None. Relative paths start at the project folder.

    A run in a copy of the project reads the user's data where it is, but makes its own outputs of
    the user's stages.
    """
    if not location or location == BUILTIN or "://" in location:
        return None
    top, here = origin(), Path.cwd()
    if here.is_relative_to(top / STATE) or here.is_relative_to(top / ".dvc"):
        for inside in _paths_in_project(location):
            if outputs_at(here, inside):
                return here / inside
    return top / os.path.expanduser(location)


def outputs_behind(root: Path, location: str) -> list[Output]:
    """What the user's own stages in `root`, the project or a copy, write at this path."""
    return [output for inside in _paths_in_project(location) for output in outputs_at(root, inside)]


def _paths_in_project(location: str) -> list[Path]:
    """From the project's folder, as it is spelt and with links followed. Empty if it is outside."""
    top = origin()
    path = os.path.join(top, os.path.expanduser(location))
    if "\0" in path:
        return []
    spellings = (
        os.path.relpath(path, top),
        os.path.relpath(os.path.realpath(path), os.path.realpath(top)),
    )
    return [Path(text) for text in dict.fromkeys(spellings) if Path(text).parts[:1] != ("..",)]


def check_location(location: str | None, key: str, *, hub: bool = True) -> None:
    """Refuse what cannot be a place. A path may be absent, as in a clone that pulled results."""
    if location is None or location == BUILTIN or (hub and hub_dataset(location, key)):
        return
    if local_path(location) is None or "\0" in location:
        others = ", builtin or hf://OWNER/NAME" if hub and key == "source" else ""
        raise SettingError(key, f"cannot read {location!r}. Give a path{others}.")


def is_absent(location: str | None) -> bool:
    """An empty folder counts, as git or an unmounted disk may leave one."""
    path = local_path(location)
    return path is not None and next(walk_files(path), None) is None


def absence(location: str) -> str:
    return "holds no files" if os.path.isdir(local_path(location) or "") else "does not exist"


def check_model_name(name: str | None, key: str) -> None:
    if name is None or _HUB_MODEL.fullmatch(name):
        return
    path = local_path(name)
    if path is None or "\0" in name or os.path.isfile(path):
        raise SettingError(
            key, f"{name!r} is no folder. Give one, a run's name, or the Hub's OWNER/NAME."
        )


def hub_model(name: str) -> tuple[str, str | None]:
    """The repository and the revision."""
    repository, _, revision = name.removeprefix("hf://").partition("@")
    return repository, revision or None


def model_location(name: str, branch: str) -> str | None:
    """The folder that a model's name stands for, which may be absent, or None for the Hub's.

    A run or a project stands for its export of this branch.
    """
    if (path := local_path(name)) is None:
        return None
    if os.path.isfile(path / "config.json"):
        return name
    if os.path.isdir(origin() / RUNS / name) and "/" not in name:
        return f"{RUNS.as_posix()}/{name}/data/{branch}/export"
    if os.path.isfile(path / "params.yaml"):
        return f"{name.rstrip('/')}/data/{branch}/export"
    is_hubs = _HUB_MODEL.fullmatch(name) and is_absent(name) and not outputs_behind(origin(), name)
    return None if is_hubs else name


def missing_model(name: str, branch: str) -> str:
    """Why a name that is not the Hub's gives no model, and what to do."""
    if (location := model_location(name, branch)) not in (name, None):
        return (
            f"{name!r} has no {branch} export ({location}). Choose a finished run of that branch."
        )
    problem = "is neither a folder nor a run" if is_absent(name) else "holds no config.json"
    return (
        f"{name!r} {problem}. Give a model's folder, a name that `kilnline runs` lists, or the "
        "Hub's OWNER/NAME."
    )
