"""Say what differs between two revisions, runs, sweeps or exports, and why."""

import argparse
from pathlib import Path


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


def run(arguments: argparse.Namespace) -> None:
    import json
    import tempfile
    from dataclasses import asdict

    from kilnline.compare.diff import DIFF, compare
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
        print(json.dumps(DIFF.stamp(asdict(diff)), indent=1))
    else:
        print(as_markdown(diff) if arguments.markdown else as_text(diff))
