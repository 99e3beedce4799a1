"""Puts our pages on the local server, since a browser follows no link from the UI to a file."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from starlette.requests import Request
from starlette.responses import FileResponse, HTMLResponse, RedirectResponse, Response
from starlette.routing import Route

from kilnline.compare.links import COMPARE_PAGE, Side
from kilnline.compare.ranking import rank
from kilnline.compare.runs_page import runs_page
from kilnline.compare.sweep_page import sweep_page
from kilnline.compare.ticked import ticked_page
from kilnline.core.errors import KilnlineError
from kilnline.core.locations import STATE, origin
from kilnline.report.page import comparison_page
from kilnline.runs.records import RUN_FILE, RUNS, SWEEPS
from kilnline.runs.summaries import DAMAGE, describe_damage
from kilnline.runs.sweep import SWEEP_FILE, SWEEP_PAGE, read_sweep
from kilnline.scoring.tables import Link

SERVED_VARIABLE = "KILNLINE_SERVED_PAGES"  # tells a flow that its server has them
PREFIX = "/kilnline"
_REPORT_FILES = ("index.html", "loss.svg")
_HEADERS = {"Cache-Control": "no-cache"}  # names are reused
_GONE = "This page was deleted or renamed with its run."


def served_base() -> str | None:
    """Return where a flow's server has the pages. That names no host, so it works in a tunnel."""
    return PREFIX if os.environ.get(SERVED_VARIABLE) else None


def address_of(page: Path) -> str | None:
    """Return the address of a file in .kilnline, if the flow's server has the pages."""
    base = served_base()
    return f"{base}/{page.relative_to(origin() / STATE).as_posix()}" if base else None


def add_pages(app: Any, root: Path) -> None:
    """Serve these pages, and nothing else of the project, ahead of the UI's catch-all route."""

    def route(pattern: str, respond: Callable[[Path, Request], Response]) -> Route:
        def answer(request: Request) -> Response:  # not async, so that it runs in a thread
            try:
                response = respond(root, request)
            except DAMAGE as error:
                response = _refusal(describe_damage(error))
            response.headers.update(_HEADERS)
            return response

        return Route(f"{PREFIX}{pattern}", answer)

    app.router.routes[:0] = [
        route("", lambda root, request: RedirectResponse(f"{PREFIX}/")),
        route("/", _runs),
        route(f"/{COMPARE_PAGE}", _ticked),
        route(f"/{RUNS.name}/{{name}}/reports/{{branch}}/{{file}}", _report),
        route(f"/{SWEEPS.name}/{{name}}/{SWEEP_PAGE}", _sweep),
        route("/{rest:path}", lambda root, request: _refusal("There is no such page.")),
    ]


def _runs(root: Path, request: Request) -> Response:
    return HTMLResponse(runs_page(root, PREFIX, is_served=True))


def _ticked(root: Path, request: Request) -> Response:
    sides = []
    for kind, name in request.query_params.multi_items():
        if kind == "run":
            sides.append(Side("run", name))
        elif kind == "group":
            sides.append(Side("group", name))
    return HTMLResponse(ticked_page(root, PREFIX, sides))


def _report(root: Path, request: Request) -> Response:
    reports = _kept(root / RUNS, request.path_params["name"], RUN_FILE) / "reports"
    file = request.path_params["file"]
    if file not in _REPORT_FILES:
        raise KilnlineError("There is no such page.")
    return FileResponse(_kept(reports, request.path_params["branch"], file) / file)


def _sweep(root: Path, request: Request) -> Response:
    folder = _kept(root / SWEEPS, request.path_params["name"], SWEEP_FILE)
    if (folder / SWEEP_PAGE).is_file():
        return FileResponse(folder / SWEEP_PAGE)
    # The sweep is still running, or was stopped before it wrote its page.
    return HTMLResponse(sweep_page(root, rank(root, read_sweep(folder / SWEEP_FILE)), PREFIX))


def _kept(parent: Path, name: str, file: str) -> Path:
    """Return `parent / name` if it holds `file`. A route lets no slash into a name."""
    if name.startswith(".") or not os.path.isfile(parent / name / file):
        raise KilnlineError(_GONE)
    return parent / name


def _refusal(reason: str) -> Response:
    links = [Link("All runs", f"{PREFIX}/")]
    page = comparison_page("Nothing to show", [], "runs", answers=[reason], links=links)
    return HTMLResponse(page, 404)
