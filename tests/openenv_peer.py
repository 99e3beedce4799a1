"""Run by an interpreter that has `openenv`: its client visits argv[1], and then it serves."""

import enum
import json
import socket
import sys
import threading
from typing import Literal

import uvicorn
from fastapi import FastAPI
from openenv.core import Action, Environment, GenericEnvClient, Observation, State
from openenv.core.env_server import create_fastapi_app
from pydantic import Field


class Audit(Action):
    target_id: str
    action_type: str
    regulation_citation: str


class Evidence(Observation):
    transactions: list[dict]
    account_metadata: dict
    retrieved_regs: list[str]


class OddAccountsAreBad(Environment):
    number = 0

    def reset(self, seed=None, episode_id=None, **_):
        self.number = seed
        return self._evidence()

    def step(self, action, timeout_s=None, **_):
        is_right = (action.action_type == "FLAG") == bool(self.number % 2)
        return self._evidence(reward=float(is_right), done=True)

    @property
    def state(self):
        return State(current_tier="parity")

    def _evidence(self, **outcome):
        return Evidence(
            transactions=[{"amount": 12.5, "currency": "CHF"}],
            account_metadata={"target_id": f"ACC-{self.number}"},
            retrieved_regs=["Odd-Act-Art-1"],
            **outcome,
        )


class Say(Action):
    message: str


class Asked(Observation):
    prompt: str
    legal_actions: list[str]


class Parity(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=None, episode_id=None, **_):
        self.number, self.turn = seed % 4, 0
        return Asked(prompt=f"Remember {self.number}.", legal_actions=["ok"])

    def step(self, action, timeout_s=None, **_):
        self.turn += 1
        if self.turn == 1:
            return Asked(prompt="Was it even or odd?", legal_actions=["even", "odd"])
        is_right = action.message == ("even", "odd")[self.number % 2]
        return Asked(prompt="", legal_actions=[], reward=float(is_right), done=True)

    @property
    def state(self):
        return State()


class Direction(enum.StrEnum):
    UP = "UP"
    DOWN = "DOWN"


class Move(Action):
    action: Direction


class Jump(Action):
    type: Literal["jump"] = "jump"
    direction: Direction
    distance: int = Field(ge=1, lt=3)
    style: Literal["flip"] | None = None


class Order(Action):
    dish: str = Field(description="what to cook")
    count: int = Field(ge=1)


class News(Observation):
    prompt: str
    messages: list[dict]


class Mirror(Environment):
    """Reports the action that it got in `messages`, as TextArena reports a move."""

    def reset(self, seed=None, episode_id=None, **_):
        return News(prompt="Act.", messages=[])

    def step(self, action, timeout_s=None, **_):
        said = {"sender_id": -1, "content": action.model_dump_json(exclude={"metadata"})}
        return News(prompt="Act.", messages=[said], reward=1.0, done=True)

    @property
    def state(self):
        return State()


def private(app):
    async def guard(scope, receive, send):
        if dict(scope.get("headers", ())).get(b"authorization") == b"Bearer sesame":
            await app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})

    return guard


def more_servers():
    """One app with an environment under each path, and nothing at its root."""
    app = FastAPI()
    for action in (Move, Jump, Order):
        app.mount(f"/{action.__name__}", create_fastapi_app(Mirror, action, News))
    app.mount("/private", private(create_fastapi_app(Mirror, Move, News)))
    return app


if __name__ == "__main__":
    with GenericEnvClient(base_url=sys.argv[1]).sync() as client:
        start = client.reset(seed=7)
        try:
            client.step({"action_type": "SHRUG"})
        except RuntimeError as error:
            refusal = str(error)
        end = client.step(json.loads(sys.argv[2]))
        seen = [start.observation, start.reward, start.done, end.reward, end.done, client.state()]
    apps = (
        create_fastapi_app(OddAccountsAreBad, Audit, Evidence),
        create_fastapi_app(Parity, Say, Asked, max_concurrent_envs=3),
        more_servers(),
    )
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in apps]
    print(json.dumps([seen, refusal, *(one.getsockname()[1] for one in listeners)]), flush=True)
    for app, listener in zip(apps, listeners, strict=True):
        server = uvicorn.Server(uvicorn.Config(app, log_level="critical"))
        threading.Thread(target=server.run, args=[[listener]], daemon=True).start()
    threading.Event().wait()
