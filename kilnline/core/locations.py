"""What a `source` can be (`builtin`, a Hub data set, a server, a path), and a model's name."""

import json
import os
import re
import shlex
from functools import partial
from pathlib import Path
from typing import NamedTuple

from kilnline.core.errors import SettingError, Wording
from kilnline.core.files import read_json, walk_files
from kilnline.core.formats import MANIFEST_FILE, Format
from kilnline.core.user_stages import Output, outputs_at
from kilnline.core.yaml_files import read_yaml

BUILTIN = "builtin"
STATE = Path(".kilnline")  # untracked: checkpoints, runs, locks and remembered hashes
RUNS = STATE / "runs"
SAVED_STEPS = "steps"  # in a model's folder, with a folder for each step of `train.save_every`
_RUN_AT_STEP = re.compile(r"(.+)@([0-9]{1,18})")
ORIGIN_VARIABLE = "KILNLINE_ORIGIN"
ADAPTER_CONFIG = "adapter_config.json"  # marks a folder that peft saved
_DVC_EXPERIMENTS = (".dvc", "tmp", "exps")  # where `dvc exp run --temp` copies the project
_HUB_MODEL = re.compile(r"(hf://)?\w[\w.-]*/\w[\w.-]*(@[\w./-]+)?")
_HUB_DATASET = re.compile(r"hf://(?:datasets/)?([\w.-]+/[\w.-]+)(?:@([\w./-]+))?/?")


class HubDataset(NamedTuple):
    name: str
    revision: str | None


def origin() -> Path:
    """Return the user's project folder, also while a stage runs in a copy of the project."""
    if named := os.environ.get(ORIGIN_VARIABLE):
        return Path(named)
    here = Path.cwd()
    for folder in here.parents:
        if folder.parts[-3:] == _DVC_EXPERIMENTS:
            return folder.parents[2]
    return here


def hub_dataset(location: str, key: str = "source") -> HubDataset | None:
    """Parse `hf://OWNER/NAME[@REVISION]`. Return None for a location of another kind."""
    if not location.startswith("hf://"):
        return None
    match = _HUB_DATASET.fullmatch(location)
    if match is None:
        raise SettingError(key, f"cannot read {location!r}. Write hf://OWNER/NAME[@REVISION].")
    return HubDataset(match[1], match[2])


def local_path(location: str | None) -> Path | None:
    """Return the path that a value names, or None. Relative paths start at the project folder.

    A run in a copy of the project reads the user's data where it is, but makes its own outputs of
    the user's stages.
    """
    if not location or location == BUILTIN or "://" in location:
        return None
    project = origin()
    here = Path.cwd()
    is_in_copy = here.is_relative_to(project / STATE) or here.is_relative_to(project / ".dvc")
    if is_in_copy:
        for relative in _paths_in_project(location):
            if outputs_at(here, relative):
                return here / relative
    return project / os.path.expanduser(location)


def outputs_behind(root: Path, location: str) -> list[Output]:
    """Return what the user's own stages in `root`, the project or a copy, write at this path."""
    return [output for path in _paths_in_project(location) for output in outputs_at(root, path)]


def _paths_in_project(location: str) -> list[Path]:
    """Return the location relative to the project, both as written and with links followed.

    Whichever of the two lies outside the project is left out.
    """
    project = origin()
    path = os.path.join(project, os.path.expanduser(location))
    if "\0" in path:
        return []
    as_written = Path(os.path.relpath(path, project))
    resolved = Path(os.path.relpath(os.path.realpath(path), os.path.realpath(project)))
    distinct = dict.fromkeys((as_written, resolved))
    return [relative for relative in distinct if not relative.is_relative_to("..")]


def check_location(location: str | None, key: str, *, hub: bool = True) -> None:
    """Refuse what cannot be a place. A path may be absent, as in a clone that pulled results."""
    if location is None or location == BUILTIN or (hub and hub_dataset(location, key)):
        return
    if local_path(location) is None or "\0" in location:
        others = ", builtin or hf://OWNER/NAME" if hub and key == "source" else ""
        raise SettingError(key, f"cannot read {location!r}. Give a path{others}.")


def is_absent(location: str | None) -> bool:
    """Whether a local path has no files. Git or an unmounted disk may leave an empty folder."""
    path = local_path(location)
    if path is None:
        return False
    first_file = next(walk_files(path), None)
    return first_file is None


def absence(location: str) -> Wording:
    """Say in which way a location is absent, to follow its name in a message."""
    return "holds no files" if os.path.isdir(local_path(location) or "") else "does not exist"


def check_model_name(name: str | None, key: str) -> None:
    """Refuse what can be neither a folder, nor a run, nor a model on the Hub."""
    if name is None or _HUB_MODEL.fullmatch(name):
        return
    path = local_path(name)
    if path is None or "\0" in name or os.path.isfile(path):
        raise SettingError(
            key, f"{name!r} is no folder. Give one, a run's name, or the Hub's OWNER/NAME."
        )


def hub_model(name: str) -> tuple[str, str | None]:
    """Split `[hf://]OWNER/NAME[@REVISION]` into the repository and the revision."""
    repository, _, revision = name.removeprefix("hf://").partition("@")
    return repository, revision or None


