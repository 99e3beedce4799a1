"""Run one stage of one branch: `python -m tasks BRANCH STAGE`."""

import argparse
import gc
import os
import sys
import traceback
from pathlib import Path

from kilnline.core.errors import run_reporting_errors
from kilnline.core.packages import switch_off_telemetry
from kilnline.core.processes import exit_with_dvc, exit_with_parent, is_rank
from kilnline.project.branch import STAGES


def run_stage(branch: str, name: str) -> None:
    """The imports wait until now, since a stage may first be handed to a warm process."""
    if name == "link":
        from kilnline.project import link

        link.link(Path.cwd(), branch)
    else:
        from kilnline.project import stage

        stage.run_stage(Path.cwd(), branch, name)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tasks", description=__doc__)
    parser.add_argument("branch")
    parser.add_argument("stage", choices=("link", *STAGES))
    arguments = parser.parse_args()
    switch_off_telemetry()
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

    # Only a stage that was started by hand may outlive its parent, as under nohup.
    if "TORCHELASTIC_RUN_ID" in os.environ:
        exit_with_parent()
    elif "DVC_STAGE" in os.environ:
        exit_with_dvc()
    if os.environ.get("KILNLINE_WARM"):
        from kilnline.runs.warm import run_in_fork

        run_in_fork(arguments.stage)

    # Importing torch makes very many lasting objects, which take seconds to scan.
    gc.set_threshold(100_000)
    try:
        return run_reporting_errors(lambda: run_stage(arguments.branch, arguments.stage))
    except Exception:
        traceback.print_exc()
        return 1


if __name__ == "__main__":
    status = main()
    if status and is_rank():  # a tidy exit would wait for ranks that are waiting for this one
        sys.stdout.flush()
        os._exit(status)
    gc.freeze()  # spares the scan at exit
    sys.exit(status)
