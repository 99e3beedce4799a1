"""The flows on a real Prefect server. Most tests share one `kilnline serve`."""

import json
import re
import shutil
import signal
import sqlite3
import stat
import sys
import threading
import urllib.request
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import urlsplit
from xml.etree import ElementTree

import psutil
import pytest
from websockets.exceptions import ConnectionClosedError
from websockets.sync.client import connect

from tests.browser import chromium
from tests.doors import (
    WEBSOCKET,
    foreign_headers,
    listening,
    needs_root,
    status,
    strangers_connection,
)
from tests.examples import files_in
from tests.pipelines import TOY_STAGES, Background, Served, ToyProject, free_port, is_gone, poll
from tests.project import ROOT, STAGES, wait_for

REAL_STAGES = [f"{stage}@text" for stage in ("link", *STAGES)]
YEARLY = "runtime.nightly_cron='0 2 1 1 *'"
# The server schedules three nights of this, and none of them comes during a test.
DAILY = f"0 {(datetime.now(UTC).hour + 12) % 24} * * *"
ENDLESS = ["text.train.steps=1000000", "text.train.batch_size=1", "runtime.checkpoint_seconds=0"]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    settings = (YEARLY, "runtime.nightly_timezone=Asia/Tokyo")
    project = ToyProject(tmp_path_factory.mktemp("served"), *settings, with_real_stages=True)
    project.repro("train@text")
    return project


@pytest.fixture(scope="module")
def server(project):
    with Served(project) as served:
        yield served


@pytest.fixture(scope="module")
def first_run(server):
    """The printed line, on a project that `dvc repro` has brought as far as training."""
    run = from_shell(server, server.pasted)
    assert server.final_state(run)["type"] == "COMPLETED"
    return run


@pytest.fixture
def served(server, project, first_run):
    project.forget()
    yield server
    project.release()


@pytest.fixture
def own_server(tmp_path):
    """For a test that stops it, or changes what it has stored."""
    with Served(ToyProject(tmp_path / "served", YEARLY)) as served:
        yield served


def from_shell(served, line):
    """In another folder, with no environment active."""
    shell = ("env", "-i", f"HOME={served.client['PREFECT_HOME']}", "/bin/sh", "-c", f"cd /; {line}")
    return re.search(r"UUID: (\S+)", served.project.run(*shell).stdout)[1]


def finished_tasks(served, run, count):
    """Task runs reach the server a little after their flow run ends."""

    def finished():
        tasks = served.of_run("task_runs", run)
        done = [task for task in tasks if task["state_type"] in ("COMPLETED", "FAILED")]
        return len(done) == count and {task["name"]: task for task in done}

    return poll(finished)


def states(tasks):
    return {name: task["state_name"] for name, task in tasks.items()}


def artifacts(served, run):
    return {one["key"]: one["data"] for one in served.of_run("artifacts", run)}


def fetched(served, address):
    request = urllib.request.Request(served.url.removesuffix("/api") + address, None, served.login)
    with urllib.request.urlopen(request) as response:
        return response.read().decode()


def linked_page(served, text):
    return fetched(served, re.match(r"\[.*\]\((.*)\)", text)[1])


def nightly(served):
    return served.api("/deployments/name/pipeline/nightly")


def change_schedule(served, **fields):
    """Edit the nightly schedule as its switch and its dialog in the UI do."""
    deployment = nightly(served)
    [schedule] = [entry for entry in deployment["schedules"] if entry["slug"] == "nightly"]
    served.api(f"/deployments/{deployment['id']}/schedules/{schedule['id']}", fields, "PATCH")


def scheduled_runs(served):
    own = {"id": {"any_": [nightly(served)["id"]]}}
    return served.api("/flow_runs/filter", {"deployments": own, "sort": "EXPECTED_START_TIME_ASC"})


def announced(served):
    """Return what `serve` has last said of the nightly schedule."""
    return re.findall(r"pipeline/nightly \(.*\) is (on|paused)", served.output)[-1]


def let_nights_pass(project, runs):
    """Move runs that the server has scheduled into the past, a night apart."""
    database = project.root / ".kilnline/prefect/prefect.db"
    with closing(sqlite3.connect(database)) as connection, connection:
        for day, run in enumerate(runs, 1):
            connection.execute(
                "UPDATE flow_run SET expected_start_time = :then, "
                "next_scheduled_start_time = :then WHERE id = :id",
                {"then": f"2020-01-0{day} 02:00:00.000000", "id": run["id"]},
            )


