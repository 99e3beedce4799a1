"""The loss curves of several runs, overlaid. Seeds of one setting share a line and a band."""

import re
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean, stdev
from typing import Any, NamedTuple

from kilnline.report.charts import COLOURS, Figure, Series

SPREAD = "mean of seeds \N{PLUS-MINUS SIGN} 1 sd"  # says in a chart what its bands are
_MOST_DOTS = 40  # in a chart; more would hide the lines
_WIDE_RANGE = 4  # values of x that differ by this factor get a logarithmic axis

Training = Mapping[str, Any]  # as training.json holds it
BySeed = Sequence[tuple[float, Sequence[float]]]  # each x, with every seed's value there


class Curves(NamedTuple):
    """Runs that differ only in their seed, and so share an entry of the legend."""

    name: str
    style: int
    trainings: Sequence[Training]


def colour_of(name: str) -> int:
    """Return the colour of a run or a group of seeds, which is the same in every chart and table.

    It follows from the name alone, so nothing is stored and deleting a run changes no other's.
    Numbers count on through the colours, so that NAME-1 to NAME-8 all differ.
    """
    words = re.sub(r"[0-9]+", "", name)
    count = 0
    for number in re.findall(r"[0-9]+", name):
        count = 3 * count + int(number)  # NAME-1-seed0 to seed2 come before NAME-2-seed0
    return (zlib.crc32(words.encode(errors="replace")) + count) % COLOURS


def told_apart(colours: Iterable[int]) -> list[int]:
    """Return a style for each line of a chart: its colour, with a new dash if that is taken."""
    taken: Counter[int] = Counter()
    styles = []
    for colour in colours:
        styles.append(colour + COLOURS * taken[colour])
        taken[colour] += 1
    return styles


def overlaid_losses(curves: Sequence[Curves]) -> list[Figure]:
    """Chart the training loss, then the validation loss. By tokens, as a step has no fixed size."""
    lengths = [training["tokens"] for entry in curves for training in entry.trainings]
    figures = []
    for title, split in (("Training loss", "train"), ("Validation loss", "validation")):
        losses = [_losses(entry.trainings, split) for entry in curves]
        has_few_points = sum(map(len, losses)) <= _MOST_DOTS
        series = []
        for entry, by_seed in zip(curves, losses, strict=True):
            if not by_seed:
                continue
            drawn = mean_with_band(entry.name, entry.style, by_seed)
            if len(by_seed) == 1:  # neither a line nor a band would show
                [(tokens, values)] = by_seed
                drawn = replace(drawn, dots=[(tokens, value) for value in values])
            elif has_few_points:
                drawn = replace(drawn, dots=drawn.line)
            series.append(drawn)
        if series:
            label = f"loss, {SPREAD}" if any(drawn.band for drawn in series) else "loss"
            figures.append(Figure(title, "tokens", label, series, log_x=spans_widely(lengths)))
    return figures


def mean_with_band(name: str, style: int, by_seed: BySeed) -> Series:
    """Draw the mean of the seeds, and if there are several, a standard deviation to each side."""
    line = []
    band = []
    for x, values in by_seed:
        mean = fmean(values)
        spread = stdev(values) if len(values) > 1 else 0.0
        line.append((x, mean))
        band.append((x, mean - spread, mean + spread))
    has_seeds = any(len(values) > 1 for _, values in by_seed)
    return Series(name, style, line, band=band if has_seeds else [])


def spans_widely(xs: Sequence[float]) -> bool:
    """Whether these values read better on a logarithmic axis."""
    return bool(xs) and max(xs) >= _WIDE_RANGE * min(xs) > 0


def tokens_at(training: Training, step: int) -> int:
    """Return the tokens that a run had trained on after a step, taking all steps as equal."""
    return step * training["tokens"] // max(training["steps"], 1)


def _losses(trainings: Sequence[Training], split: str) -> BySeed:
    """Return the tokens and the runs' losses at each step that all of the runs logged."""
    logs = [
        {entry["step"]: entry["loss"] for entry in training[split] if "loss" in entry}
        for training in trainings
    ]
    if not logs:
        return []
    steps = [step for step in logs[0] if step > 0 and all(step in log for log in logs)]
    losses = []
    for step in steps:
        tokens = round(fmean(tokens_at(training, step) for training in trainings))
        losses.append((tokens, [log[step] for log in logs]))
    return losses
