"""Extra metrics: the user's own functions, which `evaluate.metrics` names."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from kilnline.core.plugins import Plugin, load_plugin
from kilnline.scoring.evaluation import Evaluation, Table


def with_extra_metrics(
    evaluation: Evaluation,
    metrics: dict[str, Any],
    names: Sequence[str],
    **offered: Callable[[], Any],
) -> tuple[Evaluation, dict[str, Any]]:
    """Run the user's metric functions, and add their values to the evaluation and its metrics.

    `offered` maps the name of each possible argument to a function that makes it, so that only
    the arguments which a metric asks for are made.
    """
    if not names:
        return evaluation, metrics
    extra: dict[str, float] = {}
    for name in names:
        plugin = load_plugin(name, "evaluate.metrics")
        for label, value in _measured(plugin, offered).items():
            if label in extra:
                raise plugin.error(f"gives {label!r}, as an earlier metric does. Rename one.")
            extra[label] = value
    table = Table("Extra metrics", ["metric", "value"], [[*pair] for pair in extra.items()])
    first, *others = evaluation.tables
    evaluation = replace(evaluation, tables=[first, table, *others], extra=extra)
    return evaluation, {**metrics, "extra": extra}


def _wanted_arguments(plugin: Plugin, offered: Sequence[str]) -> list[str]:
    """Return the offered names that the function has as parameters, or all if it has **kwargs."""
    wanted: set[str] = set()
    for name, parameter in inspect.signature(plugin.target).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            wanted.update(offered)
        elif parameter.kind is parameter.VAR_POSITIONAL:
            continue
        elif name in offered:
            wanted.add(name)
        elif parameter.default is parameter.empty:
            raise plugin.error(f"takes {name!r}. Choose parameters from {', '.join(offered)}.")
    return [name for name in offered if name in wanted]


def _measured(plugin: Plugin, offered: Mapping[str, Callable[[], Any]]) -> dict[str, float]:
    """Call one metric function. A lone number is labelled with the function's name."""
    inputs = {}
    for name in _wanted_arguments(plugin, list(offered)):
        inputs[name] = offered[name]()
    torch.manual_seed(0)  # so that a metric which samples gives the same bytes in every run
    with torch.no_grad():
        result = plugin(**inputs)
    values = result if isinstance(result, Mapping) else {plugin.name.partition(":")[2]: result}
    try:
        numbers = {str(label): float(value) for label, value in values.items()}
    except (TypeError, ValueError, RuntimeError):
        numbers = {}
    if not numbers or not all(map(math.isfinite, numbers.values())):
        raise plugin.error(f"returned {result!r:.60}. Return a finite number, or a dict of them.")
    return numbers