def cancel(served, run):
    served.api(f"/flow_runs/{run}/set_state", {"state": {"type": "CANCELLING"}})  # as the UI does
    assert served.final_state(run)["type"] == "CANCELLED"


def retry(served, run):
    state = {"type": "SCHEDULED", "name": "AwaitingRetry"}  # as the UI's button does
    assert served.api(f"/flow_runs/{run}/set_state", {"state": state})["status"] == "ACCEPT"


def training_process(served):
    def find():
        for child in psutil.Process(served.process.pid).children(recursive=True):
            try:
                if child.cmdline()[-3:] == ["tasks", "text", "train"]:
                    return child
            except psutil.Error:
                continue

    return poll(find)


def test_the_printed_line_runs_the_graph_of_dvc_yaml(served, project, first_run):
    assert served.url.startswith("http://127.0.0.1:")
    assert f" at {served.url.removesuffix('/api')}/kilnline/?" in served.output
    run = first_run
    tasks = finished_tasks(served, run, len(REAL_STAGES) + len(TOY_STAGES))
    cached, new = REAL_STAGES[:5], [*REAL_STAGES[5:], *TOY_STAGES]
    assert states(tasks) == dict.fromkeys(cached, "Cached") | dict.fromkeys(new, "Completed")
    names = {task["id"]: name for name, task in tasks.items()}
    for stage, upstream in [
        ("join", {"left", "right", "side"}),
        ("train@text", {"link@text", "tokenizer@text", "tokenize@text"}),
    ]:
        assert {names[edge["id"]] for edge in tasks[stage]["task_inputs"]["wait_for"]} == upstream
    assert project.repro() == []

    name = served.api(f"/flow_runs/{run}")["name"]
    report = project.root / f".kilnline/runs/{name}/reports/text/index.html"
    assert str(report) in served.logs(run)
    page = linked_page(served, artifacts(served, run)["pipeline-default-text-report"])
    assert page == report.read_text() and f"<h1>The text model of run {name}</h1>" in page
    all_runs = linked_page(served, artifacts(served, run)["pipeline-default-all-runs"])
    assert f'href="{report_address(served, run)}"' in all_runs
    for elsewhere in (f"{name}/params.yaml", "deleted/reports/text/index.html"):
        with pytest.raises(OSError, match="404"):
            fetched(served, f"/kilnline/runs/{elsewhere}")


def report_address(served, run):
    name = served.api(f"/flow_runs/{run}")["name"]
    return f"/kilnline/runs/{name}/reports/text/index.html"


def test_foreign_hosts_and_pages_are_refused_even_with_the_secret(served, first_run):
    port = urlsplit(served.url).port
    deployment = served.api("/deployments/name/pipeline/default")["id"]
    runs = served.api("/flow_runs/count", {})
    routes = ["/", "/api/health", "/api/admin/version", "/ui-settings", "/docs"]
    routes += [report_address(served, first_run), served.link.partition(str(port))[2]]
    for headers in foreign_headers(port):
        headers |= served.login
        assert {status(port, route, headers) for route in routes} == {403}, headers
        assert status(port, f"/api/deployments/{deployment}/create_flow_run", headers, "{}") == 403
        for route in ("/api/events/out", "/api/events/in", "/api/logs/out"):
            assert status(port, route, headers | WEBSOCKET) == 403, headers
    assert served.api("/flow_runs/count", {}) == runs

    tunnel = {"Host": "localhost:9000", "Origin": "http://localhost:9000"} | served.login
    assert {status(port, route, tunnel) for route in routes} == {200}
    assert status(port, "/api/events/out", tunnel | WEBSOCKET) == 101


