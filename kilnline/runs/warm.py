"""A process that imports torch and transformers once, and forks a copy of itself for each stage.

DVC still starts `python -m tasks`. That process hands over its arguments, folder, variables and
streams, then passes signals on and ends as the fork does. The warm process holds none of our code,
so each fork imports its own project's, and this file imports only the standard library.
"""

import atexit
import contextlib
import gc
import importlib
import json
import os
import runpy
import secrets
import select
import signal
import socket
import struct
import subprocess
import sys
import warnings
from typing import Any, NoReturn

WARM_VARIABLE = "KILNLINE_WARM"  # the socket's name; if empty, every stage starts afresh
WARM_STAGES = ("train", "evaluate", "export")  # the others need no torch
_CLASSES = ("AutoModelForCausalLM", "AutoTokenizer", "LlamaForCausalLM")
_DVC_MODULES = ("config", "config_schema", "fs")  # with which a stage finds the cache
_RELAYED = (signal.SIGINT, signal.SIGTERM)
# Libraries read other variables as they are imported, so a stage with other values is not forked.
_FREE_PREFIXES = ("DVC_", "KILNLINE_", "PYTEST_")
_FREE = ("PATH", "PWD", "OLDPWD", "SHLVL", "_", "PYTHONUNBUFFERED")
_STATUS = struct.Struct("i")
_STREAMS = (0, 1, 2)  # stdin, stdout and stderr
_CREDENTIALS = struct.Struct("iII")  # a peer's process, user and group
_started: dict[str, subprocess.Popen[bytes]] = {}  # at most one, by the name of its socket


def warm_variables(environment: dict[str, str]) -> dict[str, str]:
    """Return the variables that lead a stage to a warm process.

    The first call starts that process, and it ends with this one.
    """
    # macOS's own libraries do not survive a fork.
    if WARM_VARIABLE in environment or sys.platform != "linux":
        return {}
    if not _started:
        name = f"kilnline-{secrets.token_hex(16)}"
        _started[name] = _start(name, environment)
    return {WARM_VARIABLE: next(iter(_started))}


def _start(name: str, environment: dict[str, str]) -> subprocess.Popen[bytes]:
    with socket.socket(socket.AF_UNIX) as listener:  # stages wait in its queue during the imports
        listener.bind(f"\0{name}")
        listener.listen()
        return subprocess.Popen(
            [sys.executable, "-P", "-u", __file__, str(listener.fileno())],
            env={"HF_HUB_DISABLE_PROGRESS_BARS": "1", **environment},
            pass_fds=[listener.fileno()],
            stdin=subprocess.PIPE,  # which closes however this process ends
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,  # a stage that starts afresh will meet the same error
            start_new_session=True,
        )


def run_in_fork(stage: str) -> None:
    """Have a fork run this stage, and exit as it does. Return if no warm process suits it."""
    if stage not in WARM_STAGES:
        return
    job = {"argv": sys.argv, "path": sys.path, "cwd": os.getcwd(), "variables": dict(os.environ)}
    with socket.socket(socket.AF_UNIX) as server:
        try:
            server.connect(f"\0{os.environ[WARM_VARIABLE]}")
            if not _is_own(server):
                return
            socket.send_fds(server, [b"."], _STREAMS)
            server.sendall(json.dumps(job | {"setup": _setup()}).encode() + b"\n")
            accepted = server.recv(1)
            if not accepted:
                return
        except ConnectionError:
            return
        for number in _RELAYED:
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda number, _: server.send(bytes([number])))
        reply = server.recv(_STATUS.size, socket.MSG_WAITALL)
    status = _STATUS.unpack(reply)[0] if reply else -signal.SIGKILL
    for number in _RELAYED:
        signal.signal(number, signal.SIG_DFL)
    if status < 0:
        os.kill(os.getpid(), -status)
    os._exit(status)


def _setup() -> list[Any]:
    """Return what must be the same on both sides for a fork to behave as a new process would."""
    variables = {
        name: value
        for name, value in os.environ.items()
        if name not in _FREE and not name.startswith(_FREE_PREFIXES)
    }
    return [sys.prefix, os.readlink("/proc/self/ns/mnt"), variables]


def _is_own(peer: socket.socket) -> bool:
    """Whether the peer is this user's. A socket without a file has no permissions of its own."""
    credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    _, user, _ = _CREDENTIALS.unpack(credentials)
    return user == os.geteuid()


