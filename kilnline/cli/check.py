"""Validate params.yaml and its plug-ins, and say what memory and work training will need."""

import argparse
import math
from pathlib import Path
from typing import Any


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")


def run(arguments: argparse.Namespace) -> None:
    from kilnline.core.plugins import is_plugin, load_plugin
    from kilnline.project.estimates import describe_cost
    from kilnline.project.link import absence_notes, check_project

    params = check_project(Path.cwd(), arguments.set)
    for branch, settings in params.branches.items():
        for names in settings.modules().values():
            for name in filter(is_plugin, names):
                load_plugin(name, branch)
    for note in absence_notes(Path.cwd(), params):
        print(note)
    lines = [
        describe_cost(branch, settings, params.runtime, *_device_plan(params, settings))
        for branch, settings in params.branches.items()
    ]
    print(f"params.yaml is valid: preset {params.preset}, branches {', '.join(params.branches)}")
    print(*lines, sep="\n")


def _device_plan(params: Any, settings: Any) -> tuple[int, float]:
    """The bytes of a number, and the bytes to plan for. Only a GPU is worth importing torch for."""
    from kilnline.engine.cost import GIB, usable_bytes

    runtime, precision = params.runtime, settings.train.precision
    if runtime.device == "cpu" or params.preset != "gpu":
        room = usable_bytes((runtime.memory_gigabytes or math.inf) * GIB)
        return (4 if precision in (None, "float32") else 2), room
    from kilnline.engine.devices import pick_device, require_gpu
    from kilnline.engine.memory import device_room
    from kilnline.engine.precision import compute_type

    require_gpu(runtime.device)
    device = pick_device(runtime.device)
    return compute_type(precision, device).itemsize, device_room(device, runtime.memory_gigabytes)
