"""What all tests need, and what keeps the whole suite within its time."""

import compileall
import gc
import os
import signal
import sys
from collections import Counter
from pathlib import Path

from kilnline.core.packages import switch_off_telemetry

TESTS = Path(__file__).parent
# A worker takes a whole file at a time. The long ones start first, so that all end together.
LONGEST_FIRST = (
    *("flows", "install", "distributed", "remotes", "lineage", "bench_gpu", "comparing", "cache"),
    *("producers", "physics_pipeline", "runs", "faults", "summary", "diff", "plugins"),
    *("mae_pipeline", "agent_pipeline", "export_formats", "scene_motion", "engine"),
)
USUAL_GC_THRESHOLD = 700

# Tests run side by side, and tiny models gain nothing from threads that wait for each other.
os.environ["OMP_NUM_THREADS"] = "1"
switch_off_telemetry()

# A shell's `&` ignores Ctrl-C, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# No module should be compiled twice, and no import slowed by the garbage collector.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
search_path = [str(TESTS / "startup"), os.environ.get("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, search_path))
gc.set_threshold(100_000)


def pytest_configure(config):
    if hasattr(config, "workerinput"):  # xdist's main process has done this already
        return
    from tests.project import hash_our_code

    # Each test's project copies the bytecode and the hashes, instead of making its own.
    for package in ("kilnline", "tasks", "flows"):
        compileall.compile_dir(TESTS.parent / package, quiet=2)
    hash_our_code()


def pytest_collection_modifyitems(items):
    places = {f"test_{name}": place for place, name in enumerate(LONGEST_FIRST)}
    slow_tests = Counter(item.path for item in items if item.get_closest_marker("slow"))
    items.sort(key=lambda item: (places.get(item.path.stem, len(places)), -slow_tests[item.path]))


def pytest_collection_finish():
    """The imports are done. Tests of memory need the collector, but it can skip their objects."""
    gc.freeze()
    gc.set_threshold(USUAL_GC_THRESHOLD)