def test_nothing_is_started_or_read_without_the_secret(served, project, first_run):
    port = urlsplit(served.url).port
    report = report_address(served, first_run)
    for headers in ({}, {"Authorization": "Basic YTpi"}, {"Cookie": f"kilnline-{port}=0"}):
        assert status(port, "/api/flow_runs/filter", headers, "{}") == 401
        for route in (report, "/kilnline/sign-in", "/kilnline/sign-in?key=%C3%A9"):
            assert status(port, route, headers) == 401
    events = served.url.replace("http", "ws") + "/events/out"
    with connect(events, subprotocols=["prefect"], proxy=None) as stream:
        stream.send('{"type": "auth", "token": "a:b"}')
        with pytest.raises(ConnectionClosedError, match="1008"):
            stream.recv()

    home = project.root / ".kilnline/prefect"
    assert stat.S_IMODE(home.stat().st_mode) == 0o700
    assert stat.S_IMODE((home / "secret").stat().st_mode) == 0o600
    assert served.secret not in served.output
    for process in psutil.Process(served.process.pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            assert served.secret not in " ".join(process.cmdline())
    assert {host for host, _ in listening(served.process.pid)} == {"127.0.0.1"}


@needs_root
def test_a_link_that_another_user_has_seen_does_not_let_them_in(served):
    port = urlsplit(served.url).port
    link = served.link.partition(str(port))[2]
    assert status(port, link) == 200
    for address in ("127.0.0.1", "::ffff:127.0.0.1"):
        assert status(port, link, through=strangers_connection(address, port)) == 401


def check_the_switch(served, page, is_on):
    """The banner, the list of deployments and then the deployment's page all say this."""
    wait_for(lambda: announced(served) == ("on" if is_on else "paused"))
    page.get_by_role("link", name="Deployments").first.click()
    row = page.get_by_role("row").filter(has_text="nightly")
    row.get_by_text("Active" if is_on else "Paused", exact=True).wait_for()
    row.get_by_role("link", name="nightly").click()
    page.get_by_role("switch", checked=is_on).wait_for()
    assert page.get_by_role("switch").count() == 1


@pytest.mark.slow
def test_the_printed_link_opens_the_ui_with_its_one_switch_and_the_reports(served, first_run):
    name = served.api(f"/flow_runs/{first_run}")["name"]
    address = served.url.removesuffix("/api")
    with chromium() as browser:
        stranger = browser.new_page()
        assert stranger.goto(address + report_address(served, first_run)).status == 401
        page = browser.new_page(viewport={"width": 1920, "height": 900})  # no badge is folded
        page.set_default_timeout(120_000)
        page.goto(served.link)
        check_the_switch(served, page, is_on=False)
        assert "key=" not in page.url
        for is_on in (True, False):
            page.get_by_role("switch").click()
            check_the_switch(served, page, is_on=is_on)
        artifact = next(
            entry["id"]
            for entry in served.of_run("artifacts", first_run)
            if entry["key"] == "pipeline-default-text-report"
        )
        page.goto(f"{address}/v2/artifacts/artifact/{artifact}")
        report = page.get_by_role("link", name="Open it in the browser").get_attribute("href")
        page.goto(address + report)
        assert page.inner_text("h1") == f"The text model of run {name}"


@pytest.fixture(scope="module")
def faster(server, project, first_run):
    """The deployment's second run. The two tests that compare with it come before any third."""
    before = [(project.root / name).read_bytes() for name in ("params.yaml", "dvc.lock")]
    options = """-p overrides='["text.train.lr=0.02"]' -p target=evaluate -p name=faster"""
    run = from_shell(server, f"{server.pasted} {options}")
    assert server.final_state(run)["type"] == "COMPLETED"
    assert [(project.root / name).read_bytes() for name in ("params.yaml", "dvc.lock")] == before
    return run


@pytest.mark.slow
def test_an_override_from_the_shell_publishes_scores_a_curve_and_a_diff(served, project, faster):
    run = faster
    trained = project.json(".kilnline/runs/faster/data/text/model/training.json")
    assert trained["params"]["train"]["lr"] == 0.02
    assert "train: step 4/4" in served.logs(run)
    assert served.api(f"/flow_runs/{run}")["name"] == "faster"
    assert "Beginning flow run 'faster'" in served.logs(run)

    published = artifacts(served, run)
    score = project.json(".kilnline/runs/faster/reports/text/metrics.json")["bits_per_byte"]
    assert f"| model | {score:.4g} |" in published["pipeline-default-text-metrics"]
    assert "| text.train.lr | 0.012 | 0.02 |" in published["pipeline-default-diff"]
    assert "with the parameter seeds at 3" in published["pipeline-default-diff"]
    assert " (a) to faster (b)</h1>" in linked_page(served, published["pipeline-default-diff"])
    curve = ElementTree.fromstring(fetched(served, published["pipeline-default-text-loss"]))
    assert sorted(len(one.get("points").split()) for one in curve.findall(".//{*}polyline")) == [
        *(2, 2, 4, 4)
    ]
    assert "faster, validation loss" in [one.text for one in curve.findall(".//{*}text")]


@contextmanager
def receiver():
    """Yield the address of a webhook on loopback, and the list of what is posted to it."""
    posted = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            posted.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as webhook:
        threading.Thread(target=webhook.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{webhook.server_port}", posted
        webhook.shutdown()


@pytest.mark.slow
def test_a_worse_run_with_seeds_publishes_a_diff_and_sends_the_alert_of_the_docs(
    served, project, faster, tmp_path
):
    def gated(name, **parameters):
        parameters = {"target": "evaluate", "fail_if_worse": True} | parameters
        return served.start_run(name=name, **parameters)

    (tmp_path / "alert.py").write_text(files_in((ROOT / "docs/prefect.md").read_text())["alert.py"])
    login = {"PREFECT_API_URL": served.url, "PREFECT_API_AUTH_STRING": served.secret}
    with receiver() as (address, posted):
        project.run(sys.executable, tmp_path / "alert.py", address, env=served.client | login)
        [automation] = served.api("/automations/filter", {})
        try:
            same = gated("tuesday", overrides=["text.train.lr=0.02"])
            assert served.final_state(same)["name"] == "Completed"
            worse = gated("wednesday", overrides=["text.train.lr=0.00001"], seeds=2)
            state = served.final_state(worse)
            assert (state["type"], state["name"]) == ("FAILED", "Worse")
            assert "for tuesday to" in state["message"] and "for wednesday (" in state["message"]
            assert served.final_state(gated("thursday", target="link"))["name"] == "NotCompared"
            poll(lambda: len(posted) >= 2)
        finally:
            served.api(f"/automations/{automation['id']}", method="DELETE")
    assert sorted(message["text"] for message in posted) == [
        "thursday is NotCompared: In text, thursday has no scores. Run it as far as evaluate@text.",
        f"wednesday is Worse: {state['message']}",
    ]

    trained = project.json(".kilnline/runs/wednesday-seed1/data/text/model/training.json")
    assert trained["params"]["train"]["seed"] == 1
    published = artifacts(served, worse)
    assert "<h1>wednesday</h1>" in linked_page(served, published["pipeline-default-page"])
    assert "wednesday" in published["pipeline-default-ranking"]
    assert "| text.train.lr | 0.02 | 1e-05 |" in published["pipeline-default-diff"]
    diff_page = linked_page(served, published["pipeline-default-diff"])
    assert "<h1>From tuesday (a) to wednesday (b)</h1>" in diff_page


@pytest.mark.slow
def test_bad_values_fail_before_any_stage(served):
    with pytest.raises(OSError, match="409"):
        served.start_run(preset="huge")
    with pytest.raises(OSError, match="409"):
        served.start_run(branches=["added_later"])
    form = nightly(served)["parameter_openapi_schema"]["properties"]
    assert form["branches"]["items"]["enum"] == ["text", "physics", "mae", "agent"]
    run = served.start_run(overrides=["text.train.lr=fast"])
    state = served.final_state(run)
    assert state["type"] == "FAILED"
    assert "text.train.lr: found 'fast'" in state["message"]
    assert served.of_run("task_runs", run) == []
    assert "pipeline-default-all-runs" in artifacts(served, run)
    assert "Traceback" not in served.logs(run)


@pytest.mark.slow
def test_only_downloads_are_retried(served, project):
    for name in ("fetch", "side"):
        (project.control / f"fail-{name}").touch()
    run = served.start_run(target="side", overrides=["text.data.max_documents=5"])
    assert "side failed: side broke" in served.final_state(run)["message"]
    assert project.started() == ["fetch", "fetch", "side"]


@pytest.mark.slow
def test_overlapping_runs_share_their_work(served, project):
    project.hold("fetch")
    runs = [
        served.start_run(
            target="left",
            overrides=["text.data.max_documents=6", f"text.train.seed={seed}"],
            name=f"overlap-{seed}",
        )
        for seed in (1, 2)
    ]
    served.expect("waiting for its turn on fetch")
    project.release()
    assert [served.final_state(run)["type"] for run in runs] == ["COMPLETED"] * 2
    assert project.started() == ["fetch", "left", "left"]
    for seed in (1, 2):
        assert (project.root / f".kilnline/runs/overlap-{seed}/out/left").read_text() == f"{seed} 6"


@pytest.mark.slow
def test_a_sweep_publishes_a_ranking(served, project):
    grid = ["text.train.lr=auto,0.03"]
    run = served.start_run("sweep/default", grid=grid, target="evaluate", name="rates")
    assert served.final_state(run)["type"] == "COMPLETED"
    kept = [f".kilnline/runs/rates-{number}/reports/text" for number in (1, 2)]
    scores = [project.json(f"{folder}/metrics.json")["bits_per_byte"] for folder in kept]
    best = scores.index(min(scores))
    speed = project.json(f"{kept[best]}/speed.json")["tokens_per_second"]
    row = f"| 1 | rates-{best + 1} | {['auto', '0.03'][best]} | {min(scores):.4g} | {speed:,} |"
    assert row in artifacts(served, run)["sweep-default-ranking"]


@pytest.mark.slow
def test_a_cancelled_sweep_ranks_what_it_finished_and_retry_resumes_it(served, project):
    project.hold("side")
    grid = ["text.data.max_documents=11,12,13"]
    run = served.start_run("sweep/default", "three sizes", grid=grid, target="side")
    stage = project.hold_next_run()
    (flow,) = [parent for parent in stage.parents() if parent.ppid() == served.process.pid]
    flow.kill()
    assert served.final_state(run)["type"] == "CRASHED"
    wait_for(lambda: is_gone(stage))
    project.release()
    project.forget()

    project.hold("side")
    retry(served, run)
    project.hold_next_run()
    cancel(served, run)
    assert "Only 2 of the sweep's 3 runs" in artifacts(served, run)["sweep-default-ranking"]
    project.release()
    project.forget()

    retry(served, run)
    assert served.final_state(run)["type"] == "COMPLETED"
    assert project.started() == ["fetch", "side"]
    assert served.api(f"/flow_runs/{run}")["name"] == "three-sizes"
    assert set(re.findall("Beginning flow run '(.*?)'", served.logs(run))) == {"three-sizes"}
    kept = sorted(project.root.glob(".kilnline/runs/three-sizes*"))
    assert [(folder / "out/fetch").read_text() for folder in kept] == ["11", "12", "13"]


@pytest.mark.slow
def test_a_cancelled_run_leaves_no_process_and_the_next_resumes(served, project):
    checkpoints = project.root / ".kilnline/checkpoints/text"
    earlier = set(checkpoints.glob("*/*.safetensors"))
    for attempt in ("first", "second"):
        run = served.start_run(target="train", overrides=ENDLESS)
        training = training_process(served)
        if attempt == "first":
            wait_for(lambda: set(checkpoints.glob("*/*.safetensors")) - earlier)
        else:
            assert int(served.expect(r"resuming at step (\d+)")[1]) > 0
        cancel(served, run)
        wait_for(lambda: is_gone(training))  # noqa: B023


@pytest.mark.slow
def test_a_work_pools_run_publishes_its_scores_and_ends_with_its_worker(served, project):
    environment = served.client | {"PREFECT_API_URL": served.url}
    environment["PREFECT_API_AUTH_STRING"] = served.secret
    project.run("prefect", "work-pool", "create", "kilnline", "--type", "process", env=environment)
    project.run("prefect", "--no-prompt", "deploy", "--all", env=environment)
    assert served.api("/deployments/name/sweep/pool")["work_pool_name"] == "kilnline"
    elsewhere = ToyProject(project.root.with_name("worker"), with_real_stages=True)
    shutil.copytree(project.root / ".dvc/cache", elsewhere.root / ".dvc/cache")  # saves training
    environment |= {"KILNLINE_ORIGIN": str(elsewhere.root), "PREFECT_WORKER_QUERY_SECONDS": "1"}
    command = ("prefect", "worker", "start", "--pool", "kilnline")
    with Background(elsewhere, *command, env=environment) as worker:
        run = served.start_run("pipeline/pool", "pooled", target="evaluate")
        assert served.final_state(run)["type"] == "COMPLETED"
        score = elsewhere.json(".kilnline/runs/pooled/reports/text/metrics.json")["bits_per_byte"]
        published = artifacts(served, run)
        assert f"| model | {score:.4g} |" in published["pipeline-pool-text-metrics"]
        assert published["pipeline-pool-text-loss"].startswith("data:image/")

        elsewhere.hold("side")
        run = served.start_run("pipeline/pool", target="side", force=True)
        stage = elsewhere.process_of("side")
        worker.process.kill()
        wait_for(lambda: is_gone(stage))
        assert served.final_state(run)["type"] == "CRASHED"
    assert project.started() == []


@pytest.mark.slow
def test_nightly_is_paused_until_switched_on_and_then_fires(served):
    [entry] = nightly(served)["schedules"]
    assert (entry["schedule"]["cron"], entry["schedule"]["timezone"]) == ("0 2 1 1 *", "Asia/Tokyo")
    assert not entry["active"]
    assert scheduled_runs(served) == []  # though it has served a run

    change_schedule(served, schedule={"cron": "* * * * *"}, active=True)
    first = poll(lambda: scheduled_runs(served))[0]
    assert first["auto_scheduled"]
    poll(lambda: served.api(f"/flow_runs/{first['id']}")["state_type"] != "SCHEDULED")

    # Prefect's other switch, which its list does not show, becomes the schedule's.
    served.api(f"/deployments/{nightly(served)['id']}/pause_deployment", {})
    poll(lambda: not nightly(served)["paused"] and announced(served) == "paused")
    assert not nightly(served)["schedules"][0]["active"]

    state = served.final_state(first["id"])
    assert state["type"] == "COMPLETED"
    tasks = finished_tasks(served, first["id"], len(REAL_STAGES) + len(TOY_STAGES))
    assert set(states(tasks).values()) == {"Cached"}


@pytest.mark.slow
def test_a_click_is_not_lost_while_the_database_is_busy(served, project):
    deployment = nightly(served)
    route = f"/deployments/{deployment['id']}/schedules/{deployment['schedules'][0]['id']}"
    headers = served.login | {"content-type": "application/json"}
    request = urllib.request.Request(
        served.url + route, b'{"active": false}', headers, method="PATCH"
    )
    database = project.root / ".kilnline/prefect/prefect.db"
    with closing(sqlite3.connect(database, timeout=60, check_same_thread=False)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        writer = threading.Timer(1, connection.commit)
        writer.start()
        try:
            with urllib.request.urlopen(request) as response:  # like the UI, it asks only once
                assert response.status == 204
        finally:
            writer.join()


@pytest.mark.slow
def test_serve_uses_a_profiles_server_and_ctrl_c_ends_its_stages(own_server, tmp_path):
    """Both serve the same deployments, so the first is stopped while the second has its run."""
    served, other = own_server, ToyProject(tmp_path / "other", YEARLY)
    profiles = other.root / "profiles.toml"
    profiles.write_text(f'active = "team"\n[profiles.team]\nPREFECT_API_URL = "{served.url}"\n')
    own = served.client | {"PREFECT_PROFILES_PATH": str(profiles)}
    command = ("env", "-u", "PREFECT_API_URL", sys.executable, "-m", "kilnline")
    refused = other.run(*command, "serve", env=own, check=False).stdout
    assert "wants a login. Set PREFECT_API_AUTH_STRING" in refused
    own["PREFECT_API_AUTH_STRING"] = served.secret
    change_schedule(served, active=True)
    served.process.send_signal(signal.SIGSTOP)
    try:
        with Served(other, command, env=own) as second:
            assert second.url == served.url
            assert "is on" in second.output  # it stays switched on
            assert not (other.root / ".kilnline/prefect").exists()
            other.hold("fetch")
            second.start_run(target="fetch")
            stage = other.process_of("fetch")
            second.process.send_signal(signal.SIGINT)
            assert second.wait() == 0
            wait_for(lambda: is_gone(stage))
    finally:
        served.process.send_signal(signal.SIGCONT)


@pytest.mark.slow
def test_killing_serve_ends_its_server_and_stages_and_a_restart_catches_up_once(own_server):
    served, project = own_server, own_server.project
    change_schedule(served, schedule={"cron": DAILY}, active=True, parameters={"target": "fetch"})
    poll(lambda: len(scheduled_runs(served)) == 3)
    missed = scheduled_runs(served)
    project.hold("fetch")
    run = served.start_run(target="fetch", force=True)
    project.process_of("fetch")
    descendants = psutil.Process(served.process.pid).children(recursive=True)
    served.process.kill()
    wait_for(lambda: all(map(is_gone, descendants)))

    project.release()
    let_nights_pass(project, missed)
    with Served(project) as again:
        assert announced(again) == "on"
        ends = [again.final_state(night["id"])["name"] for night in missed]
        assert ends == ["Skipped", "Skipped", "Completed"]
        assert again.final_state(run)["type"] == "CRASHED"


@pytest.mark.slow
def test_a_restart_keeps_what_was_saved_in_the_ui_and_takes_a_new_cron_from_params(tmp_path):
    project = ToyProject(tmp_path, YEARLY)
    names = ("pipeline/default", "pipeline/nightly", "sweep/default")
    settings = {"parameters": {"target": "fetch"}, "tags": ["mine"], "description": "Mine."}
    settings["concurrency_limit"] = 1
    added = {"schedule": {"cron": "0 4 2 2 *"}, "parameters": {"seeds": 2}, "active": False}

    def saved(served):
        found = {}
        for name in names:
            deployment = served.api(f"/deployments/name/{name}")
            kept = ("parameters", "tags", "description", "paused")
            found[name] = {key: deployment[key] for key in kept}
            found[name]["limit"] = deployment["global_concurrency_limit"]["limit"]
            found[name]["schedules"] = {
                entry["schedule"]["cron"]: (entry["parameters"], entry["active"])
                for entry in deployment["schedules"]
            }
        return found

    with Served(project) as served:
        change_schedule(served, schedule={"cron": DAILY}, parameters={"preset": "smoke"})
        for name in names:
            deployment = f"/deployments/{served.api(f'/deployments/name/{name}')['id']}"
            served.api(deployment, settings, "PATCH")
            served.api(f"{deployment}/schedules", [added])
        served.api(f"{deployment}/pause_deployment", {})
        before = saved(served)
        first_secret = served.secret
        change_schedule(served, active=True)
        missed = poll(lambda: scheduled_runs(served))[:1]

    # Release b1122a9 switched it off by pausing the deployment, and left its schedule active.
    database = project.root / ".kilnline/prefect/prefect.db"
    with closing(sqlite3.connect(database)) as connection, connection:
        connection.execute(
            "UPDATE deployment SET paused = 1, version = '0d1b' WHERE name = 'nightly'"
        )
    let_nights_pass(project, missed)
    assert before["pipeline/nightly"]["parameters"] == {"target": "fetch"}
    with Served(project) as served:
        assert saved(served) == before
        assert DAILY in served.output and served.secret != first_secret
        assert announced(served) == "paused"
        assert [run["state_name"] for run in scheduled_runs(served)] == ["Skipped"]

    project.set("runtime.nightly_cron='0 5 5 5 *'")
    schedules = before["pipeline/nightly"]["schedules"]
    schedules["0 5 5 5 *"] = schedules.pop(DAILY)
    with Served(project) as served:
        assert saved(served) == before


@pytest.mark.parametrize(
    ("setting", "advice"),
    [
        ("runtime.nightly_cron=nightly", "runtime.nightly_cron: cannot read"),
        ("runtime.nightly_timezone=Mars/Olympus", "runtime.nightly_timezone: cannot read"),
        ("runtime.progress=true", "PREFECT_API_URL: no Prefect server answers"),
    ],
)
@pytest.mark.slow
def test_serve_names_what_is_wrong(tmp_path, setting, advice):
    nowhere = {
        "PREFECT_API_URL": f"http://127.0.0.1:{free_port()}/api",
        "PREFECT_HOME": str(tmp_path / "home"),
    }
    result = ToyProject(tmp_path, setting).kilnline("serve", check=False, env=nowhere)
    assert result.returncode == 1
    assert result.stdout.startswith(f"error: {advice}")
