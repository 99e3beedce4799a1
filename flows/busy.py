"""Repeats a request that the local server refused because its SQLite database was busy.

Prefect answers 503 when another write comes between a transaction's read and its own write, and
rolls it back. Its Python client then asks again. Its UI does not and shows no error, so a click
on a schedule's switch would be lost.
"""

import asyncio

from starlette.types import ASGIApp, Message, Receive, Scope, Send

_BUSY = 503
_PAUSES_SECONDS = (0.05, 0.2, 0.5, 1.0, 2.0)  # before each further try


class RetryWhenBusy:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        received: list[Message] = []
        for pause in _PAUSES_SECONDS:
            is_busy = await self._try(scope, _replaying(received, receive), send)
            if not is_busy:
                return
            await asyncio.sleep(pause)
        await self._app(scope, _replaying(received, receive), send)

    async def _try(self, scope: Scope, receive: Receive, send: Send) -> bool:
        """Pass the request on, and return whether the database was busy. If so, send nothing."""
        is_busy = False

        async def send_unless_busy(message: Message) -> None:
            nonlocal is_busy
            if message["type"] == "http.response.start":
                is_busy = message["status"] == _BUSY
            if not is_busy:
                await send(message)

        try:
            await self._app(dict(scope), receive, send_unless_busy)  # routing edits the scope
        except Exception:
            if not is_busy:  # Starlette raises an error again after it has answered for it
                raise
        return is_busy


def _replaying(received: list[Message], receive: Receive) -> Receive:
    """Return a `receive` that first repeats what earlier tries read, and notes what it reads."""
    unread = list(received)

    async def replay() -> Message:
        if unread:
            return unread.pop(0)
        received.append(await receive())
        return received[-1]

    return replay
