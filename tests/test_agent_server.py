import http.client
import json
import os
import random
import signal
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect
from websockets.sync.server import serve

from kilnline.branches.agent.audit.generator import generate
from kilnline.branches.agent.connections import LocalConnection, reset, step
from kilnline.branches.agent.data.settings import DataSettings
from kilnline.branches.agent.data.store import Task
from kilnline.branches.agent.environment import act_at_random, play
from kilnline.branches.agent.environments import open_environment
from kilnline.branches.agent.openenv import client, server
from kilnline.branches.agent.openenv.protocol import Session
from kilnline.branches.agent.sources.ingest import ingest
from kilnline.cli.main import main
from kilnline.config.runtime import Runtime
from kilnline.core.errors import KilnlineError
from tests.audit import FIXED, audit_of, audit_server
from tests.doors import WEBSOCKET, foreign_headers, needs_root, status, strangers_connection
from tests.fuzzing import mutated
from tests.games import BRIEF, Recall, reply, text_of
from tests.project import ROOT, STAGES, Project

CASE, ANSWER = generate(7)
ACTIONS = [(CASE, action) for action in CASE.legal_actions()]
REWARDS = audit_of().rewards(ACTIONS)
OPENENV_PYTHON = os.environ.get("KILNLINE_OPENENV_PYTHON")


@pytest.fixture(scope="module")
def url():
    with audit_server() as address:
        yield address


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr("kilnline.core.retries.FIRST_WAIT_SECONDS", 0.02)


def ask(url, method, path, body=None):
    with closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=60)) as connection:
        connection.request(method, path, None if body is None else json.dumps(body))
        response = connection.getresponse()
        content = response.read()
    return response.status, json.loads(content) if content.startswith(b"{") else None


def websocket(url):
    return connect(url.replace("http", "ws") + "/ws", proxy=None)


def remote(url, seconds=60, connections=1, **task):
    runtime = Runtime(server_seconds=seconds, server_connections=connections)
    return open_environment(Task(url, **task), runtime)


