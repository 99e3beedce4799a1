"""Reads files of a git revision."""

import subprocess
from pathlib import Path

from kilnline.core.errors import KilnlineError


def find_commit(root: Path, revision: str) -> str | None:
    found = _git(root, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
    return found.strip() if found else _find_experiment(root, revision)


def _find_experiment(root: Path, name: str) -> str | None:
    """DVC keeps them as refs/exps/BASE/COMMIT/NAME. Of several with one name, the newest."""
    options = ("--sort=-committerdate", "--format=%(objectname) %(refname:lstrip=4)", "refs/exps")
    listed = (
        line.partition(" ") for line in (_git(root, "for-each-ref", *options) or "").split("\n")
    )
    return next((commit for commit, _, found in listed if found and found == name), None)


def read_at(root: Path, commit: str, path: str) -> str | None:
    return _git(root, "cat-file", "blob", f"{commit}:./{path}")


def _git(root: Path, *arguments: str) -> str | None:
    try:
        done = subprocess.run(["git", *arguments], cwd=root, capture_output=True, check=False)
    except FileNotFoundError:
        raise KilnlineError("comparing revisions needs git. Install it.") from None
    return None if done.returncode else done.stdout.decode("utf-8-sig", "replace")
