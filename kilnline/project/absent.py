"""Fingerprints in a project that lacks some of its data, such as a clone that pulled results.

A stage whose data is absent cannot run again, so it keeps the fingerprint of its result. The data
that is there still counts as it is now, so that a change to it shows.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

from kilnline.core.locations import is_absent, outputs_behind
from kilnline.project.branch import STAGES, Branch
from kilnline.project.dependencies import (
    NamedPath,
    absent_paths,
    named_paths,
    path_hashes,
    stage_code,
    take_fingerprint,
    url_list_hash,
)
from kilnline.project.fingerprint import Fingerprint, read_fingerprint
from kilnline.project.pins import Pins


def current_fingerprints(branch: Branch[Any], pins: Pins | None = None) -> dict[str, Fingerprint]:
    """Return each stage's fingerprint as `link` would write it now."""
    found = {}
    for stage in STAGES:
        last = None
        if absent_paths(branch, stage):
            last = read_fingerprint(branch.paths.fingerprint(stage))
        if last:
            found[stage] = with_present_data(last, branch, stage)
        else:
            found[stage] = take_fingerprint(branch, stage, pins)
    return found


def with_present_data(last: Fingerprint, branch: Branch[Any], stage: str) -> Fingerprint:
    """Return the last fingerprint, with new hashes for the paths that are here."""
    named = named_paths(branch, stage)
    absent = [path for path in named if is_absent(path.location)]
    present = [path for path in named if path not in absent]

    def is_kept(name: str) -> bool:
        return "://" in name or _lies_in(name, absent) or not _lies_in(name, present)

    data = {name: content for name, content in last.data.items() if is_kept(name)}
    for path in present:
        data |= path_hashes(path, stage)
    data |= url_list_hash(branch, stage)
    return last if data == last.data else replace(last, data=data)


def absence_notes(branches: Iterable[Branch[Any]], *, after_producers: bool = False) -> list[str]:
    """Say which stages keep their result for lack of data.

    What one of the user's stages makes is left out, unless those stages have had their turn.
    """
    return [
        note
        for branch in branches
        for stage in STAGES
        for note in _notes(branch, stage, after_producers)
    ]


def _notes(branch: Branch[Any], stage: str, after_producers: bool) -> Iterator[str]:
    for named in named_paths(branch, stage):
        if (named.model and branch.after) or not is_absent(named.location):
            continue
        if not after_producers and outputs_behind(branch.paths.root, named.location):
            continue
        name = named.model or named.location
        note = f"{named.key}: {name} is absent here, so {stage}@{branch.name} keeps its result"
        last = read_fingerprint(branch.paths.fingerprint(stage))
        if last and last.code != stage_code(branch, stage):
            note += ", although its code has changed"
        yield f"{note}."


def _lies_in(name: str, named: Iterable[NamedPath]) -> bool:
    return any(PurePosixPath(name).is_relative_to(path.location) for path in named)
