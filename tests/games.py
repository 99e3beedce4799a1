"""Small text environments. A test's project gets a copy of this file as its plug-in."""

import random

BRIEF = (
    *("branches=[agent]", "runtime.progress=false", "runtime.device=cpu"),
    "agent.data={task: text, held_out_cases: 12, warm_cases: 30}",
    "agent.model={hidden: 16, mlp: 32}",
    "agent.train={steps: 3, batch_size: 4, samples: 4, warm_steps: 3, validation_cases: 3}",
    "agent.evaluate={unconstrained_cases: 2}",
)


def text_of(game, **task):
    from kilnline.branches.agent.connections import Connections
    from kilnline.branches.agent.data.store import Task
    from kilnline.branches.agent.text.environment import TextEnvironment
    from kilnline.config.runtime import Runtime

    task = Task("builtin", **{"task": "text", "max_turns": 5} | task)
    return TextEnvironment(Connections("builtin", game, Runtime()), task)


def reply(observation, reward=None, done=False):
    return {"observation": observation, "reward": reward, "done": done}


class Recall:
    colours = ("red", "green", "blue", "yellow")

    def reset(self, seed):
        self.colour, self.turn = random.Random(seed).choice(self.colours), 0
        return reply({"prompt": f"Remember {self.colour}. Ready?", "legal_actions": ["yes", "no"]})

    def step(self, action):
        self.turn += 1
        if self.turn == 1:
            return reply({"prompt": "Which colour?", "legal_actions": list(self.colours)}, 0)
        return reply({}, float(action["message"] == self.colour), True)


class Sum:
    """Observations without a prompt, actions that are numbers, and one small reward for both."""

    def reset(self, seed):
        rng = random.Random(seed)
        self.first, self.second, self.said = rng.randrange(3), rng.randrange(2), []
        return reply({"digit": self.first, "legal_actions": ["even", "odd"]})

    def step(self, action):
        self.said.append(action["message"])
        if len(self.said) == 1:
            return reply({"add": self.second, "legal_actions": [0, 1, 2, 3]})
        right = [("even", "odd")[self.first % 2], self.first + self.second]
        return reply({}, 0.01 * (self.said == right), True)


class Echo:
    """No legal actions: two turns of free text, rewarded by its length."""

    def reset(self, seed):
        self.turn = 0
        return reply({"prompt": f"Say something about {seed % 3}."})

    def step(self, action):
        self.turn += 1
        return reply({"prompt": action["message"]}, len(action["message"]) / 10, self.turn == 2)


class Unseeded(Recall):
    rng = random.Random(0)

    def reset(self, seed):
        return super().reset(self.rng.random())


class Tied(Recall):
    def step(self, action):
        return super().step(action) | {"reward": 1}
