"""An environment class over OpenEnv's HTTP and WebSocket."""

import asyncio
from collections.abc import Awaitable, Callable

from aiohttp import WSCloseCode, WSMsgType, web
from aiohttp.typedefs import Handler

from kilnline.branches.agent.connections import Connection, Message
from kilnline.branches.agent.openenv.protocol import Refusal, Session, read_object
from kilnline.core.errors import KilnlineError
from kilnline.core.loopback import is_from_another_user, is_from_foreign_page, is_loopback_host

MAX_MESSAGE_BYTES = 2**16
MAX_CONNECTIONS = 64
_SOCKETS = web.AppKey("sockets", set[web.WebSocketResponse])
_GAMES = web.AppKey[Callable[[], Connection]]("games")


def build_app(new_game: Callable[[], Connection], *, is_local: bool) -> web.Application:
    guards = [_refuse_pages, _refuse_strangers] if is_local else [_refuse_pages]
    app = web.Application(client_max_size=MAX_MESSAGE_BYTES, middlewares=guards)
    app[_SOCKETS] = set()
    app[_GAMES] = new_game
    app.router.add_get("/health", _route(lambda _: {"status": "healthy"}))
    app.router.add_get("/state", _route(lambda _: Session(new_game()).state()))
    app.router.add_post("/reset", _route(lambda body: Session(new_game()).reset(body)))
    app.router.add_post("/step", _route(lambda body: _lone_step(Session(new_game()), body)))
    app.router.add_get("/ws", _converse)
    app.on_shutdown.append(_hang_up)
    return app


async def serve(
    new_game: Callable[[], Connection], host: str, port: int, on_ready: Callable[[str], object]
) -> None:
    """Run until cancelled. `on_ready` gets the URL, which for port 0 names a free port."""
    url_host = f"[{host}]" if ":" in host else host
    app = build_app(new_game, is_local=is_loopback_host(url_host))
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port).start()
        except (OSError, OverflowError, UnicodeError) as error:
            raise KilnlineError(
                f"cannot listen on {host}, port {port} ({error}). Choose another --port or --host."
            ) from None
        on_ready(f"http://{url_host}:{runner.addresses[0][1]}")
        await asyncio.Event().wait()
    finally:
        await runner.cleanup()


@web.middleware
async def _refuse_pages(request: web.Request, handler: Handler) -> web.StreamResponse:
    if is_from_foreign_page(request.headers):
        raise web.HTTPForbidden(text="This server does not answer web pages.")
    return await handler(request)


@web.middleware
async def _refuse_strangers(request: web.Request, handler: Handler) -> web.StreamResponse:
    """OpenEnv has no login, so a server on loopback goes by the connection's owner."""
    if not is_loopback_host(request.headers.get("host", "")):
        raise web.HTTPForbidden(text="This server answers only as 127.0.0.1 or localhost.")
    client = request.get_extra_info("peername")  # None once the client has left
    server = request.get_extra_info("sockname")
    if client is None or is_from_another_user(client[1], server[1]):
        raise web.HTTPForbidden(text="This server answers only the user who started it.")
    return await handler(request)


def _route(
    answer: Callable[[Message], Message],
) -> Callable[[web.Request], Awaitable[web.Response]]:
    async def handle(request: web.Request) -> web.Response:
        try:
            content = await request.read()
            return web.json_response(answer(read_object(content or b"{}")))
        except Refusal as refusal:
            return web.json_response({"detail": str(refusal)}, status=422)

    return handle


def _lone_step(session: Session, body: Message) -> Message:
    """HTTP keeps no state, so a `seed` beside the action names the case."""
    session.reset({"seed": body.get("seed")})
    return session.step(body.get("action"))


async def _converse(request: web.Request) -> web.WebSocketResponse:
    socket = web.WebSocketResponse(max_msg_size=MAX_MESSAGE_BYTES)
    sockets = request.app[_SOCKETS]
    await socket.prepare(request)
    session = Session(request.app[_GAMES]())
    sockets.add(socket)
    try:
        if len(sockets) > MAX_CONNECTIONS:
            full = Refusal("CAPACITY_REACHED", f"{MAX_CONNECTIONS} clients are connected")
            await socket.send_json(full.reply())
        else:
            async for frame in socket:
                if frame.type == WSMsgType.ERROR:
                    break
                reply = session.reply(frame.data)
                if reply is None:
                    break
                await socket.send_json(reply)
    except ConnectionError:
        pass  # the client left without waiting for its replies
    finally:
        sockets.discard(socket)
    await socket.close()
    return socket


async def _hang_up(app: web.Application) -> None:
    await asyncio.gather(*(socket.close(code=WSCloseCode.GOING_AWAY) for socket in app[_SOCKETS]))
