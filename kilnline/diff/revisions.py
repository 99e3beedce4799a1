"""Reads files of a git revision."""

import subprocess
from pathlib import Path

from kilnline.core.errors import KilnlineError


def find_commit(root: Path, revision: str) -> str | None:
    found = _git(root, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
    return found and found.strip()


def read_at(root: Path, commit: str, path: str) -> str | None:
    return _git(root, "cat-file", "blob", f"{commit}:./{path}")


def _git(root: Path, *arguments: str) -> str | None:
    try:
        done = subprocess.run(["git", *arguments], cwd=root, capture_output=True, check=False)
    except FileNotFoundError:
        raise KilnlineError("comparing revisions needs git. Install it.") from None
    return None if done.returncode else done.stdout.decode("utf-8-sig", "replace")