@contextmanager
def faulty_server(change=lambda reply, _: json.dumps(reply), game=FIXED, **options):
    """`change` gets the right reply and the socket, and returns the text to send, or None."""

    def converse(connection):
        session = Session(LocalConnection(game))
        with suppress(ConnectionClosed):
            for text in connection:
                if (changed := change(session.reply(text), connection)) is not None:
                    connection.send(changed)

    with serve(converse, "127.0.0.1", 0, **options) as running:
        threading.Thread(target=running.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{running.socket.getsockname()[1]}"


def test_http(url):
    assert ask(url, "GET", "/health") == (200, {"status": "healthy"})
    assert ask(url, "GET", "/state")[1]["step_count"] == 0
    start = {"observation": CASE.observation, "reward": None, "done": False}
    assert ask(url, "POST", "/reset", {"seed": 7}) == (200, start)
    assert ask(url, "POST", "/reset")[0] == 200
    body = {"action": ANSWER._asdict(), "seed": 7}
    assert ask(url, "POST", "/step", body) == (200, start | {"reward": 1, "done": True})
    assert ask(url, "POST", "/step", {"action": ANSWER._asdict() | {"why": "x"}})[0] == 422
    assert ask(url, "POST", "/reset", {"seed": -1})[0] == 422
    assert ask(url, "POST", "/reset", {"episode_id": "x" * server.MAX_MESSAGE_BYTES})[0] == 413


def test_a_websocket_survives_wrong_messages(url):
    step = json.dumps({"type": "step", "data": ANSWER._asdict()})
    with websocket(url) as connection:

        def say(text):
            connection.send(text)
            return json.loads(connection.recv(60))["data"]

        assert say("{")["code"] == "INVALID_JSON"
        assert say('{"type": "dance"}')["code"] == "UNKNOWN_TYPE"
        assert say(step)["code"] == "EXECUTION_ERROR"
        assert say('{"type": "reset", "data": {"seed": 7, "episode_id": "e"}}')["reward"] is None
        assert say('{"type": "step", "data": {}}')["code"] == "VALIDATION_ERROR"
        assert say(step)["reward"] == 1
        assert say(step)["code"] == "EXECUTION_ERROR"
        state = {"episode_id": "e", "step_count": 1, "current_tier": CASE.tier}
        assert say('{"type": "state"}') == state
        with pytest.raises(ConnectionClosed):
            say('{"type": "close"}')


def test_limits(url, monkeypatch):
    with websocket(url) as connection, pytest.raises(ConnectionClosed):
        connection.send("x" * (server.MAX_MESSAGE_BYTES + 1))
        connection.recv(60)
    monkeypatch.setattr(server, "MAX_CONNECTIONS", 1)
    with audit_server() as small, remote(small) as first, remote(small) as second:
        first.cases([7])
        with pytest.raises(KilnlineError, match="CAPACITY_REACHED"):
            second.cases([7])


def test_any_reply_gives_a_result_or_our_error():
    rng, outcomes = random.Random(0), set()
    with (
        faulty_server(lambda reply, _: json.dumps(mutated(reply, rng))) as address,
        remote(address) as environment,
    ):
        for _ in range(150):
            try:
                outcomes.add(type(environment.cases([7])[0]).__name__)
            except KilnlineError:
                outcomes.add("refused")
    assert outcomes == {"Case", "refused"}


def test_the_client_sees_what_this_process_sees(url):
    for spelling in (url, url + "/", url.replace("http", "ws") + "/ws"):
        with remote(spelling) as environment:
            assert environment.cases([7])[0] == CASE
            assert environment.rewards(ACTIONS) == REWARDS


def test_the_client_reconnects_to_a_restarted_server():
    with ExitStack() as stack:
        with audit_server() as address:
            environment = stack.enter_context(remote(address))
            environment.cases([7])
        with audit_server(urlsplit(address).port):
            assert environment.rewards(ACTIONS) == REWARDS


def test_the_client_outlasts_refusals_and_a_drop_in_mid_episode(capsys):
    statuses, replies = [429, 500], iter(range(10**6))

    def refuse(connection, _):
        return connection.respond(statuses.pop(), "later") if statuses else None

    def drop(reply, connection):
        return connection.close() if next(replies) == 3 else json.dumps(reply)

    with faulty_server(drop, process_request=refuse) as address, remote(address) as environment:
        assert environment.rewards(ACTIONS) == REWARDS
    assert capsys.readouterr().err.count("trying again") == 3


def test_a_stalled_or_absent_server_is_named():
    with (
        faulty_server(lambda *_: None) as address,
        remote(address, 0.05) as environment,
        pytest.raises(KilnlineError, match=rf"agent\.source: {address}: no answer in 0\.05 s"),
    ):
        environment.cases([7])
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        with (
            remote(f"http://127.0.0.1:{unanswered.getsockname()[1]}") as environment,
            pytest.raises(KilnlineError, match=r"refused.*kilnline env-server"),
        ):
            environment.cases([7])


@pytest.mark.parametrize("repeatable", [True, False])
@pytest.mark.parametrize("capacity", [1, 3])
def test_episodes_use_as_many_connections_as_the_server_allows(monkeypatch, capacity, repeatable):
    monkeypatch.setattr(server, "MAX_CONNECTIONS", capacity)
    expected, stepped = play(text_of(Recall), act_at_random, range(7)), set()

    class Counted(Recall):
        def step(self, action):
            stepped.add(self)
            return super().step(action)

    options = {"task": "text", "max_turns": 5, "repeatable": repeatable, "connections": 8}
    with audit_server(game=Counted) as address, remote(address, **options) as environment:
        found = play(environment, act_at_random, range(7))
    assert [one.steps for one in found] == [one.steps for one in expected]
    assert len(stepped) == capacity


def test_connections_wait_for_their_replies_at_the_same_time():
    together = threading.Barrier(3, timeout=60)  # a step returns only while two others wait

    class Waiting(Recall):
        def step(self, action):
            together.wait()
            return super().step(action)

    with (
        faulty_server(game=Waiting) as address,
        remote(address, connections=3, task="text", max_turns=2) as environment,
    ):
        assert [len(one.actions) for one in play(environment, act_at_random, range(3))] == [2] * 3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"reward": None}, "had no reward"),
        ({"done": False}, "was not done after its decision"),
        ({"reward": float("nan")}, "in a reply, reward is nan"),
        ({"observation": generate(8)[0].observation}, "honours the seed"),
        ({"observation": {"board": []}}, "no audit case"),
        ({"padding": "x" * client.MAX_REPLY_BYTES}, "too big"),
    ],
)
def test_a_wrong_reply_stops_the_client(changes, message):
    def change(reply, _):
        return json.dumps(reply | {"data": reply["data"] | changes})

    with (
        faulty_server(change) as address,
        remote(address) as environment,
        pytest.raises(KilnlineError, match=message),
    ):
        environment.rewards([(CASE, ANSWER)])


