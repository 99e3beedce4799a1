"""The builtin text environment: a small game of three turns that needs memory."""

from random import Random

from kilnline.branches.agent.connections import Message

_ROOMS = ["attic", "cellar", "garden", "kitchen"]
_COLOURS = ["blue", "green", "red", "white"]


class Treasure:
    """A note names a room and a colour. Go to that room, look around, and open that box.

    Each of the first two steps earns 0.25 and the treasure 0.5. A wrong step ends the game.
    """

    def reset(self, seed: int) -> Message:
        rng = Random(seed)
        room = rng.choice(_ROOMS)
        colour = rng.choice(_COLOURS)
        self._turns = [
            (f"A note says: the {colour} box in the {room}. Where do you go?", _ROOMS, room, 0.25),
            ("It is dark here. What do you do?", ["light a lamp", "wait"], "light a lamp", 0.25),
            ("You see four boxes. Which do you open?", _COLOURS, colour, 0.5),
        ]
        return self._asking(None)

    def step(self, action: Message) -> Message:
        *_, right, reward = self._turns.pop(0)
        if action.get("message") != right:
            return {"observation": {"prompt": "You find nothing."}, "reward": 0.0, "done": True}
        if not self._turns:
            return {"observation": {"prompt": "Treasure!"}, "reward": reward, "done": True}
        return self._asking(reward)

    def _asking(self, reward: float | None) -> Message:
        prompt, legal, *_ = self._turns[0]
        observation = {"prompt": prompt, "legal_actions": legal}
        return {"observation": observation, "reward": reward, "done": False}
