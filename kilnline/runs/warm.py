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
from typing import Any

WARM_VARIABLE = "KILNLINE_WARM"  # the socket's name; if empty, every stage starts afresh
WARM_STAGES = ("train", "evaluate", "export")  # the others need no torch
_CLASSES = ("AutoModelForCausalLM", "AutoTokenizer", "LlamaForCausalLM")
_DVC_MODULES = ("config", "config_schema", "fs")  # with which a stage finds the cache
_RELAYED = (signal.SIGINT, signal.SIGTERM)
# Libraries read other variables as they are imported, so a stage with other values is not forked.
_FREE_PREFIXES = ("DVC_", "KILNLINE_", "PYTEST_")
_FREE = ("PATH", "PWD", "OLDPWD", "SHLVL", "_", "PYTHONUNBUFFERED")
_STATUS = struct.Struct("i")
_started: list[tuple[str, subprocess.Popen[bytes]]] = []


def warm_variables(environment: dict[str, str]) -> dict[str, str]:
    """The way to a warm process, which the first call starts and which ends with this one."""
    # macOS's own libraries do not survive a fork.
    if WARM_VARIABLE in environment or sys.platform != "linux":
        return {}
    if not _started:
        _started.append(_start(environment))
    return {WARM_VARIABLE: _started[0][0]}


def _start(environment: dict[str, str]) -> tuple[str, subprocess.Popen[bytes]]:
    name = f"kilnline-{secrets.token_hex(16)}"
    with socket.socket(socket.AF_UNIX) as listener:  # stages wait in its queue during the imports
        listener.bind(f"\0{name}")
        listener.listen()
        return name, subprocess.Popen(
            [sys.executable, "-P", "-u", __file__, str(listener.fileno())],
            env={"HF_HUB_DISABLE_PROGRESS_BARS": "1", **environment},
            pass_fds=[listener.fileno()],
            stdin=subprocess.PIPE,  # which closes however this process ends
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,  # a stage that starts afresh will meet the same error
            start_new_session=True,
        )


def run_in_fork(stage: str) -> None:
    """Never returns, unless there is no warm process that suits this stage."""
    if stage not in WARM_STAGES:
        return
    job = {"argv": sys.argv, "path": sys.path, "cwd": os.getcwd(), "variables": dict(os.environ)}
    with socket.socket(socket.AF_UNIX) as server:
        try:
            server.connect(f"\0{os.environ[WARM_VARIABLE]}")
            if not _is_own(server):
                return
            socket.send_fds(server, [b"."], [0, 1, 2])
            server.sendall(json.dumps(job | {"setup": _setup()}).encode() + b"\n")
            if not server.recv(1):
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
    """What must be the same on both sides for a fork to behave as a new process would."""
    variables = {
        name: value
        for name, value in os.environ.items()
        if name not in _FREE and not name.startswith(_FREE_PREFIXES)
    }
    return [sys.prefix, os.readlink("/proc/self/ns/mnt"), variables]


def _is_own(peer: socket.socket) -> bool:
    """A socket without a file has no permissions, so both ends check the other's user."""
    credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    return struct.unpack("iII", credentials)[1] == os.geteuid()


def _serve(listener: socket.socket) -> dict[str, Any]:
    """Returns only in a fork, with its job."""
    setup = _setup()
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
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that the watchers leave no zombies
    while sys.stdin not in select.select([sys.stdin, listener], [], [])[0]:
        with listener.accept()[0] as client:
            if _is_own(client) and not _fork():
                listener.close()
                return _watch(client, setup)
    os._exit(0)


def _fork() -> int:
    with warnings.catch_warnings(action="ignore"):  # numpy's idle threads expect forks
        return os.fork()


def _watch(client: socket.socket, setup: list[Any]) -> dict[str, Any]:
    """Fork the stage, in which this returns. End all that it started when either side ends."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    streams = socket.recv_fds(client, 1, 3)[1]
    with client.makefile("rb") as lines:
        job = json.loads(lines.readline())
    if job["setup"] != setup:
        os._exit(0)
    client.sendall(b".")
    woken, wake = socket.socketpair()
    wake.setblocking(False)
    signal.set_wakeup_fd(wake.fileno())
    signal.signal(signal.SIGCHLD, lambda *_: None)
    if not (stage := _fork()):
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.setpgid(0, 0)
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
            os.close(stream)
        woken.close()
        wake.close()
        return job
    with contextlib.suppress(OSError):
        os.setpgid(stage, stage)  # on both sides, since either may be first
        while not os.waitid(os.P_PID, stage, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if woken in select.select([woken, client], [], [])[0]:
                woken.recv(1)
            else:
                os.killpg(stage, (client.recv(1) or [signal.SIGKILL])[0])
    with contextlib.suppress(OSError):
        os.killpg(stage, signal.SIGKILL)
    with contextlib.suppress(OSError):
        client.sendall(_STATUS.pack(os.waitstatus_to_exitcode(os.waitpid(stage, 0)[1])))
    os._exit(0)


def _become(job: dict[str, Any]) -> None:
    os.chdir(job["cwd"])
    os.environ.clear()
    os.environ.update(job["variables"] | {WARM_VARIABLE: ""})
    sys.argv[:], sys.path[:] = job["argv"], job["path"]
    signal.signal(signal.SIGINT, signal.default_int_handler)
    runpy.run_module("tasks", run_name="__main__", alter_sys=True)


def _skip_teardown(statuses: list[int]) -> None:
    """Freeing torch's objects takes long, and matters only to a file that was left open."""
    descriptors = set(os.listdir("/proc/self/fd")) - {"0", "1", "2"}
    if statuses and not any(os.path.isfile(f"/proc/self/fd/{one}") for one in descriptors):
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(statuses[0])


def main() -> None:
    statuses: list[int] = []
    atexit.register(_skip_teardown, statuses)  # the first to be registered runs last
    try:
        _become(_serve(socket.socket(fileno=int(sys.argv[1]))))
    except SystemExit as stop:
        statuses += [stop.code] if isinstance(stop.code, int) else []
        raise


if __name__ == "__main__":
    main()
