"""An environment class as OpenEnv's messages, apart from any transport."""

import json
import random
from typing import Any

from kilnline.branches.agent.audit.cases import InvalidAction
from kilnline.branches.agent.connections import STATE, Connection, Message, reset, step
from kilnline.branches.agent.environment import TRAINING_SEEDS
from kilnline.core.errors import KilnlineError


class Refusal(KilnlineError):
    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code

    def reply(self) -> Message:
        return {"type": "error", "data": {"message": str(self), "code": self.code}}


def read_object(text: str | bytes) -> Message:
    try:
        message = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Refusal("INVALID_JSON", f"not JSON: {error}") from None
    if not isinstance(message, dict):
        raise Refusal("VALIDATION_ERROR", "send a JSON object")
    return message


class Session:
    """One client's environment."""

    def __init__(self, game: Connection) -> None:
        self._game = game
        self._is_open = False
        self._episode_id: str | None = None
        self._steps = 0

    def reply(self, text: str | bytes) -> Message | None:
        """Answer a WebSocket message. Return None when the client says to close."""
        try:
            message = read_object(text)
            match message.get("type"):
                case "reset":
                    return {"type": "observation", "data": self.reset(message.get("data", {}))}
                case "step":
                    return {"type": "observation", "data": self.step(message.get("data"))}
                case "state":
                    return {"type": "state", "data": self.state()}
                case "close":
                    return None
            raise Refusal("UNKNOWN_TYPE", "type is one of reset, step, state, close")
        except Refusal as refusal:
            return refusal.reply()

    def reset(self, options: Any) -> Message:
        if not isinstance(options, dict):
            raise Refusal("VALIDATION_ERROR", "the data of a reset is an object")
        seed = options.get("seed")
        name = options.get("episode_id")
        if seed is None:
            seed = random.choice(TRAINING_SEEDS)
        if type(seed) is not int or seed < 0:
            raise Refusal("VALIDATION_ERROR", "seed is a whole number, 0 or more")
        if name is not None and not (isinstance(name, str) and len(name) <= 255):
            raise Refusal("VALIDATION_ERROR", "episode_id is a string of up to 255 characters")
        start = self._ask(reset(seed))
        self._is_open = not start.get("done")
        self._steps = 0
        self._episode_id = f"seed-{seed}" if name is None else name
        return start

    def step(self, fields: Any) -> Message:
        if not isinstance(fields, dict):
            raise Refusal("VALIDATION_ERROR", "an action is an object")
        if not self._is_open:
            raise Refusal("EXECUTION_ERROR", "no episode is open; reset first")
        # Every OpenEnv action may carry metadata.
        action = {key: value for key, value in fields.items() if key != "metadata"}
        reply = self._ask(step(action))
        self._is_open = not reply.get("done")
        self._steps = self._steps + 1
        return reply

    def state(self) -> Message:
        return {"episode_id": self._episode_id, "step_count": self._steps} | self._ask(STATE)

    def _ask(self, request: Message) -> Message:
        try:
            return self._game.exchange([request])[0]
        except InvalidAction as error:
            raise Refusal("VALIDATION_ERROR", str(error)) from None
        except KilnlineError as error:  # from a class of the project
            raise Refusal("EXECUTION_ERROR", str(error)) from None
