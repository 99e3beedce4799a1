"""Puts reports on the local server, since a browser follows no link from the UI to a file."""

import os
from pathlib import Path
from typing import Any

from kilnline.core.locations import STATE, origin

SERVED_VARIABLE = "KILNLINE_SERVED_PAGES"  # tells a flow that its server has them
PREFIX = "/kilnline"
_PAGES = ("runs/{name}/reports/{branch}/index.html", "runs/{name}/reports/{branch}/loss.svg")
_SWEEP_PAGE = "sweeps/{name}/index.html"


def address_of(page: Path) -> str | None:
    """Return a page's local address. It names no host, so it works through tunnels."""
    inside = page.relative_to(origin() / STATE).as_posix()
    return f"{PREFIX}/{inside}" if os.environ.get(SERVED_VARIABLE) else None


def add_pages(app: Any, root: Path) -> None:
    """Serve these pages, and nothing else of the project, ahead of the UI's catch-all route."""
    from starlette.responses import FileResponse, PlainTextResponse
    from starlette.routing import Route

    def route(pattern: str) -> Route:
        def answer(request: Any) -> Any:
            file = root / STATE / pattern.format(**request.path_params)
            if ".." in request.path_params.values() or not os.path.isfile(file):
                return PlainTextResponse("This page was deleted or renamed with its run.", 404)
            return FileResponse(file, headers={"Cache-Control": "no-cache"})  # names are reused

        return Route(f"{PREFIX}/{pattern}", answer)

    app.router.routes[:0] = map(route, (*_PAGES, _SWEEP_PAGE))
