"""OpenEnv's messages, exchanged with a class in this process or with a server."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Protocol

from kilnline.branches.agent.actions import ActionForm
from kilnline.branches.agent.data.settings import CLIENT
from kilnline.branches.agent.replies import NotJson, as_json
from kilnline.config.runtime import Runtime
from kilnline.core.errors import KilnlineError
from kilnline.core.plugins import Plugin, is_plugin, load_plugin, pointing_into_plugins

Message = dict[str, Any]
Script = list[Message]  # requests that one connection must get in a row
STATE: Message = {"type": "state"}


def reset(seed: int) -> Message:
    return {"type": "reset", "data": {"seed": seed}}


def step(action: Message) -> Message:
    return {"type": "step", "data": action}


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < 1e30


class Connection(Protocol):
    """A line to one environment of its own."""

    def exchange(self, script: Script) -> list[Message]:
        """Send the requests in order, and return the data of each one's reply."""

    def action_form(self, field: str) -> ActionForm:
        """Return the form of the actions. Unless the environment says, their text is in `field`."""

    def is_available(self) -> bool: ...

    def close(self) -> None: ...


class LocalConnection:
    """To an object whose `reset`, `step` and `state` take and return the messages' data."""

    def __init__(self, kind: Callable[[], Any]) -> None:
        self._game = kind()

    def exchange(self, script: Script) -> list[Message]:
        return list(map(self._reply, script))

    def action_form(self, field: str) -> ActionForm:
        return ActionForm(field)

    def is_available(self) -> bool:
        return True

    def close(self) -> None:
        pass

    def _reply(self, request: Message) -> Message:
        if request["type"] == "reset":
            return self._game.reset(request["data"]["seed"])
        if request["type"] == "step":
            return self._game.step(request["data"])
        return self._game.state() if hasattr(self._game, "state") else {}


class PluginConnection(LocalConnection):
    """To a class of the project, which may get anything wrong."""

    def __init__(self, plugin: Plugin) -> None:
        super().__init__(plugin)
        self._plugin = plugin
        for method in ("reset", "step"):
            if not callable(getattr(self._game, method, None)):
                raise plugin.error(f"has no method `{method}`. An environment needs it.")

    def _reply(self, request: Message) -> Message:
        method = request["type"]
        with pointing_into_plugins():
            reply: Any = super()._reply(request)
        if not isinstance(reply, Mapping):
            keys = "" if method == "state" else " with `observation`, `reward` and `done`"
            raise self._plugin.error(
                f"returned {type(reply).__name__} from `{method}`. Return a dict{keys}."
            )
        try:
            return as_json(reply)  # a copy, since the class may reuse its own
        except NotJson as error:
            raise self._plugin.error(
                f"returned a dict from `{method}`, but {error}. Give only text, finite numbers, "
                "booleans, None, and lists, arrays or dicts of those."
            ) from None


def local_games(name: str | None, builtin: Callable[[], Any], key: str) -> Callable[[], Connection]:
    """Return what connects to a new environment in this process: plug-in `name`, or `builtin`."""
    if name is not None:
        return partial(PluginConnection, load_plugin(name, key))
    return partial(LocalConnection, builtin)


class Connections:
    """Up to `runtime.server_connections` connections to one source."""

    def __init__(self, source: str, builtin: Callable[[], Any], runtime: Runtime) -> None:
        self.source = source
        self._untried = runtime.server_connections - 1
        self._is_remote = "://" in source
        self._connect = local_games(source if is_plugin(source) else None, builtin, "agent.source")
        if self._is_remote:
            remote = importlib.import_module(CLIENT).RemoteConnection
            self._connect = partial(remote, source, runtime.server_seconds)
        # A training process keeps to one until the others have theirs, which a server may lack.
        self.is_sparing = False
        self._is_closing = False
        self._open = [self._connect()]
        self._threads = ThreadPoolExecutor(runtime.server_connections)

    def count(self) -> int:
        """Open as many connections as the server allows, and return their number."""
        if self.is_sparing:
            return 1
        if self._untried:
            self._open[0].exchange([reset(0)])  # so that the first one holds its place
        for _ in range(self._untried):
            extra = self._connect()
            is_accepted = extra.is_available()
            if not is_accepted:
                break
            self._open.append(extra)
        self._untried = 0
        return len(self._open)

    def exchange(
        self, scripts: Sequence[Script], slots: Sequence[int] | None = None
    ) -> list[list[Message]]:
        """Return each script's replies. `slots` names the connection that each must use."""
        if slots is None:
            count = self.count() if self._is_remote and len(scripts) > 1 else 1
            slots = [at % count for at in range(len(scripts))]
        replies: list[list[Message]] = [[] for _ in scripts]

        def send(slot: int) -> None:
            for at, script in enumerate(scripts):
                if slots[at] == slot and not self._is_closing:
                    replies[at] = self._open[slot].exchange(script)

        used = sorted(set(slots))
        if self._is_remote and len(used) > 1:
            list(self._threads.map(send, used))  # waits for all, and raises the first error
        else:
            for slot in used:
                send(slot)
        return replies

    def action_form(self, field: str) -> ActionForm:
        return self._open[0].action_form(field)

    def error(self, problem: str) -> KilnlineError:
        return KilnlineError(f"agent.source: {self.source}: {problem}.")

    def close(self) -> None:
        self._is_closing = True
        self._threads.shutdown(cancel_futures=True)
        for connection in self._open:
            connection.close()
