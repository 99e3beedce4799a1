"""A Prefect server for one project, on loopback, that ends with the process that started it."""

import os
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from flows.access import CLIENT_SECRET_VARIABLE, SERVER_SECRET_VARIABLE, Guard, Secret
from flows.busy import RetryWhenBusy
from flows.pages import SERVED_VARIABLE, add_pages
from kilnline.core.advice import address_the_form
from kilnline.core.errors import KilnlineError
from kilnline.core.locations import STATE
from kilnline.core.processes import exit_with_parent

_HOST = "127.0.0.1"
_USUAL_PORT = 4200
_START_SECONDS = 300
_STOP_SECONDS = 10


@dataclass(frozen=True)
class LocalServer:
    link: str  # signs a browser in, and opens the UI
    runs_link: str  # signs it in too, and opens the page of runs
    secret_file: Path  # for clients in other shells


def named_server() -> str:
    """The API's address in Prefect's settings: a variable, a profile or prefect.toml."""
    if "PREFECT_API_URL" in os.environ:
        return os.environ["PREFECT_API_URL"]
    # In another process, since Prefect reads its settings once and a local server changes them.
    script = "import prefect.settings as s; print(s.get_current_settings().api.url or '')"
    asked = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    if asked.returncode:
        raise KilnlineError("Prefect cannot read its settings. `prefect config view` says why.")
    return asked.stdout.strip()


@contextmanager
def local_server(root: Path, port: int | None) -> Iterator[LocalServer]:
    """Start it and point this process at it. Prefect must not have been imported yet."""
    home = root / STATE / "prefect"
    home.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(home / "serving.lock").acquire(timeout=0)
    except Timeout:
        raise KilnlineError(
            "`kilnline serve` already runs in this project. Stop it first."
        ) from None
    # The server is handed this socket, so that nobody can take the port while it starts.
    with held, (home / "server.log").open("w") as log, _listen(port) as listener:
        address = f"http://{_HOST}:{listener.getsockname()[1]}"
        secret_file = home / "secret"
        secret = Secret.create(secret_file)
        os.environ |= {
            "PREFECT_HOME": str(home),
            "PREFECT_API_URL": f"{address}/api",
            CLIENT_SECRET_VARIABLE: secret.password,
            SERVED_VARIABLE: "1",
            "NO_PROXY": ",".join(filter(None, [os.environ.get("NO_PROXY"), _HOST])),
        }
        if "no_proxy" in os.environ:
            os.environ["no_proxy"] += f",{_HOST}"
        defaults = {
            "PREFECT_SERVER_UI_API_URL": "/api",
            "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(home / "ui"),  # not in the installed package
            "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
            # By default, a schedule that was switched on shows no upcoming run for a minute.
            "PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS": "5",
        }
        server = subprocess.Popen(
            [sys.executable, "-m", __name__, str(root), str(listener.fileno())],
            env=defaults | os.environ | {SERVER_SECRET_VARIABLE: secret.password},
            pass_fds=[listener.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,  # so that it outlasts Ctrl-C, and hears how the runs ended
        )
        try:
            listener.close()  # so that clients are refused, not kept waiting, if the server dies
            _wait_until_up(server, address, home / "server.log")
            yield LocalServer(secret.link(address), secret.runs_link(address), secret_file)
        finally:
            server.terminate()
            with suppress(subprocess.TimeoutExpired):
                server.wait(_STOP_SECONDS)
            server.kill()


def _listen(chosen: int | None) -> socket.socket:
    for port in (_USUAL_PORT, 0) if chosen is None else (chosen,):
        with suppress(OSError, OverflowError):
            return socket.create_server((_HOST, port))
    raise KilnlineError(f"port {chosen} is in use or not allowed. Give another with --port.")


def _wait_until_up(server: subprocess.Popen[bytes], address: str, log: Path) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), urllib.request.urlopen(f"{address}/api/health", timeout=5):
            return
        time.sleep(0.2)
    raise KilnlineError(f"the Prefect server did not start. See {log}.")


def _serve(root: Path, listener: socket.socket) -> None:
    """What `prefect server start` does, and the project's pages, behind a guard."""
    import uvicorn
    from prefect.server.api.server import create_app

    address_the_form()
    app = create_app(final=True)
    add_pages(app, root)
    secret = Secret(os.environ[SERVER_SECRET_VARIABLE])
    guarded = Guard(RetryWhenBusy(app), secret, listener.getsockname()[1])
    # With proxy headers, a request could claim to come from another connection.
    config = uvicorn.Config(guarded, log_level="warning", proxy_headers=False)
    uvicorn.Server(config).run([listener])


if __name__ == "__main__":
    exit_with_parent()
    _serve(Path(sys.argv[1]), socket.socket(fileno=int(sys.argv[2])))
