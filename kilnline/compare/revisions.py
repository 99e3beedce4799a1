"""Reads files of a git revision."""

import os
import subprocess
from pathlib import Path

from kilnline.core.errors import KilnlineError


def find_commit(root: Path, revision: str) -> str | None:
    found = _git(root, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
    return found.strip() if found else _find_experiment(root, revision)


def _find_experiment(root: Path, name: str) -> str | None:
    """Return the commit of the newest DVC experiment of this name.

    DVC keeps experiments as refs/exps/BASE/COMMIT/NAME.
    """
    options = ("--sort=-committerdate", "--format=%(objectname) %(refname:lstrip=4)", "refs/exps")
    listing = _git(root, "for-each-ref", *options) or ""
    for line in listing.split("\n"):
        commit, _, experiment = line.partition(" ")
        if experiment and experiment == name:
            return commit
    return None


def read_at(root: Path, commit: str, path: str) -> str | None:
    """Return a file's text in a commit, or None if the commit does not hold it."""
    content = _git_bytes(root, "cat-file", "blob", f"{commit}:./{path}")
    try:
        return None if content is None else content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise KilnlineError(
            f"{path} of commit {commit[:7]} is damaged: byte {error.start} is not UTF-8. Compare "
            "another revision."
        ) from None


def _git(root: Path, *arguments: str) -> str | None:
    """Return git's output, decoded as arguments are so that names of refs compare with them."""
    output = _git_bytes(root, *arguments)
    return None if output is None else os.fsdecode(output)


def _git_bytes(root: Path, *arguments: str) -> bytes | None:
    try:
        done = subprocess.run(["git", *arguments], cwd=root, capture_output=True, check=False)
    except FileNotFoundError:
        raise KilnlineError("comparing revisions needs git. Install it.") from None
    return None if done.returncode else done.stdout
