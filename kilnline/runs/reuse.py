"""Takes stages from DVC's cache without running anything."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from kilnline.core.files import atomic_file
from kilnline.project.cache import repair_objects
from kilnline.runs.repository import pipeline_stages


def reuse(repo: Any, waits: Mapping[str, Iterable[str]], done: Iterable[str] = ()) -> list[str]:
    """Return the stages that need no work. `waits` gives each, in order, with its upstream."""
    stages = pipeline_stages(repo)
    settled = set(done)
    reused = []
    restored = []
    for name, upstream in waits.items():
        if name not in stages or not settled.issuperset(upstream):
            continue
        stage = stages[name]
        is_current = _check_out(stage)
        if not is_current:
            was_restored = _restore(stage)
            if not was_restored:
                continue
            restored.append(stage)
        settled.add(name)
        reused.append(name)
    if restored:
        write_lock_file(repo, restored)
    return reused


def record_links(repo: Any, names: Iterable[str]) -> list[str]:
    """Record link stages whose work the run has just done. Return those whose result is new."""
    stages = pipeline_stages(repo)
    new = []
    for name in names:
        branch = name.partition("@")[2]
        if stages[name].cmd != f"python -m kilnline.project.link {branch}":
            continue  # the user's command may do more
        is_current = _check_out(stages[name])
        if not is_current:
            new.append(stages[name])
    for stage in new:
        stage.save()
    if new:
        write_lock_file(repo, new)
    return [stage.name for stage in new]


def _check_out(stage: Any) -> bool:
    """Check out absent outputs if dvc.lock's result still holds, and return whether it does."""
    # A run has just written the fingerprints, so `link` is current if it recorded those.
    is_link = stage.name.partition("@")[0] == "link"
    is_due = any(dep.status() for dep in stage.deps) if is_link else stage.changed_deps()
    if is_due or stage.changed_stage():
        return False
    for out in stage.outs:
        if out.use_cache and out.hash_info and not out.exists:
            _repair(stage.repo, [out])
            if not out.changed_cache():
                out.checkout()
    return not stage.changed_outs()


def _restore(stage: Any) -> bool:
    """Take the stage's outputs from DVC's run cache, and return whether that worked.

    `dvc repro` tries the same before it runs a stage.
    """
    from dvc.stage.cache import RunCacheNotFoundError

    if stage.frozen or stage.always_changed or not all(dep.exists for dep in stage.deps):
        return False
    stage.remove_outs()
    try:
        stage.repo.stage_cache.restore(stage)
    except RunCacheNotFoundError:
        return False
    stage.save_outs()
    damaged = _repair(stage.repo, stage.outs)
    return not damaged


def _repair(repo: Any, outs: Iterable[Any]) -> list[Path]:
    outputs = [{"path": out.fs_path, "md5": out.hash_info.value} for out in outs]
    return repair_objects(
        Path(repo.root_dir), Path(repo.cache.local_cache_dir), outputs, trust_unchanged=True
    )


def write_lock_file(repo: Any, stages: Iterable[Any]) -> None:
    """Record the stages in dvc.lock, atomically. A cancel could cut DVC's own write short."""
    from dvc.stage.serialize import to_lockfile
    from dvc.utils.serialize import dump_yaml, load_yaml

    path = Path(repo.root_dir, "dvc.lock")
    content: dict[str, Any] = {"schema": "2.0", "stages": {}}
    if path.exists():
        content |= load_yaml(path)
    for stage in stages:
        content["stages"].update(to_lockfile(stage))
    with atomic_file(path) as scratch:
        dump_yaml(scratch, content)
    repo.scm_context.track_file(str(path))
