"""The addresses by which pages lead to each other.

The server mirrors the folders of .kilnline, so one relative address serves in a file and on the
server alike. Every address starts with a `base`, which is that of .kilnline.
"""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, NamedTuple
from urllib.parse import quote

from kilnline.core.locations import STATE
from kilnline.runs.records import RUNS, SWEEPS
from kilnline.runs.summaries import report_path
from kilnline.runs.sweep import SWEEP_PAGE

COMPARE_PAGE = "compare"  # which only the server can make


class Side(NamedTuple):
    """Something to compare. A run and a group of seeds may have the same name."""

    kind: Literal["run", "group"]
    name: str

    @property
    def query(self) -> str:
        return f"{self.kind}={_quoted(self.name)}"


def base_for(page: Path, root: Path) -> str:
    """Return the base for a page that is written to this file."""
    return _quoted(os.path.relpath(root.resolve() / STATE, page.parent.resolve()))


def report_address(base: str, run: str, branch: str) -> str:
    return f"{base}/{_quoted(f'{RUNS.name}/{run}/{report_path(branch)}')}"


def sweep_address(base: str, sweep: str) -> str:
    return f"{base}/{_quoted(f'{SWEEPS.name}/{sweep}/{SWEEP_PAGE}')}"


def compare_address(base: str, sides: Iterable[Side]) -> str:
    return f"{base}/{COMPARE_PAGE}?{'&'.join(side.query for side in sides)}"


def _quoted(path: str) -> str:
    return quote(os.fsencode(path))  # a folder's name need not be valid UTF-8
