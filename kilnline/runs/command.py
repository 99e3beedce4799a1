"""Starts `kilnline run` or `kilnline sweep` from Python, in a process of its own.

A notebook's own process will not do. It may hold older copies of the user's plug-ins, or a GPU.
"""

import json
import os
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from kilnline.core.errors import KilnlineError
from kilnline.core.locations import ORIGIN_VARIABLE
from kilnline.runs.records import free_name

_KEPT_LINES = 300  # of the output; a sweep's error has one for each of its runs


def start(
    root: Path,
    grid: Mapping[str, Iterable[Any]] | None,
    overrides: Mapping[str, Any] | None,
    name: str | None,
    seeds: int,
    target: str | None,
    force: bool,
) -> str:
    """Make a run, or with a grid a sweep, and return its name once it has finished."""
    name = free_name(root) if name is None else name
    arguments = ["run" if grid is None else "sweep", f"--name={name}", f"--seeds={seeds}"]
    if target:
        arguments.append(f"--target={target}")
    if force:
        arguments.append("--force")
    for key, value in _items(overrides or {}, "overrides", '{"text.train.lr": 0.01}'):
        arguments.append(f"--set={key}={_as_yaml(value)}")
    if grid is not None:
        for key, values in _items(grid, "grid", '{"text.train.lr": [0.003, 0.01]}'):
            if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
                raise KilnlineError(f"grid: give {key} a list of values, as in [{values!r:.60}].")
            arguments.append(f"{key}={','.join(map(_as_yaml, values))}")
    _run_command(root, arguments)
    return name


def _items(mapping: Any, argument: str, example: str) -> Iterable[tuple[str, Any]]:
    if not isinstance(mapping, Mapping):
        raise KilnlineError(f"{argument}: found {mapping!r:.60}. Give a dict, as in {example}.")
    return mapping.items()


def _as_yaml(value: Any) -> str:
    """Serialise a param's value as the YAML that `--set` and a grid take."""
    text = json.dumps(value, ensure_ascii=False, default=_as_plain)
    is_word = isinstance(value, str) and value.isidentifier()
    if is_word and value.lower() not in ("true", "false", "null"):
        return value  # so that tables show muon, and not "muon"
    return text


def _as_plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays
        return value.tolist()
    raise KilnlineError(
        f"{value!r:.60} cannot be a param. Give a number, text, list or dict, and name a function "
        'of your own as "MODULE:NAME".'
    )


def _run_command(root: Path, arguments: list[str]) -> None:
    """Run a kilnline command in a project, print its output, and raise its error if it fails."""
    last_lines: deque[str] = deque(maxlen=_KEPT_LINES)
    with subprocess.Popen(
        [sys.executable, "-u", "-m", "kilnline", *arguments],
        cwd=root,
        env=os.environ | {ORIGIN_VARIABLE: str(root.absolute()), "PYTHONIOENCODING": "utf-8"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    ) as process:
        assert process.stdout
        try:
            for line in process.stdout:
                print(line, end="", flush=True)
                last_lines.append(line)
        except KeyboardInterrupt:  # a notebook may have interrupted only this process
            process.send_signal(signal.SIGINT)
            process.communicate()
            raise
    if process.returncode:
        _, has_message, message = "".join(["\n", *last_lines]).rpartition("\nerror: ")
        if not has_message:
            message = f"kilnline {arguments[0]} ended with status {process.returncode}. See above."
        raise KilnlineError(message.strip())
