"""Whether a branch's results in the workspace belong to the project as it is now."""

from pathlib import Path
from typing import Any

from kilnline.core.errors import KilnlineError, listed
from kilnline.project.absent import current_fingerprints
from kilnline.project.cache import locked_stages, made_with
from kilnline.project.fingerprint import Fingerprint, read_fingerprint
from kilnline.project.layout import Layout
from kilnline.project.params import Params
from kilnline.project.producers import produced_inputs, with_upstream
from kilnline.project.remotes import current_pins
from kilnline.runs.repository import open_repository, pipeline_stages


def out_of_date_note(root: Path, params: Params, branch: str) -> str | None:
    """A sentence on the earliest stage whose result does not hold, or None if all do."""
    try:
        due = _due_stages(root, params, branch)
    except KilnlineError as error:
        return f"{branch}: these scores may be out of date, since checking them failed: {error}"
    for name, reason in due.items():
        is_after_scores = name in (f"export@{branch}", f"report@{branch}")
        what = f"the {name.partition('@')[0]} is" if is_after_scores else "these scores are"
        return f"{branch}: {what} out of date, because {reason}. Run `dvc repro`."
    return None


def _due_stages(root: Path, params: Params, branch: str) -> dict[str, str]:
    """With the reason for each, in the order in which they would run."""
    described = params.branches[branch]
    paths = described.paths
    pins = current_pins(described, params.runtime, remember=False)
    fingerprints = current_fingerprints(described, pins)
    makers = {(output.file, output.stage) for output in produced_inputs(root, described)}
    reasons: dict[str, str | None] = {}
    with open_repository(root) as repo:
        locked, stages = locked_stages(root), pipeline_stages(repo)
        own = {name: stages.get(f"{name}@{branch}") for name in fingerprints}
        ours = [stage for stage in own.values() if stage is not None]
        producers = [
            stage
            for stage in repo.index.stages
            if (Path(stage.path_in_repo), getattr(stage, "name", "")) in makers
        ]
        scored = [stage for stage in ours if stage not in (own["export"], own["report"])]
        earlier = with_upstream(repo, [*producers, *scored]) - set(ours)
        for stage in sorted(earlier, key=lambda stage: stage.addressing):
            if stage.cmd and not stage.name.startswith("link@"):
                reasons[stage.addressing] = _changed_inputs(stage) or _changed_outputs(stage)
        for name, stage in own.items():
            if stage is not None:
                entry = locked.get(stage.name, {})
                reasons[stage.name] = (
                    (None if stage.frozen else _changed(paths, name, entry, fingerprints[name]))
                    or _changed_inputs(stage, ignored=paths.fingerprints)
                    or _changed_outputs(stage)
                )
    return {name: reason for name, reason in reasons.items() if reason}


def _changed(paths: Layout, stage: str, locked: Any, now: Fingerprint) -> str | None:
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
    """An absent input counts as unchanged, as in a clone that has pulled only the results."""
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
            continue  # the fingerprint has told
        if dep.fs_path in made:  # its stage may have run again, and this one failed
            has_changed = made[dep.fs_path] != dep.hash_info
        else:
            has_changed = dep.protocol == "local" and dep.exists and dep.status()
        if has_changed:
            changed.append(dep.def_path)
    return (
        f"{listed(changed, 4)} changed since {stage.addressing} last finished" if changed else None
    )


def _changed_outputs(stage: Any) -> str | None:
    """Git switches dvc.lock with the branch, but leaves the outputs of the one before."""
    for out in stage.outs:
        if out.use_cache and out.exists and out.changed_checksum():
            return (
                f"{out.def_path} is not the result that dvc.lock records, as after a switch of "
                "git branch"
            )
    return None
