"""Run the pipeline without a server, and keep the result under a name."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kilnline.runs.request import Request


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_options(parser)
    parser.add_argument(
        "--minutes", type=float, metavar="N", help="size the run so that it trains about this long"
    )


def add_run_options(parser: argparse.ArgumentParser) -> None:
    """Add the flags that `sweep` has too."""
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="change a param in a snapshot; params.yaml and your outputs stay as they are",
    )
    parser.add_argument("--target", metavar="STAGE", help="stop after it: train, or train@text")
    parser.add_argument("--force", action="store_true", help="rerun cached stages too")
    parser.add_argument("--name", help="default: the time")
    parser.add_argument(
        "--seeds",
        type=int,
        default=1,
        metavar="N",
        help="train with N seeds, to see their variance",
    )


def log(line: str) -> None:
    from kilnline.core.progress import say

    say(line)


def run(arguments: argparse.Namespace) -> None:
    if arguments.seeds != 1:
        run_several(arguments, [{}], "text")
        return
    from kilnline.core.locations import origin
    from kilnline.project.layout import Layout
    from kilnline.report.branch import closing_words
    from kilnline.runs.executor import in_threads
    from kilnline.runs.run import prepare

    root = origin()
    request = _request(root, arguments)
    with prepare(root, request, log) as prepared:
        kept = prepared.execute(in_threads(log))
    for branch in prepared.params.branches:
        paths = Layout(kept, branch)
        if paths.evaluation.is_dir():
            print(closing_words(branch, paths.evaluation, paths.model))
        report = paths.reports / "index.html"
        if report.is_file():
            print(f"report: {report.relative_to(root)}")
    print(f"run {request.name} is in {kept.relative_to(root)}")


def run_several(arguments: argparse.Namespace, points: list[dict[str, str]], form: str) -> None:
    """Run each point of a grid with each seed, and print the ranking in the given form."""
    from kilnline.compare.ranking import print_ranking, rank
    from kilnline.compare.sweep_page import keep_page
    from kilnline.core.locations import origin
    from kilnline.runs.executor import in_threads
    from kilnline.runs.sweep import require_success, run_sweep, unfinished_name

    root = origin()
    base = _request(root, arguments)
    scheduler = in_threads(log)
    if arguments.name is None:
        base = replace(base, name=unfinished_name(root, base, points, arguments.seeds) or base.name)
    sweep = run_sweep(root, base, points, arguments.seeds, lambda run: run.execute(scheduler), log)
    ranking = rank(root, sweep)
    print_ranking(ranking, form)
    page = keep_page(root, ranking)
    log(f"the page of {sweep.name} is {page.relative_to(root)}")
    require_success(sweep.results)


def _request(root: Path, arguments: argparse.Namespace) -> "Request":
    from kilnline.runs.executor import in_threads
    from kilnline.runs.records import free_name
    from kilnline.runs.request import Request

    name = free_name(root) if arguments.name is None else arguments.name
    request = Request(name, tuple(arguments.set), arguments.target, arguments.force)
    minutes = getattr(arguments, "minutes", None)  # a sweep has no such flag
    if minutes is None:
        return request
    from kilnline.runs.plan import with_plan

    return with_plan(root, request, minutes, in_threads(log), log)