def model_location(name: str, kind: str) -> str | None:
    """Return the folder that a model's name stands for, or None for a model on the Hub.

    A run, a project or a branch stands for its export, or for its trained model if it stopped
    before that. With @STEP, it stands for the weights kept at that step. The folder may be absent.
    """
    path = local_path(name)
    if path is None:
        return None
    if os.path.isfile(path / "config.json"):
        return name
    outputs, step = _named_outputs(name, kind)
    if outputs and step is not None:
        return f"{outputs}/model/{SAVED_STEPS}/{step}"
    if outputs:
        has_stopped = is_absent(f"{outputs}/export") and not is_absent(f"{outputs}/model")
        return f"{outputs}/model" if has_stopped else f"{outputs}/export"
    if _HUB_MODEL.fullmatch(name) and is_absent(name) and not outputs_behind(origin(), name):
        return None
    return name


def split_step(name: str) -> tuple[str, int | None]:
    """Split NAME@STEP. Any other name comes back whole, with None."""
    match = _RUN_AT_STEP.fullmatch(name)
    return (match[1], int(match[2])) if match else (name, None)


def _named_outputs(name: str, kind: str) -> tuple[str | None, int | None]:
    """Return the data/BRANCH folder that a name stands for, if any, and the step that it gives.

    OWNER/NAME@123 stays a revision on the Hub, unless OWNER/NAME is the folder of a project.
    """
    outputs = _branch_outputs(name, kind)
    run, step = split_step(name)
    if outputs or step is None:
        return outputs, None
    return _branch_outputs(run, kind), step


def _branch_outputs(name: str, kind: str) -> str | None:
    """Find data/BRANCH for the name of a run, of a project's folder, or of a branch here.

    Of a run's or a project's branches, the last one of this kind counts.
    """
    is_run = "/" not in name and name not in (".", "..") and os.path.isdir(origin() / RUNS / name)
    project = f"{RUNS.as_posix()}/{name}" if is_run else name.rstrip("/")
    folder = local_path(project)
    if folder and (is_run or os.path.isfile(folder / "params.yaml")):
        of_kind = [branch for branch, its_kind in _kinds(folder).items() if its_kind == kind]
        return f"{project}/data/{of_kind[-1] if of_kind else kind}"
    if "/" not in name and is_absent(name) and name in _kinds(origin()):
        return f"data/{name}"
    return None


def _kinds(project: Path) -> dict[str, str]:
    """Return each of a project's branches, in order, with its kind."""
    file = project / "params.yaml"
    params = read_yaml(file) if file.is_file() else None
    names = params.get("branches") if isinstance(params, dict) else None
    if not isinstance(params, dict) or not isinstance(names, list):
        return {}
    kinds = {}
    for name in map(str, names):
        block = params.get(name)
        kinds[name] = block.get("kind", name) if isinstance(block, dict) else name
    return kinds


def outputs_around(model: Path, dataset: Format) -> Path | None:
    """Return data/BRANCH if `model` is its train stage's output, or one of its saved steps.

    Unlike an export, such a model holds no record of its training data, which lies there instead.
    `dataset` is the format of the data sets of the kind that asks.
    """
    model = model.absolute()
    if model.parent.name == SAVED_STEPS:
        model = model.parents[1]
    manifest = model.parent / "dataset" / MANIFEST_FILE
    if model.name != "model" or not manifest.is_file():
        return None
    stored = read_json(manifest)
    is_this_kind = isinstance(stored, dict) and stored.get("format") == dataset.name
    return model.parent if is_this_kind else None


def missing_model(name: str, kind: str) -> Wording:
    """Say why a name that is not the Hub's gives no model, and what to do."""
    outputs, step = _named_outputs(name, kind)
    if outputs and step is not None:
        folders = (origin() / os.path.expanduser(outputs)).glob(f"model/{SAVED_STEPS}/*")
        steps = sorted(int(folder.name) for folder in folders if folder.name.isdecimal())
        fix = "Train it with train.save_every."
        if steps:
            fix = f"Choose among the steps {', '.join(map(str, steps))}."
        return f"{split_step(name)[0]!r} kept no {kind} model at step {step}. {fix}"
    if outputs:
        return (
            f"{name!r} has no {kind} export ({outputs}/export). Choose a finished run of that "
            "branch."
        )
    folder = local_path(name)
    if folder and os.path.isfile(folder / ADAPTER_CONFIG):
        return adapter_advice(name, folder)
    problem = "is neither a folder nor a run" if is_absent(name) else "holds no config.json"
    return (
        f"{name!r} {problem}. Give a model's folder, a name that `kilnline runs` lists, or the "
        "Hub's OWNER/NAME."
    )


def adapter_advice(name: str, folder: Path) -> Wording:
    """Say that a folder holds only an adapter, with a command that merges it into its model."""
    quoted = partial(json.dumps, ensure_ascii=False)  # in double quotes, which the shell leaves
    adapter = name if local_path(name) == folder else hub_model(name)[0]
    merged = f"{Path(adapter).name}-merged"
    words = "m.active_peft_config.base_model_name_or_path"
    if os.path.isfile(folder / "tokenizer_config.json"):
        words = quoted(adapter)
    code = (
        "import peft, transformers; "
        f"m = peft.AutoPeftModelForCausalLM.from_pretrained({quoted(adapter)}); "
        f"transformers.AutoTokenizer.from_pretrained({words}).save_pretrained({quoted(merged)}); "
        f"m.merge_and_unload().save_pretrained({quoted(merged)})"
    )
    return (
        f"{name!r} is a peft adapter and no whole model, so merge it into its base model and give "
        f"{merged!r}:\n  python -c {shlex.quote(code)}"
    )
