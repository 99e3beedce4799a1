"""Validate params.yaml and its plug-ins, and say what memory and work training will need."""

import argparse
import math
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kilnline.project.params import Params


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")


def run(arguments: argparse.Namespace) -> None:
    from kilnline.core.plugins import load_plugin
    from kilnline.project.absent import absence_notes
    from kilnline.project.chains import is_in_step
    from kilnline.project.checks import check_project
    from kilnline.project.dependencies import plugin_names
    from kilnline.project.estimates import describe_cost

    params = check_project(Path.cwd(), arguments.set)
    lines = []
    for branch in params.branches.values():
        for name in plugin_names(branch):
            load_plugin(name, branch.name)
        number_bytes, room = _device_plan(params, branch.settings.train.precision)
        lines.append(describe_cost(branch, params.runtime, number_bytes, room))
        lines += branch.left_out_notes()
    for note in absence_notes(params.branches.values()):
        print(note)
    print(f"params.yaml is valid: preset {params.preset}, branches {', '.join(params.branches)}")
    print(*lines, sep="\n")
    if not arguments.set and not is_in_step(Path.cwd(), params):
        print("DVC does not know these branches yet. Run `kilnline init .` before `dvc repro`.")


def _device_plan(params: "Params", precision: str | None) -> tuple[int, float]:
    """Return the bytes of a number, and the bytes to plan for. Only a GPU needs torch for that."""
    from kilnline.engine.cost import GIB, usable_bytes

    runtime = params.runtime
    if runtime.device == "cpu" or params.preset != "gpu":
        number_bytes = 4 if precision in (None, "float32") else 2
        return number_bytes, usable_bytes((runtime.memory_gigabytes or math.inf) * GIB)
    from kilnline.engine.devices import pick_device, require_gpu
    from kilnline.engine.memory import device_room
    from kilnline.engine.precision import compute_type

    require_gpu(runtime.device)
    device = pick_device(runtime.device)
    return compute_type(precision, device).itemsize, device_room(device, runtime.memory_gigabytes)