def _serve(listener: socket.socket) -> dict[str, Any]:
    """Fork a watcher for each client, until stdin closes. Only a stage returns, with its job."""
    setup = _setup()
    _import_libraries()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that the watchers leave no zombies
    while True:
        ready, _, _ = select.select([sys.stdin, listener], [], [])
        if sys.stdin in ready:
            os._exit(0)
        client, _ = listener.accept()
        with client:
            if not _is_own(client):
                continue
            watcher = _fork()
            if watcher == 0:
                listener.close()
                return _fork_stage(client, setup)


def _import_libraries() -> None:
    gc.disable()  # the imports make very many lasting objects
    import torch

    if torch.cuda.is_available():  # its driver does not survive a fork either
        os._exit(0)
    import transformers
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    for name in _CLASSES:
        getattr(transformers, name)
    get_checkpoint_conversion_mapping("llama")  # the first call compiles a thousand patterns
    for name in _DVC_MODULES:
        importlib.import_module(f"dvc.{name}")
    gc.freeze()
    gc.enable()


def _fork() -> int:
    with warnings.catch_warnings(action="ignore"):  # numpy's idle threads expect forks
        return os.fork()


def _fork_stage(client: socket.socket, setup: list[Any]) -> dict[str, Any]:
    """Take the client's job, and return it in a fork. This process stays to watch that fork."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _, streams, _, _ = socket.recv_fds(client, 1, len(_STREAMS))
    with client.makefile("rb") as lines:
        job = json.loads(lines.readline())
    if job["setup"] != setup:
        os._exit(0)
    client.sendall(b".")
    # Through this pair, the stage's end wakes a `select` that also waits for the client.
    woken, wake = socket.socketpair()
    wake.setblocking(False)
    signal.set_wakeup_fd(wake.fileno())
    signal.signal(signal.SIGCHLD, lambda *_: None)
    stage = _fork()
    if stage != 0:
        _watch(stage, client, woken)
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setpgid(0, 0)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    woken.close()
    wake.close()
    return job


def _watch(stage: int, client: socket.socket, woken: socket.socket) -> NoReturn:
    """Pass on the client's signals, and end all that the stage started when either side ends."""
    with contextlib.suppress(OSError):
        os.setpgid(stage, stage)  # on both sides, since either may be first
        while not _has_exited(stage):
            ready, _, _ = select.select([woken, client], [], [])
            if woken in ready:
                woken.recv(1)
            else:
                relayed = client.recv(1)  # a signal's number, or nothing if the client has gone
                os.killpg(stage, relayed[0] if relayed else signal.SIGKILL)
    with contextlib.suppress(OSError):
        os.killpg(stage, signal.SIGKILL)
    with contextlib.suppress(OSError):
        _, status = os.waitpid(stage, 0)
        client.sendall(_STATUS.pack(os.waitstatus_to_exitcode(status)))
    os._exit(0)


def _has_exited(child: int) -> bool:
    """Ask without reaping the child, so that no other process can take its group's number."""
    return os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None


def _become(job: dict[str, Any]) -> None:
    """Run the stage as the process that sent the job would have."""
    os.chdir(job["cwd"])
    os.environ.clear()
    os.environ.update(job["variables"] | {WARM_VARIABLE: ""})
    sys.argv[:] = job["argv"]
    sys.path[:] = job["path"]
    signal.signal(signal.SIGINT, signal.default_int_handler)
    runpy.run_module("tasks", run_name="__main__", alter_sys=True)


def _skip_teardown(statuses: list[int]) -> None:
    """Exit at once, unless a file is open that may need flushing. Freeing torch takes long."""
    descriptors = [number for number in os.listdir("/proc/self/fd") if int(number) not in _STREAMS]
    has_open_file = any(os.path.isfile(f"/proc/self/fd/{number}") for number in descriptors)
    if statuses and not has_open_file:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(statuses[0])


def main() -> None:
    statuses: list[int] = []
    atexit.register(_skip_teardown, statuses)  # the first to be registered runs last
    try:
        job = _serve(socket.socket(fileno=int(sys.argv[1])))
        _become(job)
    except SystemExit as stop:
        if isinstance(stop.code, int):
            statuses.append(stop.code)
        raise


if __name__ == "__main__":
    main()
