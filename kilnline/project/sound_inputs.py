"""Keeps a stage from reading what DVC checked out of a damaged cache object."""

import os
import subprocess
import sys
from pathlib import Path

from kilnline.core.errors import KilnlineError
from kilnline.project.cache import cache_folder, locked_outputs, mend, refill
from kilnline.project.declared import Declared


def require_sound_inputs(branch: str, name: str, declared: Declared) -> None:
    """A damaged input is made again here, since DVC has already passed the stage that makes it."""
    if "DVC_STAGE" not in os.environ:  # a bare machine has neither DVC nor its cache
        return
    root, cache = declared.root, cache_folder(declared.root)
    for stage, outputs in locked_outputs(root).items():
        maker, _, its_branch = stage.partition("@")
        if its_branch != branch:
            continue
        if name == "link":  # it runs first, so DVC can still rerun the others itself
            mend(root, cache, outputs)
            continue
        read = [output for output in outputs if output["path"] in declared.deps]
        if lost := mend(root, cache, read):
            _make_again(root, branch, maker, lost[0])
            for output in read:
                refill(root, cache, output)


def _make_again(root: Path, branch: str, stage: str, lost: Path) -> None:
    print(f"running {stage}@{branch} again", file=sys.stderr, flush=True)
    if subprocess.run([sys.executable, "-m", "tasks", branch, stage], cwd=root).returncode:
        raise KilnlineError(f"{lost} was damaged, and making it again failed. Run `dvc repro`.")
