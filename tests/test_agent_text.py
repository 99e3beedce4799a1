import shutil
import sys

import pytest

from kilnline.branches.agent.data.store import read_episodes, read_task
from kilnline.branches.agent.environment import act_at_random, play
from kilnline.core.errors import KilnlineError
from kilnline.core.files import content_hash
from kilnline.scoring.evaluation import read_evaluation
from kilnline.tokens.bpe import load_tokenizer, save_tokenizer, set_options
from kilnline.tokens.chat_template import PLAIN_TEMPLATE
from tests import games
from tests.audit import audit_server
from tests.browser import check_report
from tests.examples import write_examples
from tests.games import BRIEF, Echo, Recall, reply, text_of
from tests.odd_files import STORED
from tests.project import STAGES, Project
from tests.test_agent_pipeline import run_card


@pytest.fixture
def project(tmp_path, monkeypatch):
    """With `games.py` as a plug-in."""
    shutil.copy(games.__file__, tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield Project(tmp_path, *BRIEF[:3], "agent.data.task=text")
    for name in ("games", "guard"):
        sys.modules.pop(name, None)


def saying(*texts):
    return lambda episodes: [[texts[len(one.actions)]] for one in episodes]


def fixed(start, then=None):
    class Game:
        def reset(self, seed):
            return start

        def step(self, action):
            return then or reply({"prompt": action}, 1)

    return Game


@pytest.mark.parametrize(("game", "best"), [("guard:Guard", 1), ("games:Sum", 0.01)])
@pytest.mark.slow
def test_the_smoke_preset_learns_a_game_of_two_turns(project, game, best):
    write_examples(project.root)
    project.set(f"agent.source={game}")
    project.run_here("agent")
    metrics = project.json("reports/agent/metrics.json")
    assert metrics["reward"] == pytest.approx(best) and metrics["turns"] == 2
    for baseline in ("random", "best_constant", "before_reinforce"):
        assert metrics[baseline]["reward"] < 0.5 * best
    assert run_card(project.root / "data/agent/export").strip() in ("knock", "even", "odd")
    if best == 1:
        assert "environment: The guard asks" in check_report(
            project.root / "reports/agent/index.html"
        )


@pytest.mark.slow
def test_a_server_with_many_connections_trains_the_same_policy(project):
    project.set(*BRIEF, "agent.source=games:Recall")
    project.run_here("agent", *STAGES[:5])
    outputs = [project.root / one for one in ("data/agent/model", "reports/agent/metrics.json")]
    expected = list(map(content_hash, outputs))
    with audit_server(game=Recall) as url:
        project.set(f"agent.source={url}")
        project.run_here("agent", *STAGES[:5])
    assert list(map(content_hash, outputs)) == expected


@pytest.mark.slow
def test_an_environment_that_ignores_the_seed_is_played_live(project, capsys):
    project.set(*BRIEF, "agent.source=games:Unseeded")
    project.run_here("agent", *STAGES[:5])
    assert "runs will not repeat exactly" in capsys.readouterr().out
    assert project.json("reports/agent/metrics.json")["turns"] == 2
    project.set("agent.data.repeatable=true")
    with pytest.raises(KilnlineError, match=r"set agent\.data\.repeatable to false"):
        project.run_here("agent", *STAGES[:4])


@pytest.mark.parametrize(("game", "is_tied"), [("Tied", True), ("Echo", False)])
@pytest.mark.slow
def test_a_run_says_when_all_rewards_tie(project, capsys, game, is_tied):
    project.set(*BRIEF, f"agent.source=games:{game}", "agent.train.max_action_tokens=4")
    project.run_here("agent", *STAGES[:5])
    verdict = read_evaluation(project.root / "data/agent/evaluation").verdict
    printed = capsys.readouterr()
    assert "nothing to learn" not in printed.out  # ingest saw only random play
    for text in (printed.err, verdict):
        assert ("nothing to learn from" in text) == is_tied


def test_a_text_export_with_a_chat_template_plays_the_builtin_game(project, capsys):
    export = shutil.copytree(STORED / "text/export", project.root / "chat")
    tokenizer = load_tokenizer(export)
    set_options(tokenizer, chat_template=PLAIN_TEMPLATE)
    save_tokenizer(tokenizer, export)
    project.set(*BRIEF, "agent.model.chat_model=chat", "agent.data.system=Find it.")
    project.run_here("agent")
    card = (project.root / "data/agent/export/README.md").read_text()
    assert "'content': 'Find it.'" in card and "compliance" not in card
    assert "had help" not in card and "random weights" not in card
    assert "entropy 0.5, free_entropy 0\n" in capsys.readouterr().err
    episodes = read_episodes(project.root / "data/agent/dataset", "train")
    assert {len(one.actions) for one in episodes} == {1, 2, 3}


def test_stored_episodes_open():
    dataset = STORED.with_name("0.2") / "episodes"
    task, episodes = read_task(dataset), read_episodes(dataset, "held_out")
    assert (task.task, task.max_turns, len(episodes)) == ("text", 16, 6)
    assert all(len(one.steps) == len(one.actions) + 1 and one.steps[-1].done for one in episodes)


def test_an_episode_keeps_its_turns_and_sums_its_rewards_up_to_the_limit():
    game = fixed(reply({"prompt": "Go."}, 0.5))
    [episode] = play(text_of(game, max_turns=3, action_field="move"), saying(*"abc"), [0])
    assert episode.prompts(None)[-1].turns == ("Go.", "a", '{"move": "a"}', "b", '{"move": "b"}')
    assert (episode.total, episode.steps[-1].done) == (3.5, False)


@pytest.mark.parametrize(
    ("observation", "template", "text"),
    [
        ({"prompt": "Go.", "x": 1}, None, "Go."),
        ({"board": ["é", 1]}, None, '{"board": ["é", 1]}'),
        ("only text", None, "only text"),
        ({"prompt": "Go.", "messages": []}, None, "Go."),
        ({"prompt": "Go.", "messages": "Cold."}, None, "Go.\nCold."),
        ({"prompt": "Go.", "messages": [{"content": "Go.\n"}, "Cold."]}, None, "Go.\nCold."),
        ({"prompt": "Go.", "messages": [{"sender_id": -1, "content": "Hot."}]}, None, "Go.\nHot."),
        ({"prompt": "Go.", "messages": [{"body": "Hot."}]}, None, 'Go.\n{"body": "Hot."}'),
        ({"prompt": "Go.", "messages": ["Cold."]}, "{prompt}", "Go."),
        ({"a": {"b": "{c}"}, "c": 2}, '{a.b} {c} {"k": 1}', '{c} 2 {"k": 1}'),
    ],
)
def test_an_observation_becomes_a_prompt(observation, template, text):
    environment = text_of(fixed(reply(observation), reply(None, 1, True)), prompt=template)
    assert play(environment, act_at_random, [0])[0].steps[0].text == text


def test_an_action_that_is_not_listed_is_never_sent():
    [episode] = play(text_of(Recall, lowest_return=-2), saying(" yes\n", "purple"), [0])
    assert (episode.total, [step.is_valid for step in episode.steps]) == (-2, [True, True, False])


def test_the_random_policy_writes_a_word_where_no_action_is_listed():
    actions = {one.actions[0] for one in play(text_of(Echo), act_at_random, range(0, 90, 3))}
    assert actions == {"Say", "something", "about", "0"}


@pytest.mark.parametrize(
    ("start", "template", "message"),
    [
        ({"observation": {}}, None, "no `done`"),
        ({"done": False}, None, "no `observation`"),
        (reply({}, "1"), None, "the reward is '1'"),
        (reply({"legal_actions": "a b"}), None, "legal_actions is 'a b'"),
        (reply({"board": 1}), "{bord}", r"agent\.data\.prompt: .* no field 'bord'.*board"),
    ],
)
def test_a_wrong_reply_is_named(start, template, message):
    with pytest.raises(KilnlineError, match=message):
        play(text_of(fixed(start), prompt=template), act_at_random, [0])


def test_an_environment_that_never_rewards_is_refused(project):
    project.set(*BRIEF, "agent.source=games:Sum", "agent.data.max_turns=1")
    with pytest.raises(KilnlineError, match=r"gave no reward.*agent\.data\.max_turns"):
        project.run_here("agent", "ingest")
