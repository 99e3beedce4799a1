"""Time the page of runs on many copies of one kept run: python -m benchmarks.runs_page RUN_FOLDER.

Each copy has params and a time of its own, and one in ten belongs to the nightly deployment.
"""

import argparse
import statistics
import tempfile
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

from kilnline.compare.runs_page import runs_page
from kilnline.config.layers import with_overrides
from kilnline.core.files import read_json, write_json, write_text
from kilnline.core.yaml_files import read_yaml, write_yaml
from kilnline.runs.records import RUN_FILE, RUNS
from tests.browser import chromium

_REPEATS = 5
_AFTER_DRAWING = "new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"
_ACTIONS = {
    "sort": "document.querySelector('[data-order=score]').click()",
    "filter": "const field = document.getElementById('filter'); "
    "field.value = field.value ? '' : 'nightly'; field.dispatchEvent(new Event('input'))",
}


def copy_run(original: Path, root: Path, count: int) -> None:
    params = read_yaml(original / "params.yaml")
    record = read_json(original / RUN_FILE)
    write_yaml(root / "params.yaml", params)
    for number in range(count):
        copy = root / RUNS / f"copy-{number}"
        for name in ("data", "reports"):  # linked, as the page only reads them
            copy.mkdir(parents=True, exist_ok=True)
            (copy / name).symlink_to(original / name)
        override = f"{record['branches'][0]}.train.seed={number}"
        write_yaml(copy / "params.yaml", with_overrides(params, [override]))
        finished = datetime(2030, 1, 1, tzinfo=UTC) + timedelta(days=number / 10)
        deployment = None if number % 10 else "pipeline/nightly"
        own = {"finished": finished.isoformat(), "deployment": deployment}
        write_json(copy / RUN_FILE, record | own)


def write_page(root: Path) -> float:
    """Write the page, and return the CPU seconds that rendering it took."""
    start = time.process_time()
    page = runs_page(root, ".kilnline", is_served=False)
    seconds = time.process_time() - start
    write_text(root / "runs.html", page)
    return seconds


def time_in_browser(file: Path) -> None:
    """Print the CPU time of the page's main thread, which other load hardly changes."""
    with chromium() as browser:
        page = browser.new_page(viewport={"width": 1280, "height": 900})
        session = page.context.new_cdp_session(page)
        session.send("Performance.enable", {"timeDomain": "threadTicks"})

        def busy_seconds() -> float:
            page.evaluate(_AFTER_DRAWING)
            metrics = session.send("Performance.getMetrics")["metrics"]
            return next(metric["value"] for metric in metrics if metric["name"] == "TaskDuration")

        page.goto(file.as_uri())
        print(f"Chromium opens it in {busy_seconds():.2f} CPU s")
        for name, action in _ACTIONS.items():
            start = busy_seconds()
            for _ in range(_REPEATS):
                page.evaluate(f"() => {{ {action} }}")
                end = busy_seconds()
            print(f"{name}: {(end - start) / _REPEATS:.2f} CPU s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="the folder of a kept run")
    parser.add_argument("--copies", type=int, default=1000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        copy_run(arguments.run.resolve(), root, arguments.copies)
        print(f"with nothing cached: {write_page(root):.2f} CPU s")
        later = statistics.median(write_page(root) for _ in range(_REPEATS))
        print(f"later: {later:.2f} CPU s, {(root / 'runs.html').stat().st_size / 1000:,.0f} kB")
        time_in_browser(root / "runs.html")


if __name__ == "__main__":
    main()
