"""Whether a branch's results in the workspace belong to the project as it is now."""

from pathlib import Path
from typing import Any

from kilnline.core.errors import KilnlineError, listed
from kilnline.core.user_stages import Output
from kilnline.project.absent import current_fingerprints
from kilnline.project.cache import locked_stages, made_with
from kilnline.project.fingerprint import Fingerprint, read_fingerprint
from kilnline.project.layout import Layout
from kilnline.project.params import Params
from kilnline.project.producers import produced_inputs, with_upstream
from kilnline.project.remotes import current_pins
from kilnline.runs.repository import open_repository, pipeline_stages

_AFTER_SCORES = ("export", "report")


def out_of_date_note(root: Path, params: Params, branch: str) -> str | None:
    """Return a sentence on the earliest stage whose result does not hold, or None if all do."""
    try:
        due = _due_stages(root, params, branch)
    except KilnlineError as error:
        return f"{branch}: these scores may be out of date, since checking them failed: {error}"
    for name, reason in due.items():
        is_after_scores = name in [f"{step}@{branch}" for step in _AFTER_SCORES]
        what = f"the {name.partition('@')[0]} is" if is_after_scores else "these scores are"
        return f"{branch}: {what} out of date, because {reason}. Run `dvc repro`."
    return None


def _due_stages(root: Path, params: Params, name: str) -> dict[str, str]:
    """Return the stages that would run again, in their order, each with the reason."""
    branch = params.branches[name]
    pins = current_pins(branch, params.runtime, remember=False)
    fingerprints = current_fingerprints(branch, pins)
    produced = produced_inputs(root, branch)
    reasons: dict[str, str | None] = {}
    with open_repository(root) as repo:
        locked = locked_stages(root)
        stages = pipeline_stages(repo)
        own = {
            step: stages[f"{step}@{name}"] for step in fingerprints if f"{step}@{name}" in stages
        }
        for stage in _earlier_stages(repo, own, produced):
            reasons[stage.addressing] = _changed_inputs(stage) or _changed_outputs(stage)
        for step, stage in own.items():
            reason = None
            if not stage.frozen:
                entry = locked.get(stage.name, {})
                reason = _changed_fingerprint(branch.paths, step, entry, fingerprints[step])
            reasons[stage.name] = (
                reason
                or _changed_inputs(stage, ignored=branch.paths.fingerprints)
                or _changed_outputs(stage)
            )
    return {stage: reason for stage, reason in reasons.items() if reason}


def _earlier_stages(repo: Any, own: dict[str, Any], produced: list[Output]) -> list[Any]:
    """Return the stages outside the branch that its scores depend on, such as the user's own."""
    makers = {(output.file, output.stage) for output in produced}
    producers = [
        stage
        for stage in repo.index.stages
        if (Path(stage.path_in_repo), getattr(stage, "name", "")) in makers
    ]
    scored = [stage for step, stage in own.items() if step not in _AFTER_SCORES]
    earlier = with_upstream(repo, [*producers, *scored]) - set(own.values())
    working = [stage for stage in earlier if stage.cmd and not stage.name.startswith("link@")]
    return sorted(working, key=lambda stage: stage.addressing)


def _changed_fingerprint(paths: Layout, stage: str, locked: Any, now: Fingerprint) -> str | None:
    """Say which params, code or data differ from those of the stage's entry in dvc.lock."""
    name = f"{stage}@{paths.branch}"
    if not locked:
        return f"dvc.lock records no run of {name}"
    if made_with(locked, now):
        return None
    # A run that failed has already replaced the fingerprint that the result was made with.
    last = read_fingerprint(paths.fingerprint(stage))
    changes = last.changes(now) if last and made_with(locked, last) else []
    return f"{listed(changes, 4) or 'its params, code or data'} changed since {name} last finished"


def _changed_inputs(stage: Any, ignored: Path | None = None) -> str | None:
    """Say which of the stage's inputs changed since it last finished, if any did.

    An absent input counts as unchanged, as in a clone that has pulled only the results.
    """
    if stage.frozen:
        return None
    made = {
        out.fs_path: out.hash_info
        for parent in stage.repo.index.graph.successors(stage)
        for out in parent.outs
    }
    changed = ["its command"] if stage.changed_stage() else []
    for dep in stage.deps:
        if ignored and (dep in stage.params or Path(dep.fs_path).is_relative_to(ignored)):
            continue  # the fingerprint covers these
        if dep.fs_path in made:  # its stage may have run again, and this one failed
            has_changed = made[dep.fs_path] != dep.hash_info
        else:
            has_changed = dep.protocol == "local" and dep.exists and dep.status()
        if has_changed:
            changed.append(dep.def_path)
    if not changed:
        return None
    return f"{listed(changed, 4)} changed since {stage.addressing} last finished"


def _changed_outputs(stage: Any) -> str | None:
    """Say which output is not the recorded one. Git switches dvc.lock, but not the outputs."""
    for out in stage.outs:
        if out.use_cache and out.exists and out.changed_checksum():
            return (
                f"{out.def_path} is not the result that dvc.lock records, as after a switch of "
                "git branch"
            )
    return None
