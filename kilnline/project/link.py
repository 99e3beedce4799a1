"""The link stage, which runs every time: `python -m kilnline.project.link BRANCH`.

It checks the whole project before any work starts, and writes the other stages' fingerprints.
"""

import argparse
import gc
import os
import re
import sys
from pathlib import Path
from typing import Any

from kilnline.config.runtime import RUN_VARIABLE, Runtime
from kilnline.core.errors import KilnlineError, run_reporting_errors
from kilnline.core.locations import origin
from kilnline.core.packages import own_version, switch_off_telemetry
from kilnline.core.user_stages import PIPELINE_FILE
from kilnline.project.absent import absence_notes, current_fingerprints
from kilnline.project.branch import STAGES, Branch
from kilnline.project.cache import cache_folder, locked_stages, repair_objects
from kilnline.project.chains import follow_branches
from kilnline.project.checks import check_project, reads_produced, require_paths
from kilnline.project.layout import PIN_FILE
from kilnline.project.pins import write_pins
from kilnline.project.producers import (
    complete_folders,
    produced_inputs,
    reproduce,
    require_produced,
)
from kilnline.project.remotes import current_pins


def link(root: Path, name: str) -> None:
    params = check_project(root)
    rewritten = follow_branches(root, params)
    if rewritten:  # the DVC that started us has read the files as they were
        raise KilnlineError(f"{' '.join(rewritten)} Nothing has run yet, so run the command again.")
    if name not in params.branches:
        raise KilnlineError(f"branches: {name} is switched off. Add it in params.yaml.")
    branch = params.branches[name]

    _make_inputs(branch, params.runtime)
    for stage in STAGES:
        if reads_produced(branch, stage):
            require_paths(branch, stage, params.raw)
    has_changed = write_fingerprints(branch)
    if branch.kind.check_start:
        branch.kind.check_start(branch, params.runtime)

    notes = absence_notes([branch], after_producers=True)
    if has_changed:
        notes += branch.left_out_notes() + _version_notes(root)
    for note in notes:
        print(note, file=sys.stderr)
    # Finding DVC's cache takes longer than all of the above, so a run with nothing to do is spared.
    has_work = has_changed or not all(output.exists() for output in branch.paths.cached)
    if has_work and "DVC_STAGE" in os.environ:
        _repair_cache(root, name)


def write_fingerprints(branch: Branch[Any]) -> bool:
    """Write each stage's fingerprint, and return whether any of them changed."""
    has_changed = False
    for stage, fingerprint in current_fingerprints(branch).items():
        has_changed |= fingerprint.write(branch.paths.fingerprint(stage))
    return has_changed


def _make_inputs(branch: Branch[Any], runtime: Runtime) -> None:
    """Run the user's stages that make what the branch reads, and pin its remote names."""
    if RUN_VARIABLE in os.environ:
        # `kilnline run` has pinned them already, and has run the stages of the top dvc.yaml.
        produced = produced_inputs(origin(), branch)
        reproduce(origin(), branch.name, [out for out in produced if out.file != PIPELINE_FILE])
    else:
        root = branch.paths.root
        reproduce(root, branch.name, produced_inputs(root, branch))
        write_pins(branch.paths.pins, current_pins(branch, runtime))
    complete_folders(branch)
    require_produced(branch)


def _repair_cache(root: Path, branch: str) -> None:
    """DVC is about to take objects from its cache, and would not notice damage to them."""
    outputs = []
    for name, stage in locked_stages(root).items():
        if name.endswith(f"@{branch}"):
            outputs += stage.get("outs", [])
    if outputs:
        repair_objects(root, cache_folder(root), outputs, trust_unchanged=True)


def _version_notes(root: Path) -> list[str]:
    if not (root / PIN_FILE).is_file():
        return []
    requirements = (root / PIN_FILE).read_text("utf-8", "replace")
    pinned = re.search(r"^kilnline==(\S+)", requirements, re.MULTILINE)
    if not pinned or pinned[1] == own_version():
        return []
    return [
        f"{PIN_FILE} pins kilnline {pinned[1]}, but this is {own_version()}. Stages whose code "
        "differs run again. To keep this version, delete that file and run `kilnline init .`."
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m kilnline.project.link", description=__doc__)
    parser.add_argument("branch")
    arguments = parser.parse_args()
    switch_off_telemetry()
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    gc.disable()  # syntax trees are many small objects, and this process is short
    sys.exit(run_reporting_errors(lambda: link(Path.cwd(), arguments.branch)))
