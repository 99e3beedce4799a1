"""Holds a flow's result against that of the run before it, as `diff --fail-if-worse` would."""

from collections.abc import Sequence
from pathlib import Path

from prefect import State, get_run_logger
from prefect.states import Failed

from kilnline.compare.diff import compare
from kilnline.compare.gate import judge
from kilnline.compare.sources import open_with_its_seeds
from kilnline.runs.records import RUNS, list_records, read_record

# Prefect emits the event prefect.flow-run.NAME for a state, which an automation can wait for.
_STATE_NAMES = {"worse": "Worse", "cannot compare": "NotCompared"}


def previous_run(root: Path, runs: Sequence[str]) -> str | None:
    """Name the last run that the same deployment kept before it began on these runs."""
    deployment = read_record(root / RUNS / runs[0]).deployment
    previous = None
    for record in list_records(root):
        if record.name in runs:
            break
        if record.deployment == deployment:
            previous = record.name
    return previous


def against_previous(root: Path, runs: Sequence[str]) -> State | None:
    """Return the state with which the flow fails, or None if these runs, one a seed, may pass."""
    log = get_run_logger().info
    previous = previous_run(root, runs)
    if previous is None:
        log("there is no earlier run to compare with; the next one will be held against this one")
        return None
    a = open_with_its_seeds(root, previous)
    b = open_with_its_seeds(root, runs[0])
    ruling = judge(compare(a, b), a, b)
    if ruling.outcome == "not worse":
        log(f"not worse: {ruling.reason}")
        return None
    return Failed(name=_STATE_NAMES[ruling.outcome], message=ruling.reason)
