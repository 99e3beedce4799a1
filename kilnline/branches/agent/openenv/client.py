"""A connection to an OpenEnv server, over its WebSocket."""

import json
from contextlib import ExitStack
from typing import Any
from urllib.parse import urlsplit

from websockets.exceptions import WebSocketException
from websockets.sync.client import ClientConnection, connect

from kilnline.branches.agent.connections import Message, Script, reset
from kilnline.branches.agent.replies import NotJson, as_json
from kilnline.core.errors import KilnlineError, Wording
from kilnline.core.retries import Failure, with_retries

MAX_REPLY_BYTES = 2**20
_LONGEST_QUOTE = 1000  # characters
_NETWORK_ERRORS = (OSError, EOFError, WebSocketException)
_PASSING_ERRORS = ("CAPACITY_REACHED", "FACTORY_ERROR", "SESSION_ERROR")


class RemoteConnection:
    """After a fault, a script that begins with a reset is simply sent again."""

    def __init__(self, url: str, timeout_seconds: float) -> None:
        self._source = url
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
            except Exception:
                self.close()  # replies may still be on their way
                raise

        def failure(error: Exception) -> Failure | None:
            is_late = isinstance(error, TimeoutError)
            reason = Wording(f"no answer in {self._timeout:g} s") if is_late else _short(error)
            is_lost = script[0]["type"] != "reset"  # the episode ended with its connection
            return Failure(reason, is_lost) if isinstance(error, _NETWORK_ERRORS) else None

        fix = Wording(
            "Check the URL, that the server runs (`kilnline env-server`) and "
            "runtime.server_seconds, then run again to resume."
        )
        return with_retries(send, failure, f"agent.source: {self._source}", fix)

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
        url = urlsplit(self._source)
        path = url.path.rstrip("/").removesuffix("/ws") + "/ws"
        return connect(
            url._replace(scheme=url.scheme.replace("http", "ws"), path=path).geturl(),
            proxy=None if url.hostname in ("localhost", "127.0.0.1", "::1") else True,
            compression=None,
            open_timeout=self._timeout,
            close_timeout=min(self._timeout, 1),
            max_size=MAX_REPLY_BYTES,
            max_queue=None,  # room for every reply of a script
        )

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


def _short(value: object) -> str:
    """Make a stranger's text safe to print. A long one keeps its end, where a cause often is."""
    text = str(value)
    if len(text) > _LONGEST_QUOTE:
        half = _LONGEST_QUOTE // 2
        text = f"{text[:half]} ... {text[-half:]}"
    return "".join(character if character.isprintable() else " " for character in text)
