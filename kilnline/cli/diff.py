"""Say what differs between two revisions, runs, sweeps or exports, and why."""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from kilnline.core.errors import KilnlineError, advice

if TYPE_CHECKING:
    from kilnline.compare.gate import Ruling

_WORSE = 1


class CannotCompare(KilnlineError):
    status = 2  # so that with --fail-if-worse, 1 means that B is worse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    kinds = "a git revision, the name of a run or a sweep, an export folder or `workspace`"
    parser.add_argument("a", nargs="?", default="HEAD", metavar="A", help=f"{kinds} (HEAD)")
    parser.add_argument(
        "b", nargs="?", default="workspace", metavar="B", help="likewise (workspace)"
    )
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--markdown", action="store_true", help="for a pull request")
    form.add_argument("--json", action="store_true")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also a page, curves overlaid")
    parser.add_argument(
        "--fail-if-worse",
        action="store_true",
        help="exit with 1 if B is worse than noise explains, or 2 if they cannot be compared",
    )


def run(arguments: argparse.Namespace) -> int:
    if not arguments.fail_if_worse:
        _show(arguments)
        return 0
    try:
        ruling = _show(arguments)
    except (KilnlineError, OSError) as error:
        raise CannotCompare(f"cannot compare: {advice(error)}") from None
    if ruling.outcome == "cannot compare":
        raise CannotCompare(f"cannot compare: {ruling.reason}")
    print(f"{ruling.outcome}: {ruling.reason}", file=sys.stderr)
    return _WORSE if ruling.outcome == "worse" else 0


def _show(arguments: argparse.Namespace) -> "Ruling":
    """Print the diff, write its page if one was asked for, and return the gate's ruling on it."""
    import json
    import tempfile
    from dataclasses import asdict

    from kilnline.compare.diff import DIFF, compare
    from kilnline.compare.gate import judge
    from kilnline.compare.render import as_markdown, as_page, as_text
    from kilnline.compare.sources import open_pair
    from kilnline.core.files import write_text
    from kilnline.core.locations import origin

    with tempfile.TemporaryDirectory() as scratch:
        a, b = open_pair(origin(), arguments.a, arguments.b, Path(scratch))
        diff = compare(a, b)
        if arguments.html:
            write_text(arguments.html, as_page(diff, a, b))
    if arguments.json:
        text = json.dumps(DIFF.stamp(asdict(diff)), indent=1)
    else:
        text = as_markdown(diff) if arguments.markdown else as_text(diff)
    print(text, flush=True)  # so that in a log, the ruling comes last
    return judge(diff, a, b)
