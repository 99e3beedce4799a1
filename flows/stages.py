"""One Prefect task for each DVC stage."""

from typing import Any

from prefect import State, get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.futures import PrefectFuture, wait
from prefect.states import Completed

from kilnline.runs.executor import Executor
from kilnline.runs.graph import Node

RETRY_SECONDS = [5.0, 30.0]  # before each further try of a stage that downloads


def as_tasks(executor: Executor) -> None:
    """Schedule a run's stages as tasks. Those that do not depend on a failed one finish."""
    futures: dict[str, PrefectFuture[Any]] = {}
    for name, node in executor.graph.items():
        upstream = [futures[parent] for parent in node.upstream]
        futures[name] = _stage_task(executor, node).submit(wait_for=upstream)
    wait(list(futures.values()))
    for future in futures.values():
        if future.state.is_failed() or future.state.is_crashed():
            future.result()  # raises the stage's error


def _stage_task(executor: Executor, node: Node) -> Any:
    @task(
        name=node.name,
        task_run_name=node.name,
        description=node.description,
        cache_policy=NO_CACHE,  # DVC is the cache
        persist_result=False,
        retries=len(RETRY_SECONDS) if node.downloads else 0,
        retry_delay_seconds=RETRY_SECONDS,
        retry_condition_fn=lambda *_: not executor.stopped,
    )
    def run_stage() -> State:
        logger = get_run_logger()
        # The UI mixes the tasks' logs, and does not say whose a line is.
        ran = executor.run_stage(node.name, lambda line: logger.info(f"{node.name} | {line}"))
        return Completed(name="Completed" if ran else "Cached")

    return run_stage
