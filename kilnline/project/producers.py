"""The user's own stages that make what a branch reads, and so must run before its `link`.

All branches share one definition of `link`, so dvc.yaml cannot list one branch's sources there. A
named run adds those edges to its own graph. Under `dvc repro`, `link` has DVC run the stages.
"""

import os
from collections.abc import Iterable
from contextlib import chdir
from pathlib import Path
from typing import Any

from kilnline.core.code import is_ours, loaded_modules, module_inputs
from kilnline.core.errors import KilnlineError
from kilnline.core.files import list_files
from kilnline.core.locations import is_absent, local_path, origin, outputs_behind
from kilnline.core.user_stages import PIPELINE_FILE, Output, outputs_at
from kilnline.project.branch import STAGES, Branch
from kilnline.project.dependencies import NamedPath, named_paths, plugin_names


def produced_inputs(root: Path, branch: Branch[Any]) -> list[Output]:
    """The outputs of the user's stages that the branch's params or its plug-ins' inputs name."""
    found = []
    for named in _all_named(branch):
        found += outputs_behind(root, named.location)
    plugins = [name.partition(":")[0] for name in plugin_names(branch)]
    for module in loaded_modules(root, plugins).values():
        for path in () if is_ours(module.name) else module_inputs(root, module):
            if path.is_relative_to(root):
                found += outputs_at(root, path.relative_to(root))
    return list(dict.fromkeys(found))


def reproduce(root: Path, branch: str, outputs: Iterable[Output]) -> None:
    """Bring the stages that make these outputs up to date, as `dvc repro STAGE` would."""
    wanted = {(output.file, output.stage) for output in outputs}
    if not wanted:
        return
    from dvc.exceptions import DvcException
    from dvc.repo import Repo

    try:
        # DVC's run cache works only from inside the repository.
        with chdir(root), Repo(str(root), _wait_for_lock=True) as repo:
            stages = {
                (Path(stage.path_in_repo), getattr(stage, "name", "")): stage
                for stage in repo.index.stages
            }
            link = stages[PIPELINE_FILE, f"link@{branch}"]
            # If `link` lists an output in its deps, the DVC that started us has made it.
            targets = {stages[key] for key in wanted} - with_upstream(repo, [link])
            for target in targets:
                if link in with_upstream(repo, [target]):
                    raise circular(target.addressing, branch)
            if targets:
                names = sorted(target.addressing for target in targets)
                repo.reproduce(names, allow_missing=_lacks_raw_data(repo, targets))
    except DvcException as error:
        cause = f" ({error.__cause__})" if error.__cause__ else ""
        raise KilnlineError(f"{branch} reads what a stage makes, and DVC {error}{cause}") from error


def with_upstream(repo: Any, stages: Iterable[Any]) -> set[Any]:
    """These stages of DVC's, and all that it would run before them."""
    found = set()
    pending = list(stages)
    while pending:
        stage = pending.pop()
        if stage not in found and not stage.frozen:
            pending += repo.index.graph.successors(stage)
        found.add(stage)
    return found


def circular(stage: str, branch: str) -> KilnlineError:
    return KilnlineError(
        f"{branch} reads what the stage {stage} makes, and that stage reads {branch}'s own "
        f"results. To use what it made last, run `dvc freeze {stage}`."
    )


def complete_folders(branch: Branch[Any]) -> None:
    """In a copy of the project, link the user's own files into a folder that also holds outputs."""
    if branch.paths.root.resolve() == origin().resolve():
        return
    for named in _all_named(branch):
        outputs = outputs_behind(branch.paths.root, named.location)
        folder = local_path(named.location)
        if not outputs or folder is None:
            continue
        for file in list_files(origin() / folder.relative_to(branch.paths.root)):
            inside = file.relative_to(origin())
            is_output = any(inside.is_relative_to(output.path) for output in outputs)
            if not is_output and not os.path.lexists(branch.paths.root / inside):
                (branch.paths.root / inside).parent.mkdir(parents=True, exist_ok=True)
                (branch.paths.root / inside).symlink_to(file)


def require_produced(branch: Branch[Any]) -> None:
    """A stage that ran and left nothing is no absent source, whose old result could be kept."""
    for named in _all_named(branch):
        outputs = outputs_behind(branch.paths.root, named.location)
        have_run = outputs and all((branch.paths.root / output.path).exists() for output in outputs)
        if have_run and is_absent(named.location):
            raise KilnlineError(
                f"{named.key}: the stage {outputs[0].stage} left no file at {named.location!r}. "
                "Correct that stage, or the path."
            )


def _all_named(branch: Branch[Any]) -> list[NamedPath]:
    return [named for stage in STAGES for named in named_paths(branch, stage)]


def _lacks_raw_data(repo: Any, targets: Iterable[Any]) -> bool:
    """As a clone may, in which case DVC keeps the stages' recorded results."""
    stages = with_upstream(repo, targets)
    made = [Path(out.fs_path) for stage in stages if stage.cmd for out in stage.outs]
    return any(
        not dep.exists and not any(Path(dep.fs_path).is_relative_to(path) for path in made)
        for stage in stages
        for dep in stage.deps
        if dep.protocol == "local"
    )
