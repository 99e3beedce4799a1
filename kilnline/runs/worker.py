"""The process that does DVC's work for a run: `python -m kilnline.runs.worker RESULT_FILE`.

It reads one `Job` from stdin, and ends itself and the stage when stdin closes. That happens
however the parent goes, `kill -9` included.
"""

import copy
import json
import logging
import os
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from kilnline.core.errors import KilnlineError, run_reporting_errors
from kilnline.core.locations import origin
from kilnline.project.layout import STATE
from kilnline.runs.locks import turn
from kilnline.runs.repository import open_repository, pipeline_stages

T = TypeVar("T")

_GRACE_SECONDS = 5
_writing_lock_file = threading.Lock()  # DVC rewrites dvc.lock in place


@dataclass(frozen=True)
class Job:
    stage: str | None  # the stage to bring up to date, if any
    uses_device: bool
    force: bool
    # Stages to take from the cache afterwards where possible, in order, each with the stages that
    # it still waits for. This saves a process for each cached stage.
    followers: dict[str, list[str]]


def do(job: Job) -> list[str]:
    """Return the stages that came from the cache."""
    reused = [] if job.force else _when_free(lambda repo: _reuse_all(repo, job, ran=False))
    if job.stage is None or job.stage in reused:
        return reused
    devices = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    # Two runs that need the same stage take turns too, so that the second finds it cached.
    with turn(origin(), f"the device {devices}".strip() if job.uses_device else job.stage, print):
        return _when_free(lambda repo: _bring_up_to_date(repo, job))


def _when_free(action: Callable[[Any], T]) -> T:
    """Wait, where `dvc repro` would fail, while another DVC process works on the same files."""
    from dvc.lock import LockError

    said = False
    while True:
        with open_repository(Path.cwd()) as repo, repo.scm_context(quiet=True):
            try:
                return action(repo)
            except LockError as error:
                if not said:
                    print(f"waiting, since {error}")
                said = True
        time.sleep(1)


def _bring_up_to_date(repo: Any, job: Job) -> list[str]:
    assert job.stage
    if not job.force and (reused := _reuse_all(repo, job, ran=False)):
        return reused
    if job.force and job.uses_device:
        _forget_finished_training(job.stage.partition("@")[2])
    _execute(repo, job.stage)
    return _reuse_all(repo, job, ran=True) if job.followers and not job.force else []


def _reuse_all(repo: Any, job: Job, *, ran: bool) -> list[str]:
    stages = pipeline_stages(repo)
    waits = job.followers if ran or job.stage is None else {job.stage: [], **job.followers}
    done = {job.stage} if ran else set()
    reused, restored = [], []
    for name, upstream in waits.items():
        if name not in stages or not done.issuperset(upstream):
            continue
        if not _is_current(stages[name]):
            if not _restore(stages[name]):
                continue
            restored.append(stages[name])
        done.add(name)
        reused.append(name)
    _write_lock_file(restored)
    return reused


def _is_current(stage: Any) -> bool:
    """Whether dvc.lock's result still holds. Outputs that are only absent are checked out."""
    if stage.changed_stage() or stage.changed_deps():
        return False
    for out in stage.outs:
        if out.use_cache and out.hash_info and not out.exists and not out.changed_cache():
            out.checkout()
    return not stage.changed_outs()


def _restore(stage: Any) -> bool:
    """Take the stage's outputs from DVC's run cache, as `dvc repro` does before it runs one."""
    from dvc.stage.cache import RunCacheNotFoundError

    if stage.frozen or not all(dep.exists for dep in stage.deps):
        return False
    stage.remove_outs()
    try:
        stage.repo.stage_cache.restore(stage)
    except RunCacheNotFoundError:
        return False
    stage.save_outs()
    return True


def _execute(repo: Any, name: str) -> None:
    """Run a stage, and cache its result only if its inputs are the same at both ends."""
    from dvc.stage.exceptions import StageCmdFailedError

    stage = pipeline_stages(repo).get(name)
    if stage is None:
        raise KilnlineError(f"{name} was switched off during the run. Run again.")
    stage.save_deps()
    before = _inputs(stage)
    try:
        stage.reproduce(force=True, no_commit=True)
    except StageCmdFailedError as error:
        print(error)
        raise SystemExit(1) from None
    # Read dvc.yaml again: a new preset changes which params the stage depends on.
    declared_now = pipeline_stages(repo).get(name, stage)
    declared_now.save_deps()
    changed = {
        path
        for after in (_inputs(stage), _inputs(declared_now))
        for path in before | after
        if before.get(path) != after.get(path)
    }
    if changed:
        raise KilnlineError(
            f"{', '.join(sorted(changed))} changed while the stage ran, so its result was not "
            "cached. Run again."
        )
    stage.commit()
    if all(out.use_cache or out.is_metric or out.is_plot for out in stage.outs):  # DVC's rule
        repo.stage_cache.save(stage)
    _write_lock_file([stage])


def _inputs(stage: Any) -> dict[str, Any]:
    hashes = {dep.def_path: copy.deepcopy(dep.hash_info.value) for dep in stage.deps}
    return {"its command": stage.cmd, **hashes}


def _write_lock_file(stages: list[Any]) -> None:
    if stages:
        with _writing_lock_file:
            stages[0].dvcfile.dump_stages(stages, update_pipeline=False)


def _forget_finished_training(branch: str) -> None:
    """Otherwise a forced run would resume at its last step and train nothing."""
    for marker in (origin() / STATE / "checkpoints" / branch).glob("*/finished"):
        shutil.rmtree(marker.parent, ignore_errors=True)


def _end_with_stdin() -> None:
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def watch() -> None:
        os.read(lifeline, 1)
        with _writing_lock_file:
            os.killpg(os.getpid(), signal.SIGTERM)
            time.sleep(_GRACE_SECONDS)
            os.killpg(os.getpid(), signal.SIGKILL)

    # An exception, so that DVC unwinds and releases the paths that it marked as busy.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    threading.Thread(target=watch, daemon=True).start()


def main() -> None:
    job = Job(**json.loads(sys.stdin.readline()))
    _end_with_stdin()
    try:
        import dvc  # noqa: F401 - sets up the logger that the next line quietens

        logging.getLogger("dvc").setLevel(logging.WARNING)
        Path(sys.argv[1]).write_text(json.dumps(do(job)))
    except KeyboardInterrupt:
        os.killpg(os.getpid(), signal.SIGKILL)  # whatever ignored SIGTERM


if __name__ == "__main__":
    sys.exit(run_reporting_errors(main))