def test_a_servers_long_error_keeps_its_cause():
    def change(reply, _):
        data = {"code": "VALIDATION_ERROR", "message": "context " * 500 + "the real cause"}
        return json.dumps({"type": "error", "data": data | {"errors": [{"loc": ["column"]}]}})

    with (
        faulty_server(change) as address,
        remote(address) as environment,
        pytest.raises(KilnlineError, match=r'the real cause .*"column"'),
    ):
        environment.cases([7])


@pytest.mark.parametrize("status", [200, 403, 404])
def test_a_server_without_a_websocket_is_told_to_have_one(status, capsys):
    with (
        faulty_server(process_request=lambda peer, _: peer.respond(status, "")) as address,
        remote(address) as environment,
        pytest.raises(KilnlineError, match=rf"HTTP {status}\)\. Episodes need /ws"),
    ):
        environment.cases([7])
    assert "trying again" not in capsys.readouterr().err


def test_a_private_server_gets_the_header_and_nothing_keeps_it(monkeypatch, tmp_path, capsys):
    schema = {"action": {"properties": {"move": {"enum": ["up", "down"]}}}}

    class Climb:
        def reset(self, seed):
            return reply({"prompt": "Which way?"})

        def step(self, action):
            return reply({}, float(action == {"move": "up"}), True)

    def guard(peer, request):
        if request.headers.get("Authorization") != "Bearer sesame":
            return peer.respond(401, "")
        return peer.respond(200, json.dumps(schema)) if request.path == "/schema" else None

    settings = DataSettings(task="text", held_out_cases=6, warm_cases=20)
    with faulty_server(game=Climb, process_request=guard) as address:
        for value, advice in [("", "so set"), ("Bearer same", "so check"), ("a\nsesame", "line")]:
            monkeypatch.setenv(client.AUTHORIZATION_VARIABLE, value)
            with pytest.raises(KilnlineError, match=advice) as refusal:
                ingest(address, settings, Runtime(), tmp_path)
            assert "same" not in str(refusal.value)
        monkeypatch.setenv(client.AUTHORIZATION_VARIABLE, "Bearer sesame\n")
        assert "earns from 0 to 1" in ingest(address, settings, Runtime(), tmp_path)
    printed = "".join(capsys.readouterr())
    assert "an action has ['move']" in printed
    assert "sesame" not in printed + "".join(file.read_text() for file in tmp_path.iterdir())

    quoted = json.dumps({"type": "error", "data": {"message": "Bearer sesame has expired"}})
    with (
        faulty_server(lambda *_: quoted) as address,
        remote(address) as environment,
        pytest.raises(KilnlineError, match=r"Bearer \[hidden\] has expired"),
    ):
        environment.cases([7])


