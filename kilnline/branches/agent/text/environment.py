"""Any OpenEnv environment as a conversation."""

import re
import reprlib
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from kilnline.branches.agent.actions import MAX_LEGAL_ACTIONS, ActionForm, as_text
from kilnline.branches.agent.connections import Connections, Message, Script, is_number, reset, step
from kilnline.branches.agent.data.store import Task
from kilnline.branches.agent.environment import Environment, Episode, Step
from kilnline.branches.agent.replies import unread_in_reply
from kilnline.core.errors import KilnlineError, Wording

_ENDING_KEYS = ("done", "terminated", "truncated")
_MESSAGE_KEYS = {"content", "sender_id", "role", "category"}  # only `content` is news
_UNREAD_FIX = Wording("to have it read, name the field in the template agent.data.prompt")
_FIELD = re.compile(r"\{([A-Za-z_][\w.]*)\}")


class NotRepeatable(KilnlineError):
    """The same seed and actions gave another episode."""


class TextEnvironment(Environment):
    """A step's `detail` holds its legal actions as the environment listed them, by their text."""

    def __init__(self, connections: Connections, task: Task) -> None:
        self.connections = connections
        self.system = task.system
        self.max_turns = task.max_turns
        self._task = task
        self.is_repeatable = task.repeatable
        self.reward_scale = task.reward_scale

    @cached_property
    def form(self) -> ActionForm:
        """The form of the actions. A server is asked for it only once it has answered a reset."""
        return self.connections.action_form(self._task.action_field)

    def advance(self, episodes: Sequence[Episode]) -> list[Step]:
        scripts = [self._script(episode) for episode in episodes]
        sent = [at for at, script in enumerate(scripts) if script]
        slots = None if self.is_repeatable else [episodes[at].slot for at in sent]
        answered = self.connections.exchange([scripts[at] for at in sent], slots)
        replies = dict(zip(sent, answered, strict=True))
        steps = []
        for at, episode in enumerate(episodes):
            if at in replies:
                steps.append(self._last_step(episode, replies[at]))
            else:  # an illegal action brings the return down to the worst that random play got
                penalty = self._task.lowest_return - episode.total
                steps.append(Step("", (), penalty, True, is_valid=False))
        return steps

    def _script(self, episode: Episode) -> Script:
        """Return the requests that get the episode's next step, or none after an illegal action.

        A repeatable episode is replayed from its reset, so that any connection can serve it.
        """
        script = [reset(episode.seed)]
        for asked, text in zip(episode.steps, episode.actions, strict=True):
            action = self._action(asked, text)
            if action is None:
                return []
            script.append(step(action))
        return script if self.is_repeatable else script[-1:]

    def _action(self, asked: Step, text: str) -> Message | None:
        """Return the action that the policy's text stands for, or None if it is illegal."""
        if not asked.legal:
            return self.form.of_written(text)
        value = asked.detail.get(text, asked.detail.get(text.strip()))
        return None if value is None else self.form.of_listed(value)

    def _last_step(self, episode: Episode, replies: list[Message]) -> Step:
        """Read the last reply, after checking that the replayed ones are as they were."""
        *earlier, last = replies
        pairs = zip(earlier, episode.steps, strict=False)
        if any(self._read(reply, episode.seed) != known for reply, known in pairs):
            raise NotRepeatable(
                f"agent.source: {self.connections.source}: seed {episode.seed} gave another "
                "episode for the same actions. Draw all of the environment's random numbers from "
                "the seed, or set agent.data.repeatable to false."
            )
        step = self._read(last, episode.seed)
        if self.notes is not None and not step.done:
            read = self._fields_read(last["observation"])
            self.notes.update(unread_in_reply(last, read, _UNREAD_FIX))
        return step

    def _fields_read(self, observation: Any) -> list[str] | None:
        """Return the paths that are taken from an observation, or None if it is shown whole."""
        if self._task.prompt:
            return [*_FIELD.findall(self._task.prompt), "legal_actions"]
        return ["prompt", "messages", "legal_actions"] if _has_prompt(observation) else None

    def _read(self, reply: Message, seed: int) -> Step:
        observation = reply.get("observation")
        reward = reply.get("reward")
        done = self._is_done(reply, seed)
        if reward is not None and not is_number(reward):
            raise self._error(seed, f"the reward is {reprlib.repr(reward)}. Give a number or null")
        reward = None if reward is None else float(reward)
        if done:  # no policy reads this observation, so it may be of any shape
            return Step(_default_text(observation) if observation else "", (), reward, True)
        if observation is None:
            raise self._error(seed, "a reply has no `observation`. Give one until `done` is true")
        legal = self._legal_actions(observation, seed)
        text = self._filled(observation, seed) if self._task.prompt else _default_text(observation)
        if legal:
            return Step(text, tuple(legal), reward, False, detail=legal)
        instruction = self.form.instruction()
        if instruction:
            text += f"\n{instruction}"
        return Step(text, (), reward, False, form=self.form)

    def _is_done(self, reply: Message, seed: int) -> bool:
        """Read `done`, or else Gymnasium's `terminated` and `truncated`. They must agree."""
        flags = {key: reply[key] for key in _ENDING_KEYS if reply.get(key) is not None}
        if not flags:
            raise self._error(seed, "a reply has no `done`. Set it to true or false")
        for key, flag in flags.items():
            if flag not in (True, False):
                raise self._error(seed, f"`{key}` is {reprlib.repr(flag)}. Set it to true or false")
        ended_by = [key for key, flag in flags.items() if flag]
        if ended_by and not flags.get("done", True):
            raise self._error(
                seed,
                f"`done` is false but `{ended_by[0]}` is true, so it is unclear whether the "
                "episode ended. Make them agree, or remove one",
            )
        return bool(ended_by)

    def _filled(self, observation: Any, seed: int) -> str:
        def value(field: re.Match[str]) -> str:
            found = observation
            for name in field[1].split("."):
                if not isinstance(found, dict) or name not in found:
                    known = ", ".join(found) if isinstance(found, dict) else ""
                    raise KilnlineError(
                        f"agent.data.prompt: an observation of seed {seed} has no field {name!r}. "
                        f"Use one that it has: {known or 'none'!r:.200}."
                    )
                found = found[name]
            return as_text(found)

        return _FIELD.sub(value, self._task.prompt or "")

    def _legal_actions(self, observation: Any, seed: int) -> dict[str, Any]:
        """Return the actions that the observation or the form lists, by the text for each."""
        listed = observation.get("legal_actions") if isinstance(observation, dict) else None
        if listed is None:
            listed = self.form.choices()
        fix = (
            f"Give a list of up to {MAX_LEGAL_ACTIONS} actions, or leave it out to let the policy "
            "write freely"
        )
        if not isinstance(listed, list):
            raise self._error(seed, f"legal_actions is {reprlib.repr(listed)}. {fix}")
        if len(listed) > MAX_LEGAL_ACTIONS:
            raise self._error(seed, f"legal_actions has {len(listed):,} entries. {fix}")
        if None in listed:
            raise self._error(seed, f"legal_actions[{listed.index(None)}] is null. Remove it")
        by_text: dict[str, Any] = {}
        for action in listed:
            text = as_text(action)
            if by_text.get(text, action) != action:
                raise self._error(
                    seed,
                    f"legal_actions has {reprlib.repr(text)} both as text and as a value, which a "
                    "policy would write alike. Keep one",
                )
            by_text[text] = action
        return by_text

    def _error(self, seed: int, problem: str) -> KilnlineError:
        return self.connections.error(f"on seed {seed}, {problem}")


def _has_prompt(observation: Any) -> bool:
    return isinstance(observation, dict) and observation.get("prompt") is not None


def _default_text(observation: Any) -> str:
    """Return an observation's `prompt` and then its `messages`, or without a prompt, all of it.

    TextArena's games keep their rules in the first and their feedback in the second.
    """
    if not _has_prompt(observation):
        return as_text(observation)
    prompt = as_text(observation["prompt"])
    messages = observation.get("messages") or []
    if not isinstance(messages, list):
        messages = [messages]
    texts = [_message_text(message) for message in messages]
    news = [text for text in texts if text.strip() != prompt.strip()]
    return "\n".join([prompt, *news])


def _message_text(message: Any) -> str:
    is_usual = isinstance(message, dict) and "content" in message and set(message) <= _MESSAGE_KEYS
    return as_text(message["content"] if is_usual else message)
