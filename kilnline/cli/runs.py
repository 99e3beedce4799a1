"""List the runs that are kept by name, or show a sweep again."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sweep", nargs="?", metavar="SWEEP", help="its name, folder or JSON file")
    add_forms(parser)
    parser.add_argument(
        "--html", type=Path, metavar="FILE", help="write the page of all runs, or the sweep's"
    )
    parser.add_argument(
        "--budget",
        type=float,
        action="append",
        default=[],
        metavar="FLOPS",
        help="name the best size for it, by the sweep's scaling law",
    )
    parser.add_argument(
        "--check",
        action="append",
        default=[],
        metavar="RUN",
        help="set that run's score beside what the law predicts for it",
    )


def add_forms(parser: argparse.ArgumentParser) -> None:
    forms = parser.add_mutually_exclusive_group()
    for form in ("csv", "markdown", "json"):
        forms.add_argument(f"--{form}", dest="form", action="store_const", const=form)
    parser.set_defaults(form="text")


def run(arguments: argparse.Namespace) -> None:
    from kilnline.compare.links import base_for
    from kilnline.compare.ranking import print_ranking, rank
    from kilnline.compare.sweep_page import sweep_page
    from kilnline.core.errors import KilnlineError, listed
    from kilnline.core.files import write_text
    from kilnline.core.locations import origin
    from kilnline.runs.sweep import find_sweep, list_sweeps

    root = origin()
    if arguments.sweep is None:
        if arguments.budget or arguments.check:
            raise KilnlineError("--budget and --check are for a sweep. Give its name too.")
        _show_all(root, arguments.form, arguments.html)
        return
    sweep = find_sweep(root, arguments.sweep)
    if sweep is None:
        names = listed([stored.name for stored in list_sweeps(root)])
        fix = f"Choose from {names}." if names else "Make one with `kilnline sweep`."
        raise KilnlineError(f"there is no sweep named {arguments.sweep}. {fix}")
    ranking = rank(root, sweep, arguments.budget, arguments.check)
    if arguments.html:
        write_text(arguments.html, sweep_page(root, ranking, base_for(arguments.html, root)))
    print_ranking(ranking, arguments.form)


def _show_all(root: Path, form: str, page: Path | None) -> None:
    """List the runs. A page takes the place of the plain table, but not of a form asked for."""
    from kilnline.compare.links import base_for
    from kilnline.compare.runs_page import runs_page
    from kilnline.core.files import write_text
    from kilnline.runs.listing import listing

    if page:
        write_text(page, runs_page(root, base_for(page, root), is_served=False))
    if page and form == "text":
        print(f"the page of runs is {page}")
    else:
        print(listing(root, form))
