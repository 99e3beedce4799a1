"""Stages that cost nothing and that a test can hold up or fail, and a served project."""

import base64
import json
import re
import socket
import sys
import threading
import urllib.error
import urllib.request

import psutil
import yaml

from tests.project import Project, wait_for

TINY_TEXT = (
    "branches=[text]",
    "text.data.max_documents=200",
    "text.model.init=default",  # from random weights, even four steps tell two rates apart
    "text.train.steps=4",
    "text.evaluate.samples=0",
)

_SCRIPT = """
import os, pathlib, sys, time

name, value, *inputs = sys.argv[1:]
control = pathlib.Path(os.environ.get("KILNLINE_ORIGIN", "."), "control")

def note(event):
    with open(control / "events", "a") as events:
        print(event, name, os.getpid(), file=events)

note("start")
print("working on", name)
while (control / f"hold-{name}").exists():
    time.sleep(0.02)
if (control / f"fail-{name}").exists():
    (control / f"fail-{name}").unlink()
    sys.exit(f"error: {name} broke")
pathlib.Path("out").mkdir(exist_ok=True)
pathlib.Path("out", name).write_text(" ".join([value, *(open(path).read() for path in inputs)]))
note("end")
"""


def _stage(name, value, *upstream, **meta):
    inputs = [f"out/{parent}" for parent in upstream]
    command = " ".join(["python -S toy.py", name, value, *inputs])
    return {"cmd": command, "deps": ["toy.py", *inputs], "outs": [f"out/{name}"], "meta": meta}


TOY_STAGES = {
    "fetch": _stage("fetch", "${text.data.max_documents}", downloads=True),
    "left": _stage("left", "${text.train.seed}", "fetch", uses_device=True),
    "right": _stage("right", "r", "fetch", uses_device=True),
    "side": _stage("side", "s", "fetch"),
    "join": _stage("join", "j", "left", "right", "side"),
}


class ToyProject(Project):
    """The toy stages, alone or beside the real ones."""

    def __init__(self, root, *overrides, with_real_stages=False):
        super().__init__(root, *TINY_TEXT, *overrides)
        real = yaml.safe_load((root / "dvc.yaml").read_text())["stages"] if with_real_stages else {}
        (root / "dvc.yaml").write_text(yaml.safe_dump({"stages": real | TOY_STAGES}))
        (root / "toy.py").write_text(_SCRIPT)
        self.control = root / "control"
        self.control.mkdir()
        self.forget()

    def forget(self):
        (self.control / "events").write_text("")

    def events(self):
        return [line.split() for line in (self.control / "events").read_text().splitlines()]

    def started(self):
        return sorted(name for event, name, _ in self.events() if event == "start")

    def hold(self, *names):
        for name in names:
            (self.control / f"hold-{name}").touch()

    def release(self):
        for file in self.control.glob("hold-*"):
            file.unlink()

    def hold_next_run(self):
        """Let a sweep's run that is held in `side` end, and return the next run's `fetch`."""
        self.process_of("side")
        self.forget()
        self.hold("fetch")
        (self.control / "hold-side").unlink()
        return self.process_of("fetch")

    def process_of(self, name):
        """Wait for the stage to start."""
        pids = wait_for(lambda: [pid for _, stage, pid in self.events() if stage == name])
        return psutil.Process(int(pids[-1]))


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Background:
    """A command whose output so far is in `.output`. Leaving the block ends it."""

    def __init__(self, project, *command, env=None):
        self.process = project.start(*command, env=env)
        self.output = ""
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        for line in self.process.stdout:
            self.output += line

    def expect(self, pattern):
        wait_for(lambda: re.search(pattern, self.output) or not self._reader.is_alive())
        found = re.search(pattern, self.output)
        assert found, self.output
        return found

    def wait(self):
        self._reader.join(300)
        return self.process.wait(1)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.wait(300)


class Served(Background):
    """`kilnline serve` with its own server, and that server's API."""

    def __init__(self, project, command=(sys.executable, "-m", "kilnline"), env=None):
        self.project = project
        own = {"PREFECT_API_URL": "", **(env or {})}
        super().__init__(project, *command, "serve", "--port", free_port(), env=own)
        self.pasted = self.expect(r".* deployment run .*")[0]
        self.url = self.expect(r"PREFECT_API_URL=(\S+)")[1]
        self.link = self.expect(r"UI is at (\S+)")[1]
        secret_file = project.root / ".kilnline/prefect/secret"
        self.secret = own.get("PREFECT_API_AUTH_STRING") or secret_file.read_text()
        self.login = {"Authorization": f"Basic {base64.b64encode(self.secret.encode()).decode()}"}
        self.client = {"PREFECT_HOME": str(project.root / ".kilnline" / "second-shell")}

    def api(self, path, body=None, method=None):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            self.url + path, data, {"content-type": "application/json"} | self.login, method=method
        )

        def ask():
            try:
                with urllib.request.urlopen(request, timeout=120) as response:
                    return response.read() or "null"
            except urllib.error.HTTPError as error:
                if error.code != 503:  # SQLite is busy, which Prefect's own client retries too
                    raise

        return json.loads(poll(ask))

    def start_run(self, deployment="pipeline/default", run_name=None, **parameters):
        found = self.api(f"/deployments/name/{deployment}")["id"]
        form = {"parameters": parameters}
        if run_name:
            form["name"] = run_name
        return self.api(f"/deployments/{found}/create_flow_run", form)["id"]

    def final_state(self, run):
        def state():
            now = self.api(f"/flow_runs/{run}")["state"]
            return now["type"] in ("COMPLETED", "FAILED", "CRASHED", "CANCELLED") and now

        return poll(state)

    def of_run(self, kind, run):
        return self.api(f"/{kind}/filter", {"flow_runs": {"id": {"any_": [run]}}})

    def logs(self, run):
        found = self.api("/logs/filter", {"logs": {"flow_run_id": {"any_": [run]}}})
        return "\n".join(entry["message"] for entry in found)


def poll(condition):
    """`wait_for`, at a pace that leaves the server idle."""
    return wait_for(lambda: condition() or threading.Event().wait(0.5))
