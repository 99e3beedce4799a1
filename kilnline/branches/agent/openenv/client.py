"""A connection to an OpenEnv server, over its WebSocket."""

import json
import os
from contextlib import ExitStack
from http import HTTPStatus
from typing import Any
from urllib.parse import urlsplit

import httpx
from websockets.exceptions import InvalidStatus, WebSocketException
from websockets.sync.client import ClientConnection, connect

from kilnline.branches.agent.actions import ActionForm
from kilnline.branches.agent.connections import Message, Script, reset
from kilnline.branches.agent.openenv.schema import form_from
from kilnline.branches.agent.replies import NotJson, as_json
from kilnline.core.errors import KilnlineError, Wording
from kilnline.core.retries import Failure, with_retries

AUTHORIZATION_VARIABLE = "KILNLINE_OPENENV_AUTHORIZATION"
MAX_REPLY_BYTES = 2**20
_LONGEST_QUOTE = 1000  # characters
_NETWORK_ERRORS = (OSError, EOFError, WebSocketException)
_PASSING_ERRORS = ("CAPACITY_REACHED", "FACTORY_ERROR", "SESSION_ERROR")
_PASSING_STATUSES = (408, 429, 502, 503, 504)
_LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")
_RETRY_FIX = Wording(
    "Check the URL, that the server runs (`kilnline env-server`) and runtime.server_seconds, then "
    "run again to resume."
)


class RemoteConnection:
    """After a fault, a script that begins with a reset is simply sent again."""

    def __init__(self, url: str, timeout_seconds: float) -> None:
        self._source = url
        self._is_loopback = urlsplit(url).hostname in _LOOPBACK_NAMES  # which no proxy can reach
        self._timeout = timeout_seconds
        self._socket: ClientConnection | None = None
        self._open = ExitStack()

    def close(self) -> None:
        self._open.close()
        self._socket = None

    def is_available(self) -> bool:
        """Try a reset, since a full server says so only in its first reply."""
        try:
            self._send_all([reset(0)])
        except _NETWORK_ERRORS:
            self.close()
        return self._socket is not None

    def exchange(self, script: Script) -> list[Message]:
        def send() -> list[Message]:
            try:
                return self._send_all(script)
            except Exception as error:
                self.close()  # replies may still be on their way
                if isinstance(error, InvalidStatus) and _is_lasting(error.response.status_code):
                    raise self._error(_refusal(error.response.status_code)) from None
                raise

        def failure(error: Exception) -> Failure | None:
            is_late = isinstance(error, TimeoutError)
            reason = Wording(f"no answer in {self._timeout:g} s") if is_late else _short(error)
            is_lost = script[0]["type"] != "reset"  # the episode ended with its connection
            return Failure(reason, is_lost) if isinstance(error, _NETWORK_ERRORS) else None

        return with_retries(send, failure, f"agent.source: {self._source}", _RETRY_FIX)

    def action_form(self, field: str) -> ActionForm:
        """Read the form from `GET /schema`. A server need not have that route."""

        def get() -> httpx.Response:
            response = httpx.get(
                self._address("http", "/schema"),
                headers=_headers(),
                timeout=self._timeout,
                trust_env=not self._is_loopback,
            )
            if response.status_code in _PASSING_STATUSES:
                response.raise_for_status()
            return response

        def failure(error: Exception) -> Failure | None:
            return Failure(_short(error)) if isinstance(error, httpx.HTTPError) else None

        response = with_retries(get, failure, f"agent.source: {self._source}: /schema", _RETRY_FIX)
        try:
            schema = as_json(response.json())["action"]
        except (ValueError, KeyError, TypeError, RecursionError):
            schema = None
        return form_from(schema, field)

    def _send_all(self, requests: Script) -> list[Message]:
        """Replies come in order, so the requests need not wait for them one by one."""
        if self._socket is None:
            self._socket = self._open.enter_context(self._connect())
        try:
            for request in requests:
                self._socket.send(json.dumps(request))
        except WebSocketException:
            pass  # a server that hangs up may have said why, and `recv` raises after that
        replies = []
        for _ in requests:
            text = self._socket.recv(self._timeout)
            replies.append(self._data(text))
        return replies

    def _connect(self) -> Any:
        return connect(
            self._address("ws", "/ws"),
            additional_headers=_headers(),
            proxy=None if self._is_loopback else True,
            compression=None,
            open_timeout=self._timeout,
            close_timeout=min(self._timeout, 1),
            max_size=MAX_REPLY_BYTES,
            max_queue=None,  # room for every reply of a script
        )

    def _address(self, scheme: str, route: str) -> str:
        """Return a route's URL. `scheme` is http or ws, and is made secure if the source's is."""
        url = urlsplit(self._source)
        if url.scheme in ("https", "wss"):
            scheme += "s"
        path = url.path.rstrip("/").removesuffix("/ws") + route
        return url._replace(scheme=scheme, path=path).geturl()

    def _data(self, text: str | bytes) -> Message:
        try:
            reply = json.loads(text)
        except (ValueError, RecursionError):
            reply = None
        if not isinstance(reply, dict) or not isinstance(reply.get("data"), dict):
            raise self._error(f"{_short(text)} is no OpenEnv reply. Check the URL")
        data = reply["data"]
        if reply.get("type") == "error":
            said = f"the server said {_short(data.get('code'))}: {_short(data.get('message'))}"
            if data.get("errors"):  # a validation error's message names no field, but these do
                said += f" {_short(json.dumps(data['errors']))}"
            if data.get("code") in _PASSING_ERRORS:
                raise ConnectionError(said)
            raise self._error(f"{said}. Check agent.data.task and agent.data.action_field")
        try:
            return as_json(data)  # Python's parser lets NaN and half surrogates through
        except NotJson as error:
            raise self._error(f"in a reply, {_short(error)}. Correct the server") from None

    def _error(self, problem: str) -> KilnlineError:
        return KilnlineError(f"agent.source: {self._source}: {problem}.")


