"""Where a kept run has its trained model, whether or not it went on to an export."""

from pathlib import Path
from typing import NamedTuple

from kilnline.core.errors import KilnlineError, listed
from kilnline.project.layout import Layout
from kilnline.runs.records import RUN_FILE, RUNS, read_record


class Trained(NamedTuple):
    model: Path
    tokenizer: Path | None  # None if the model reads no text


def find_trained(root: Path, name: str, branch: str | None) -> Trained:
    """Find the folders of one branch of a run. A run with a single branch need not name it."""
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
    # A model that was tuned from someone else's chat model holds that one's tokenizer.
    folders = (paths.model, paths.tokenizer)
    tokenizer = next((folder for folder in folders if (folder / "tokenizer.json").is_file()), None)
    return Trained(paths.model, tokenizer)
