"""A training history as charts."""

from collections.abc import Mapping
from typing import Any

from kilnline.scoring.evaluation import Chart

_LOAD = "expert_load/"
_LAST_SHARE = 0.1


def training_curves(training: Mapping[str, Any]) -> list[Chart]:
    """A chart for each logged figure, with the train and validation series that it has."""
    logs = {split: training[split] for split in ("train", "validation")}
    names = dict.fromkeys(name for log in logs.values() for entry in log for name in entry)
    charts = []
    for name in names:
        if name == "step" or name.startswith(_LOAD):
            continue
        known = {
            split: {entry["step"]: entry[name] for entry in log if name in entry}
            for split, log in logs.items()
        }
        steps = sorted({step for values in known.values() for step in values})
        series: dict[str, list[Any]] = {
            split: [values.get(step) for step in steps] for split, values in known.items() if values
        }
        label = name.replace("_", " ")
        charts.append(Chart(label.capitalize(), "step", label, steps, series))
    return charts


def expert_loads(training: Mapping[str, Any]) -> dict[str, list[float]]:
    """For each layer, each expert's share of the tokens over the last tenth of training."""
    entries = training["train"][-max(1, round(_LAST_SHARE * len(training["train"]))) :]
    loads: dict[tuple[int, ...], float] = {}
    for entry in entries:
        for name, load in entry.items():
            if name.startswith(_LOAD):
                place = tuple(map(int, name.split("/")[1:]))
                loads[place] = loads.get(place, 0) + load / len(entries)
    layers: dict[str, list[float]] = {}
    for (layer, _), load in sorted(loads.items()):
        layers.setdefault(f"layer {layer}", []).append(load)
    return layers