def _authorization() -> str:
    return os.environ.get(AUTHORIZATION_VARIABLE, "").strip()


def _headers() -> dict[str, str]:
    authorization = _authorization()
    if not (authorization.isascii() and authorization.isprintable()):  # a library would quote it
        raise KilnlineError(
            f"{AUTHORIZATION_VARIABLE} holds a character that no header can. Set it to one line, "
            "such as `Bearer TOKEN`."
        )
    return {"Authorization": authorization} if authorization else {}


def _is_lasting(status: int) -> bool:
    """Whether a server that refuses a WebSocket with this status would do so again."""
    return status < HTTPStatus.INTERNAL_SERVER_ERROR and status not in _PASSING_STATUSES


def _refusal(status: int) -> Wording:
    """Explain a refused WebSocket. FastAPI says 403 for a missing route, so it may be either."""
    login = f"set {AUTHORIZATION_VARIABLE} to its Authorization header, such as `Bearer TOKEN`"
    if _authorization():
        login = f"check {AUTHORIZATION_VARIABLE}, which was sent as the Authorization header"
    if status == HTTPStatus.UNAUTHORIZED:
        return f"the server is private (HTTP 401), so {login}"
    return (
        f"the server refused a WebSocket at /ws (HTTP {status}). Episodes need /ws, since "
        "OpenEnv's HTTP routes keep no state. Check the URL, or serve the environment with a "
        f"current `openenv` package. If the server is private, {login}"
    )


def _short(value: object) -> str:
    """Make a stranger's text safe to print. A long one keeps its end, where a cause often is."""
    text = str(value)
    secret = _authorization().rpartition(" ")[2]
    if secret:  # a server may quote it back
        text = text.replace(secret, "[hidden]")
    if len(text) > _LONGEST_QUOTE:
        half = _LONGEST_QUOTE // 2
        text = f"{text[:half]} ... {text[-half:]}"
    return "".join(character if character.isprintable() else " " for character in text)
