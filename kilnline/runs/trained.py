"""Where a kept run has its trained model, whether or not it went on to an export."""

from pathlib import Path
from typing import NamedTuple

from kilnline.core.errors import KilnlineError, listed
from kilnline.core.locations import SAVED_STEPS, split_step
from kilnline.project.layout import Layout
from kilnline.runs.records import RUN_FILE, RUNS, read_record


class Trained(NamedTuple):
    model: Path
    tokenizer: Path | None  # None if the model reads no text


def find_trained(root: Path, name: str, branch: str | None) -> Trained:
    """Find the folders of RUN or RUN@STEP. A run with a single branch need not name it."""
    name, step = split_step(name)
    kept = root / RUNS / name
    if not (kept / RUN_FILE).is_file():
        raise KilnlineError(
            f"{root} keeps no run named {name!r}. Give a `name` from `list_runs()`, which for a "
            "sweep is that of one of its runs."
        )
    branches = read_record(kept).branches
    if branch is None and len(branches) == 1:
        branch = branches[0]
    if branch is None or branch not in branches:
        raise KilnlineError(f"branch: choose one of those of {name}: {listed(branches)}.")
    paths = Layout(kept, branch)
    if not paths.model.is_dir():
        raise KilnlineError(f"{name} stopped before train@{branch}. Run it again without a target.")
    # In runs of earlier releases, the model's folder may lack its tokenizer.
    folders = (paths.model, paths.tokenizer)
    tokenizer = next((folder for folder in folders if (folder / "tokenizer.json").is_file()), None)
    if step is None:
        return Trained(paths.model, tokenizer)
    steps = sorted(int(folder.name) for folder in paths.model.glob(f"{SAVED_STEPS}/[0-9]*"))
    if step not in steps:
        fix = f"Choose among {steps}." if steps else f"Run it with {branch}.train.save_every."
        raise KilnlineError(f"{name} kept no model at step {step}. {fix}")
    return Trained(paths.model / SAVED_STEPS / str(step), tokenizer)
