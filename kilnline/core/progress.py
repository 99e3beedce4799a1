"""Progress as a bar on a terminal, and as occasional plain lines in a log.

A stage of `kilnline run` writes to a pipe. It relays its progress there, and the run draws the bar.
"""

import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

from tqdm import tqdm

RELAY_VARIABLE = "KILNLINE_RELAY_PROGRESS"
_RELAYED = "\x1eprogress "
_LOG_SECONDS = 5.0
_RELAY_SECONDS = 0.2


def say(line: str) -> None:
    """Write a whole line on stderr, above any bars, from any thread."""
    tqdm.write(f"{line}\n", sys.stderr, end="")
    sys.stderr.flush()


class Progress:
    """Counts work towards a total, and shows that in the way which suits where stderr goes."""

    def __init__(
        self, label: str, total: int | None, unit: str, *, shown: bool, done: int = 0
    ) -> None:
        self._label = label
        self._total = total
        self._unit = unit
        self._done = done
        self._logged = time.monotonic()
        # The pace counts from the first advance, since compiling or starting workers delays it.
        self._first: tuple[float, int] | None = None  # its time, and the count after it
        self._logs = shown and not sys.stderr.isatty()
        self._relays = self._logs and bool(os.environ.get(RELAY_VARIABLE))
        self._bar = _bar(label, total, unit, done) if shown and not self._logs else None
        if self._relays:
            self._relay("")

    def advance(self, amount: int = 1, note: str = "") -> None:
        self._done += amount
        now = time.monotonic()
        if self._first is None:
            self._first = (now, self._done)
        if self._bar is not None:
            self._bar.set_postfix_str(note, refresh=False)
            self._bar.update(amount)
            return
        is_last = self._done == self._total
        is_due = now - self._logged >= (_RELAY_SECONDS if self._relays else _LOG_SECONDS)
        if not self._logs or not (is_due or is_last):
            return
        self._logged = now
        if self._relays and not is_last:  # the last line stays on the screen
            self._relay(note)
        else:
            self._log(note, now)

    def _log(self, note: str, now: float) -> None:
        assert self._first is not None
        started, done_at_start = self._first
        line = f"{self._label}: {self._unit} {self._done}"
        if self._total:
            line += f"/{self._total}"
        if self._total and self._done > done_at_start:
            pace = (now - started) / (self._done - done_at_start)
            line += f", {tqdm.format_interval(pace * (self._total - self._done))} left"
        say(f"{line}, {note}" if note else line)

    def _relay(self, note: str) -> None:
        say(_RELAYED + json.dumps([self._label, self._total, self._unit, self._done, note]))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
        if self._relays:
            say(_RELAYED + json.dumps([self._label]))  # a label alone closes its bar


@contextmanager
def relayed_bars(prefix: str) -> Iterator[Callable[[str], str]]:
    """Yield a function that draws the progress in a stage's line, and returns the rest of it."""
    bars: dict[str, Any] = {}

    def draw(line: str) -> str:
        rest, _, message = line.partition(_RELAYED)
        try:
            label, *state = json.loads(message)
        except ValueError:  # an ordinary line, or one that a kill cut short
            return rest
        if state:
            total, unit, done, note = state
            if label not in bars:
                bars[label] = _bar(prefix + label, total, unit, done, leave=False)
            bars[label].set_postfix_str(note, refresh=False)
            bars[label].update(done - bars[label].n)
        elif label in bars:
            bars.pop(label).close()
        return rest

    try:
        yield draw
    finally:
        for bar in bars.values():
            bar.close()


def _bar(label: str, total: int | None, unit: str, done: int, *, leave: bool = True) -> Any:
    # tqdm draws nothing on a terminal that states no size, as a container's may.
    has_size = all(os.get_terminal_size(sys.stderr.fileno()))
    size: dict[str, Any] = {"dynamic_ncols": True} if has_size else {"ncols": 100, "nrows": 24}
    return tqdm(desc=label, total=total, initial=done, unit=unit, leave=leave, miniters=1, **size)
