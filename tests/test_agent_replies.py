"""Replies of a project's own environment: numpy's values, unread keys and unclear ones."""

import sys
from collections import Counter

import numpy as np
import pytest

from kilnline.branches.agent.audit.generator import generate
from kilnline.branches.agent.data.settings import DataSettings
from kilnline.branches.agent.data.store import read_episodes
from kilnline.branches.agent.environment import act_at_random, play
from kilnline.branches.agent.sources.ingest import ingest
from kilnline.config.runtime import Runtime
from kilnline.core.errors import KilnlineError
from tests.games import reply, text_of

SCRIPTED = """
import builtins

class Scripted:
    def reset(self, seed):
        return builtins.scripted_replies[0]

    def step(self, action):
        return builtins.scripted_replies[1]
"""
END = reply({}, 1, True)


@pytest.fixture
def ingested(tmp_path, monkeypatch):
    """Ingests 26 episodes of a plug-in that gives these two replies."""
    (tmp_path / "scripted.py").write_text(SCRIPTED)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(start, end=END, task="text", **changes):
        monkeypatch.setattr("builtins.scripted_replies", (start, end), raising=False)
        settings = DataSettings(task=task, held_out_cases=6, warm_cases=20, **changes)
        ingest("scripted:Scripted", settings, Runtime(), tmp_path)
        return read_episodes(tmp_path, "train")[0] if task == "text" else None

    yield run
    sys.modules.pop("scripted", None)


def test_numpys_values_read_as_pythons_do(ingested):
    observation = {
        "board": np.eye(2, dtype=np.int8),
        "seats": {np.int64(3): np.str_("north")},
        "is_late": np.True_,
        "legal_actions": np.array(["up", "down"]),
    }
    start = reply(observation, np.array(0.5), np.False_)
    episode = ingested(start, reply(np.zeros(3), np.float16(0.25), np.True_))
    assert episode.steps[0].text == (
        '{"board": [[1, 0], [0, 1]], "seats": {"3": "north"}, "is_late": true, '
        '"legal_actions": ["up", "down"]}'
    )
    assert (episode.steps[0].legal, episode.total) == (("up", "down"), 0.75)


LONG = {"prompt": "A long story comes first. " * 50}
LOOP = {}
LOOP["self"] = LOOP


@pytest.mark.parametrize(
    ("start", "cause"),
    [
        (reply(LONG, np.float32("nan")), "but reward is nan"),
        (reply(LONG | {"hands": [[1], {2}]}), r"observation\.hands\[1\] has the type set"),
        (
            reply(LONG | {"grid": {(0, 1): "wall"}}),
            r"observation\.grid has a key of the type tuple",
        ),
        (reply(LONG | {"name": "\ud83d"}), r"observation\.name holds half of a surrogate"),
        (reply(LOOP), "contains itself"),
        ((LONG, {}), "returned tuple from `reset`. Return a dict with `observation`"),
        (reply(LONG, done=np.array([False])), r"`done` is \[False\]"),
        (reply(LONG) | {"truncated": True}, "`done` is false but `truncated` is true"),
        (reply({"legal_actions": [*range(40), None]}), r"legal_actions\[40\] is null"),
        (reply({"legal_actions": np.arange(300)}), "has 300 entries"),
        (reply({"legal_actions": [1, "1"]}), "'1' both as text and as a value"),
    ],
    ids=range(11),
)
def test_a_wrong_or_unclear_reply_is_refused_with_its_cause(ingested, start, cause):
    with pytest.raises(KilnlineError, match=cause):
        ingested(start)


def test_gymnasiums_two_flags_end_an_episode(ingested):
    start = {"observation": "Go.", "terminated": False, "truncated": False}
    episode = ingested(start, start | {"reward": 2, "truncated": True})
    assert [step.done for step in episode.steps] == [False, True]


def test_ingest_does_not_judge_a_game_by_random_play(ingested, tmp_path):
    ingested(reply("Say the password."), reply({}, 0, True))
    settings = DataSettings(task="text", held_out_cases=6, warm_cases=20)
    assert ingest("scripted:Scripted", settings, Runtime(), tmp_path) == (
        "6 held-out episodes, 6 of which begin as a training one does; random play earns from 0 "
        "to 0"
    )


def test_unread_text_is_named_once_and_the_advice_works(ingested, capsys):
    observation = {"prompt": "Go.", "clue": "left", "turn": 3, "metadata": {"game": "maze"}}
    ingested(reply(observation), reply({"farewell": "Bye."}, 1, True))
    [line] = capsys.readouterr().err.splitlines()
    assert "'observation.clue'" in line and "agent.data.prompt" in line and line.endswith(": 26")
    assert ingested(reply(observation), prompt="{prompt} {clue}").steps[0].text == "Go. left"
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("start", "template", "keys"),
    [
        (reply({"board": "x", "clue": "left"}), None, []),  # shown whole, as JSON
        (reply({"prompt": "Go.", "messages": ["Cold."]}), None, []),
        (reply("Go.") | {"info": {"hint": "left"}}, None, ["info"]),
        (reply({"me": {"name": "Ada", "goal": "gold"}}), "{me.name}", ["observation.me.goal"]),
    ],
)
def test_only_what_the_policy_is_never_shown_is_unread(start, template, keys):
    class Game:
        def reset(self, seed):
            return start

        def step(self, action):
            return END

    environment = text_of(Game, prompt=template)
    environment.notes = Counter()
    play(environment, act_at_random, [0])
    assert [note.split("'")[1] for note in environment.notes] == keys


def test_an_audit_names_its_unread_text_too(ingested, capsys):
    ingested(reply(generate(0)[0].observation | {"alerts": ["seen before"]}), task="audit")
    [line] = capsys.readouterr().err.splitlines()
    assert "'observation.alerts'" in line and line.endswith(": 26")
