"""Progress as a bar on a terminal, and as occasional plain lines in a log."""

import sys
import time
from typing import Self

from tqdm import tqdm

_LOG_SECONDS = 5.0


class Progress:
    def __init__(
        self, label: str, total: int | None, unit: str, *, shown: bool, done: int = 0
    ) -> None:
        self._label, self._total, self._unit = label, total, unit
        self._done, self._logged = done, time.monotonic()
        # The pace counts from the first advance, since compiling or starting workers delays it.
        self._first: tuple[float, int] | None = None
        self._logs = shown and not sys.stderr.isatty()
        self._bar = None
        if shown and not self._logs:
            self._bar = tqdm(desc=label, total=total, initial=done, unit=unit, dynamic_ncols=True)

    def advance(self, amount: int = 1, note: str = "") -> None:
        self._done += amount
        now = time.monotonic()
        self._first = started, initial = self._first or (now, self._done)
        if self._bar is not None:
            self._bar.set_postfix_str(note, refresh=False)
            self._bar.update(amount)
        elif self._logs and (now - self._logged >= _LOG_SECONDS or self._done == self._total):
            self._logged = now
            line = f"{self._label}: {self._unit} {self._done}"
            if self._total:
                line += f"/{self._total}"
            if self._total and self._done > initial:
                pace = (now - started) / (self._done - initial)
                line += f", {tqdm.format_interval(pace * (self._total - self._done))} left"
            print(f"{line}, {note}" if note else line, file=sys.stderr, flush=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