def test_the_command_serves_on_loopback_until_interrupted(capsys):
    with subprocess.Popen(
        [sys.executable, "-m", "kilnline", "env-server", "--port", "0"],
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's `&` ignores it
    ) as process:
        try:
            address = process.stdout.readline().split(" at ")[1].split(";")[0]
            assert urlsplit(address).hostname == "127.0.0.1"
            assert main(["env-server", "--port", str(urlsplit(address).port)]) == 1
            assert "Choose another --port" in capsys.readouterr().err
            with remote(address) as environment:
                assert environment.cases([7])[0] == CASE
                process.send_signal(signal.SIGINT)
                assert process.communicate(timeout=60)[0] == "interrupted\n"
        finally:
            process.kill()


def check_their_other_servers(address, monkeypatch):
    def played(path):
        with remote(f"{address}/{path}", task="text") as environment:
            [episode] = play(environment, act_at_random, [0])
        assert episode.total == 1
        received = json.loads(episode.steps[1].text.removeprefix("Act.\n"))
        return episode.steps[0], episode.actions[0], received

    start, action, received = played("Move")
    assert (start.legal, received) == (("UP", "DOWN"), {"action": action})
    start, action, received = played("Jump")
    assert len(start.legal) == 8 and received == json.loads(action) | {"type": "jump"}
    start, action, received = played("Order")
    assert "what to cook" in start.text and not start.legal and received == json.loads(action)
    with pytest.raises(KilnlineError, match="Episodes need /ws"):
        played("")
    with pytest.raises(KilnlineError, match=f"set {client.AUTHORIZATION_VARIABLE}"):
        played("private")
    monkeypatch.setenv(client.AUTHORIZATION_VARIABLE, "Bearer sesame")
    with remote(f"{address}/private", task="text") as environment:
        assert environment.form.choices() == ["UP", "DOWN"]
        with pytest.raises(KilnlineError, match="Input should be 'UP' or 'DOWN'"):
            environment.connections.exchange([[reset(0), step({"action": "LEFT"})]])


@pytest.mark.skipif(not OPENENV_PYTHON, reason="KILNLINE_OPENENV_PYTHON is not set")
@pytest.mark.slow
def test_both_directions_against_the_openenv_package(url, tmp_path, monkeypatch):
    command = [OPENENV_PYTHON, Path(__file__).with_name("openenv_peer.py"), url, ANSWER.text()]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as peer:
        try:
            seen, refusal, port, game_port, more_port = json.loads(peer.stdout.readline())
            state = {"episode_id": "seed-7", "step_count": 1, "current_tier": CASE.tier}
            assert seen == [CASE.observation, None, False, 1, True, state]
            assert "VALIDATION_ERROR" in refusal
            with remote(f"http://127.0.0.1:{port}") as theirs:
                case = theirs.cases([3])[0]
                assert (case.tier, case.target_id) == ("parity", "ACC-3")
                assert case.citations() == ("NONE", "Odd-Act-Art-1")
                pairs = [(case, action) for action in case.legal_actions()]
                assert theirs.rewards(pairs) == [1, 1, 0, 0, 0, 0]
                with (
                    remote(f"http://127.0.0.1:{port}") as second,
                    pytest.raises(KilnlineError, match="CAPACITY_REACHED"),
                ):
                    second.cases([3])
            project = Project(tmp_path, *BRIEF, f"agent.source=http://127.0.0.1:{game_port}")
            project.run_here("agent", *STAGES[:5])
            metrics = project.json("reports/agent/metrics.json")
            assert metrics["turns"] == 2 and 0 < metrics["best_constant"]["reward"] < 1
            check_their_other_servers(f"http://127.0.0.1:{more_port}", monkeypatch)
        finally:
            peer.kill()


def test_foreign_hosts_and_pages_are_refused(url):
    port = urlsplit(url).port
    assert status(port, "/reset", body="{}") == 200 and status(port, "/ws", WEBSOCKET) == 101
    for headers in foreign_headers(port):
        assert status(port, "/state", headers) == 403, headers
        assert status(port, "/reset", headers, "{}") == 403, headers
        assert status(port, "/ws", headers | WEBSOCKET) == 403, headers


@needs_root
def test_other_users_are_refused(url):
    port = urlsplit(url).port
    assert status(port, "/ws", WEBSOCKET, through=strangers_connection("127.0.0.1", port)) == 403
