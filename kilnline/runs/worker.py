"""The process that runs one stage through DVC: `python -m kilnline.runs.worker`.

It loads DVC, waits for one `StageOrder` on stdin, and ends itself and the stage when stdin closes.
That happens however the parent goes, `kill -9` included.
"""

import copy
import gc
import json
import os
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from kilnline.core.errors import KilnlineError, run_reporting_errors
from kilnline.core.locations import origin
from kilnline.project.forcing import FORCE_VARIABLE
from kilnline.project.inputs import unchanged
from kilnline.project.layout import SHARDS
from kilnline.runs.locks import is_held, project_lock
from kilnline.runs.repository import open_repository, pipeline_stages, preload
from kilnline.runs.reuse import reuse, write_lock_file

T = TypeVar("T")

_GRACE_SECONDS = 5


@dataclass(frozen=True)
class StageOrder:
    stage: str
    uses_device: bool
    force: bool
    # Stages to take from the cache afterwards where possible, in order, each with the stages that
    # it still waits for. This saves a process for each cached stage.
    followers: dict[str, list[str]]
    variables: dict[str, str]  # for the stage, beyond those that the worker started with
    result_file: str  # for the stages that came from the cache
    always_runs: bool = False  # unlike `force`, it leaves the followers to the cache


def do(order: StageOrder) -> list[str]:
    """Bring the ordered stage up to date, and return the stages that came from the cache."""
    devices = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    # Two runs that need the same stage take turns too, so that the second finds it cached.
    resource = f"the device {devices}".strip() if order.uses_device else order.stage
    if is_held(origin(), resource):  # a cached stage need not wait for its turn
        reused = _when_free(lambda repo: _reuse(repo, order))
        if reused:
            return reused
    with project_lock(origin(), resource, print):
        return _when_free(lambda repo: _bring_up_to_date(repo, order))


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


def _reuse(repo: Any, order: StageOrder) -> list[str]:
    if order.force or order.always_runs:
        return []
    return reuse(repo, {order.stage: [], **order.followers})


def _bring_up_to_date(repo: Any, order: StageOrder) -> list[str]:
    reused = _reuse(repo, order)
    if reused:
        return reused
    os.environ[FORCE_VARIABLE] = "1" if order.force else ""
    if order.force and "@" in order.stage:
        stage, _, branch = order.stage.partition("@")
        shutil.rmtree(origin() / SHARDS / branch / stage, ignore_errors=True)
    _execute(repo, order.stage)
    if order.force:
        return []
    return reuse(repo, order.followers, done=[order.stage])


def _execute(repo: Any, name: str) -> None:
    """Run a stage, and cache its result only if its inputs are the same at both ends."""
    from dvc.stage.exceptions import StageCmdFailedError

    stage = pipeline_stages(repo).get(name)
    if stage is None:
        raise KilnlineError(f"{name} was switched off during the run. Run again.")
    with unchanged(partial(_inputs, repo, name)):
        try:
            stage.reproduce(force=True, no_commit=True)
        except StageCmdFailedError as error:
            print(error)
            raise SystemExit(1) from None
    stage.commit()
    if all(out.use_cache or out.is_metric or out.is_plot for out in stage.outs):  # DVC's rule
        repo.stage_cache.save(stage)
    write_lock_file(repo, [stage])


def _inputs(repo: Any, name: str) -> dict[str, Any]:
    """Return the stage's command and the hashes of its inputs.

    They come from dvc.yaml as it is now, since a change of params can change what it declares.
    """
    stage = pipeline_stages(repo).get(name)
    if stage is None:
        return {}
    stage.save_deps()
    hashes = {dep.def_path: copy.deepcopy(dep.hash_info.value) for dep in stage.deps}
    return {"its command": stage.cmd, **hashes}


def _end_with_stdin() -> None:
    """End this process group when stdin closes. The stage itself gets an empty stdin."""
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def watch() -> None:
        os.read(lifeline, 1)
        os.killpg(os.getpid(), signal.SIGTERM)
        time.sleep(_GRACE_SECONDS)
        os.killpg(os.getpid(), signal.SIGKILL)

    # An exception, so that DVC unwinds and releases the paths that it marked as busy.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    threading.Thread(target=watch, daemon=True).start()


def main() -> None:
    preload(Path.cwd())
    line = sys.stdin.readline()
    if not line:  # a spare that was not needed
        return
    order = StageOrder(**json.loads(line))
    os.environ.update(order.variables)
    _end_with_stdin()
    try:
        reused = do(order)
        Path(order.result_file).write_text(json.dumps(reused))
    except KeyboardInterrupt:
        os.killpg(os.getpid(), signal.SIGKILL)  # whatever ignored SIGTERM


if __name__ == "__main__":
    gc.set_threshold(100_000)  # DVC's imports make many lasting objects, which need no scanning
    status = run_reporting_errors(main)
    gc.freeze()
    sys.exit(status)
