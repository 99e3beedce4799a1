"""A benchmark's results, and how they are shown."""

import platform
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from kilnline.core.processes import available_cores
from kilnline.scoring.evaluation import Cell, Table


@dataclass(frozen=True)
class Row:
    name: str
    unit: str
    ours: float
    peer: float
    ratio: float  # higher is better
    note: str = ""
    ours_spread: float | None = None  # the range of the rounds, as a share of their median
    peer_spread: float | None = None
    least_ratio: float | None = None  # only for a check of correctness, which fails below it

    @property
    def has_failed(self) -> bool:
        return self.least_ratio is not None and not self.ratio >= self.least_ratio  # NaN fails


def failed_row(name: str, reason: str) -> Row:
    return Row(name, "runs to its end", ours=0, peer=1, ratio=0, note=reason, least_ratio=1)


def rate_row(
    name: str, unit: str, ours: Sequence[float], peer: Sequence[float], note: str = ""
) -> Row:
    """Compare the medians of the rates that each side reached in its rounds."""
    our_rate = statistics.median(ours)
    peer_rate = statistics.median(peer)
    ratio = our_rate / peer_rate
    return Row(name, unit, our_rate, peer_rate, ratio, note, _spread(ours), _spread(peer))


def _spread(values: Sequence[float]) -> float | None:
    return (max(values) - min(values)) / statistics.median(values) if len(values) > 1 else None


def as_line(row: Row) -> str:
    """Word a row for the log, which is all that a run that is cut short leaves."""
    figures = f"ours {row.ours:,.6g}, peer {row.peer:,.6g} ({row.unit}), ratio {row.ratio:.3f}"
    note = _note(row)
    return f"{row.name}: {figures}; {note}" if note else f"{row.name}: {figures}"


def as_table(rows: Sequence[Row], hardware: str) -> Table:
    columns = ["name", "unit", "ours", "spread", "peer", "spread", "ratio", "note"]
    return Table(hardware, columns, [_cells(row) for row in rows])


def _note(row: Row) -> str:
    if row.has_failed:
        return f"FAILED, as the ratio is below {row.least_ratio:g}: {row.note}"
    return row.note


def _cells(row: Row) -> list[Cell]:
    ours: list[Cell] = [row.ours, _percent(row.ours_spread)]
    peer: list[Cell] = [row.peer, _percent(row.peer_spread)]
    return [row.name, row.unit, *ours, *peer, round(row.ratio, 3), _note(row)]


def _percent(share: float | None) -> str | None:
    return None if share is None else f"{share:.0%}"


def describe_hardware(device: torch.device) -> str:
    listing = Path("/proc/cpuinfo")
    lines = listing.read_text().splitlines() if listing.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    processor = f"{available_cores()} cores of {names[0] if names else platform.machine()}"
    accelerator = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return f"{processor}, device {accelerator}, torch {torch.__version__}"
