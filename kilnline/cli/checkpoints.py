"""List the checkpoints that training has left, and clear those that no run needs."""

import argparse
from typing import TYPE_CHECKING

from kilnline.core.errors import KilnlineError, listed

if TYPE_CHECKING:
    from kilnline.project.leftovers import Leftover


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--clear",
        nargs="*",
        metavar="NAME",
        help="remove these checkpoints, or these runs'; without a name, all that no run needs",
    )


def run(arguments: argparse.Namespace) -> None:
    from kilnline.core.locations import origin
    from kilnline.project.leftovers import survey

    found = survey(origin())
    if arguments.clear is None:
        _print_table(found)
    else:
        _clear(found, arguments.clear)


def _print_table(found: list["Leftover"]) -> None:
    from kilnline.project.checkpoints import CHECKPOINTS
    from kilnline.scoring.evaluation import Cell, Table
    from kilnline.scoring.tables import plain_table

    rows: list[list[Cell]] = []
    for entry in found:
        if entry.training.step:
            about = [entry.name, entry.branch, listed(entry.runs) or "-"]
            rows.append([*about, entry.training.step, entry.megabytes, entry.state, entry.note])
    columns = ["name", "branch", "runs", "step", "MB", "state", ""]
    print(plain_table(Table(f"Checkpoints in {CHECKPOINTS}, newest first", columns, rows)))


def _clear(found: list["Leftover"], names: list[str]) -> None:
    """Remove what is named, or else all that no run needs. Say why anything is kept."""
    from kilnline.project.checkpoints import remove

    known = {name for entry in found for name in (entry.name, *entry.runs)}
    unknown = [name for name in names if name not in known]
    if unknown:
        raise KilnlineError(
            f"no checkpoint, or run that has one, is named {unknown[0]}. "
            "See `kilnline checkpoints`."
        )
    freed = []
    for entry in found:
        if names and not {entry.name, *entry.runs} & set(names):
            continue
        others = [run for run in entry.runs if run not in names]
        is_chosen = not entry.is_needed
        if names:  # a run's name does not remove what other runs share
            is_chosen = entry.name in names or not others
        was_removed = False
        if is_chosen:
            was_removed = remove(entry.training)
        if was_removed:
            freed.append(entry.megabytes)
        else:
            whose = f" and belongs to {listed(others)}" if others else ""
            print(f"kept {entry.name}, which is {entry.state}{whose}")
    print(f"removed the checkpoints of {len(freed)} run(s), {sum(freed):,.1f} MB")
