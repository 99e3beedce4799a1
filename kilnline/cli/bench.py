"""Measure kilnline beside its peers on this machine. All rows take about three hours."""

import argparse
import contextlib
import dataclasses
import importlib
import importlib.util
import json
import sys
from pathlib import Path
from typing import Any

from kilnline.cli.options import add_device_option
from kilnline.core.errors import KilnlineError

# Each group's module and function, and the packages it needs beyond those for training.
_GROUPS = {
    "gpu": ("gpu", "prove", []),
    "stalls": ("stalls", "of_gpu_presets", []),
    "tokens": ("throughput", "tokens_per_second", ["accelerate"]),
    "peak": ("throughput", "share_of_peak", []),
    "architectures": ("throughput", "other_architectures", []),
    "mae": ("masked_images", "images_per_second", ["accelerate"]),
    "ingest": ("ingest", "scenes_per_second", ["datasets", "pymunk", "isal"]),
    "rollout": ("rollouts", "body_frames_per_second", []),
    "time-to-loss-text": ("text_race", "on_text", ["accelerate"]),
    "time-to-loss-best": ("text_race", "against_the_best", ["accelerate"]),
    "time-to-loss-scenes": ("time_to_loss", "on_scenes", ["accelerate"]),
}
# The parts of the group gpu. The most useful come first, in case a rented card's time runs out.
GPU_PARTS = (
    *("speed:text", "text", "speed:mae", "mae", "physics", "agent"),
    *("speed:physics", "speed:lora", "speed:moe", "float16", "moe", "mamba", "gru", "conv"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--only", nargs="+", choices=_GROUPS, metavar="GROUP", help=", ".join(_GROUPS)
    )
    parser.add_argument(
        "--parts",
        nargs="+",
        choices=GPU_PARTS,
        metavar="PART",
        help=f"with --only gpu, these parts in this order: {', '.join(GPU_PARTS)}",
    )
    add_device_option(parser)
    parser.add_argument("--json", action="store_true", help="print a list of rows")
    parser.add_argument(
        "--seconds", type=float, default=300.0, help="the peer's time to loss (300)"
    )
    parser.add_argument("--text", default="builtin", metavar="SOURCE", help="as text.source")
    parser.add_argument(
        "--data",
        type=Path,
        default=Path(".kilnline/bench"),
        metavar="DIR",
        help="where inputs are kept",
    )


def run(arguments: argparse.Namespace) -> None:
    if not arguments.seconds > 0:
        raise KilnlineError(f"--seconds is {arguments.seconds}. Give a time above 0.")
    if arguments.parts and "gpu" not in (arguments.only or ()):
        raise KilnlineError("--parts chooses among the parts of the group gpu. Add --only gpu.")
    from kilnline.bench.inputs import Inputs
    from kilnline.bench.rows import as_table, describe_hardware
    from kilnline.core.locations import check_location, is_absent
    from kilnline.engine.devices import pick_device
    from kilnline.scoring.tables import plain_table

    check_location(arguments.text, "--text")
    if is_absent(arguments.text):
        raise KilnlineError(f"--text: {arguments.text!r} does not exist. Give an existing path.")
    device = pick_device(arguments.device, "--device")
    parts = tuple(dict.fromkeys(arguments.parts or GPU_PARTS))
    inputs = Inputs(arguments.data.resolve(), device, arguments.seconds, arguments.text, parts)
    hardware = describe_hardware(inputs.device)
    rows = []
    for group in arguments.only or _GROUPS:
        rows += _measure(group, inputs)
    if arguments.json:
        records = [dataclasses.asdict(row) | {"hardware": hardware} for row in rows]
        print(json.dumps(records, indent=1))
    else:
        print(plain_table(as_table(rows, hardware)))
    failed = [row.name for row in rows if row.has_failed]
    if failed:
        raise KilnlineError(f"{', '.join(failed)} failed on this device. The rows say how.")


def _measure(group: str, inputs: Any) -> list[Any]:
    """Return a group's rows, or say which packages it lacks. Its progress goes to stderr."""
    from kilnline.bench.rows import as_line

    module, function, needed = _GROUPS[group]
    missing = [name for name in needed if importlib.util.find_spec(name) is None]
    rows = []
    if not missing:
        try:
            measure = getattr(importlib.import_module(f"kilnline.bench.{module}"), function)
            with contextlib.redirect_stdout(sys.stderr):
                for row in measure(inputs):
                    print(as_line(row), flush=True)
                    rows.append(row)
        except ModuleNotFoundError as error:  # making the scenes needs the simulator
            missing = [str(error.name)]
    if missing:
        print(f"{group} was not measured. Run: pip install {' '.join(missing)}", file=sys.stderr)
    return rows
