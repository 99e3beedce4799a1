"""A run's curves, written while it trains: CSV for `dvc plots`, and events for TensorBoard."""

import functools
import threading
import time
from pathlib import Path
from typing import Any

from kilnline.engine.history import History, write_curves

_CSV_SECONDS = 5.0  # the CSV files are written whole, so not for every entry


class Curves:
    """Shows a history as it grows. Give None for a folder that should get nothing."""

    def __init__(self, history: History, events: Path | None, reports: Path | None) -> None:
        self._history = history
        self._events = events
        self._reports = reports
        self._csv_time = 0.0
        self._writer: Any = None
        self._shown = {"train": 0, "validation": 0}  # how many entries the writer has been given
        if events:
            self._start_events(events)

    def update(self, *, now: bool = False) -> None:
        """Add the history's new entries. With `now`, the CSV files do not wait for their turn."""
        if self._reports and (now or time.monotonic() - self._csv_time >= _CSV_SECONDS):
            write_curves(self._history, self._reports)
            self._csv_time = time.monotonic()
        if self._events and self._events.is_dir():
            self._add_events()
        elif self._events:  # the user has cleared old curves during this run
            self._start_events(self._events)

    def close(self) -> None:
        if self._writer:
            self._writer.close()

    def _start_events(self, folder: Path) -> None:
        """Replace the folder's events with the history, so a resumed run shows each step once."""
        # Imported here, as other ranks and runs without TensorBoard need not wait for it.
        from torch.utils.tensorboard import SummaryWriter

        _silence_writer_threads()
        self.close()
        for file in folder.glob("events.out.tfevents.*"):
            file.unlink(missing_ok=True)
        self._writer = SummaryWriter(str(folder))
        self._shown = dict.fromkeys(self._shown, 0)
        self._add_events()

    def _add_events(self) -> None:
        for part, shown in self._shown.items():
            entries = getattr(self._history, part)
            for entry in entries[shown:]:
                for name, value in entry.items():
                    if name != "step":
                        self._writer.add_scalar(f"{part}/{name}", value, entry["step"])
            self._shown[part] = len(entries)
        self._writer.flush()


@functools.cache
def _silence_writer_threads() -> None:
    """Keep a full disk from printing a traceback. The writer's `flush` raises that error anyway."""
    usual_hook = threading.excepthook

    def hook(failure: Any) -> None:
        if not type(failure.thread).__module__.startswith("tensorboard."):
            usual_hook(failure)

    threading.excepthook = hook
