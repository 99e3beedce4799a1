"""Keeps web pages and the machine's other users out of the local server.

Prefect's own authentication guards its API. This adds what Prefect lacks: a check of each
request's host and origin, a guard for our pages, and a link that signs a browser in.
"""

import base64
import hmac
import json
import os
import secrets
from dataclasses import dataclass
from pathlib import Path

from starlette.requests import HTTPConnection
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from flows.pages import PREFIX
from kilnline.core.files import write_text
from kilnline.core.loopback import is_from_another_user, is_from_foreign_page, is_loopback_host

SERVER_SECRET_VARIABLE = "PREFECT_SERVER_API_AUTH_STRING"
CLIENT_SECRET_VARIABLE = "PREFECT_API_AUTH_STRING"
_SIGN_IN = f"{PREFIX}/sign-in"
_RUNS_PAGE = f"{PREFIX}/"
_AFTER_SIGN_IN = {_SIGN_IN: "/", _RUNS_PAGE: _RUNS_PAGE}  # where each link leads, without its key
_UI_STORAGE_KEY = "prefect-password"  # where Prefect's UI keeps what its login form was given
_COOKIE_SECONDS = 365 * 24 * 3600  # or closing the browser would lock the reports, but not the UI


@dataclass(frozen=True)
class Secret:
    """Prefect's password, and two keys that are derived from it and do not reveal it.

    The keys travel where the password must not. A link shows in logs and in a browser's command
    line, and a browser sends a cookie to every port of a host.
    """

    password: str

    @classmethod
    def create(cls, file: Path) -> "Secret":
        """Make a new secret and write it to `file`, unless the user has set Prefect's variable.

        Each start needs its own: while the server is down, another user can take its port and
        hear from an open tab.
        """
        password = os.environ.get(SERVER_SECRET_VARIABLE) or f"kilnline:{secrets.token_hex(24)}"
        file.parent.chmod(0o700)  # which covers the database and the log too
        write_text(file, password)
        file.chmod(0o600)
        return cls(password)

    @property
    def encoded(self) -> str:
        """The password as HTTP's Basic scheme sends it."""
        return base64.b64encode(self.password.encode()).decode()

    def key(self, purpose: str) -> str:
        return hmac.new(self.password.encode(), purpose.encode(), "sha256").hexdigest()[:32]

    def link(self, address: str) -> str:
        """Return the link that signs a browser in and opens Prefect's UI."""
        return f"{address}{_SIGN_IN}?key={self.key('link')}"

    def runs_link(self, address: str) -> str:
        """Return the link that signs a browser in and opens the page of runs."""
        return f"{address}{_RUNS_PAGE}?key={self.key('link')}"


class Guard:
    """Wraps the whole server, so that no route or WebSocket is left out."""

    def __init__(self, app: ASGIApp, secret: Secret, port: int) -> None:
        self._app = app
        self._secret = secret
        self._port = port
        self._cookie = f"kilnline-{port}"  # so that two projects can be served at once

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer: ASGIApp | None = None
        if scope["type"] != "lifespan":
            answer = self._own_answer(HTTPConnection(scope))
        if answer is not None and scope["type"] == "websocket":
            answer = WebSocketClose()  # before the handshake, which makes it a 403
        await (answer or self._app)(scope, receive, send)

    def _own_answer(self, request: HTTPConnection) -> Response | None:
        """Return a refusal or the page that signs in, or None to let the request through."""
        path = request.scope["path"]
        if not is_loopback_host(request.headers.get("host", "")):
            return PlainTextResponse("This server answers only as 127.0.0.1 or localhost.", 403)
        if is_from_foreign_page(request.headers):
            return PlainTextResponse("This server does not answer other sites' pages.", 403)
        key = request.query_params.get("key")
        if path in _AFTER_SIGN_IN and self._admits(request, key, "link"):
            return self._sign_in(_AFTER_SIGN_IN[path])
        if path.startswith(PREFIX) and not self._may_read_pages(request):
            advice = "Open the link that `kilnline serve` printed when it last started."
            return PlainTextResponse(advice, 401)
        return None

    def _may_read_pages(self, request: HTTPConnection) -> bool:
        if _is_same(request.headers.get("authorization"), f"Basic {self._secret.encoded}"):
            return True
        return self._admits(request, request.cookies.get(self._cookie), "pages")

    def _admits(self, request: HTTPConnection, key: str | None, purpose: str) -> bool:
        """Whether the key is right and comes from our own user, so a seen key helps nobody else."""
        if request.client is None or not _is_same(key, self._secret.key(purpose)):
            return False
        return not is_from_another_user(request.client.port, self._port)

    def _sign_in(self, destination: str) -> Response:
        stored = f"{json.dumps(_UI_STORAGE_KEY)}, {json.dumps(self._secret.encoded)}"
        response = HTMLResponse(
            "<!doctype html><title>kilnline</title>"
            f"<script>localStorage.setItem({stored}); "
            f"location.replace({json.dumps(destination)})</script>",
            headers={"Cache-Control": "no-store", "Referrer-Policy": "no-referrer"},
        )
        response.set_cookie(
            self._cookie,
            self._secret.key("pages"),
            max_age=_COOKIE_SECONDS,
            path=PREFIX,
            httponly=True,
            samesite="lax",
        )
        return response


def _is_same(given: str | None, expected: str) -> bool:
    return hmac.compare_digest((given or "").encode(), expected.encode())
