"""Continue scenes with an exported physics model."""

import argparse
import math
import sys
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

from kilnline.cli.options import add_model_options
from kilnline.core.errors import KilnlineError
from kilnline.core.unread import print_notes

if TYPE_CHECKING:
    import numpy as np

    from kilnline.api import SceneFile

_CONTEXT = 4
_ALL = "all"
_BODY_FRAMES_AT_ONCE = 500_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="an export folder, such as data/physics/export")
    parser.add_argument("scenes", type=Path, nargs="+", metavar="SCENE.jsonl")
    parser.add_argument(
        "--context",
        type=count_or_all,
        metavar="N",
        help=f"frames to read, or {_ALL} ({_CONTEXT}; 0 for a file that is only a header)",
    )
    parser.add_argument("--frames", type=int, default=30, metavar="M", help="frames to write (30)")
    parser.add_argument(
        "--scale", type=float, default=1.0, help="pixels in a unit of length: 100 for metres (1)"
    )
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--gif", action="store_true", help="also animate each prediction")
    add_model_options(parser)


def count_or_all(text: str) -> int | str:
    return text if text == _ALL else int(text)


def run(arguments: argparse.Namespace) -> None:
    if isinstance(arguments.context, int) and arguments.context < 0:
        raise KilnlineError(f"--context is {arguments.context}. Give 0 or more, or {_ALL}.")
    if arguments.frames < 1:
        raise KilnlineError(f"--frames is {arguments.frames}. Give 1 or more.")
    outputs = _output_paths(arguments.scenes, arguments.out)

    from kilnline.api import load_predictor
    from kilnline.branches.physics.model.doubts import naming_crowds, print_doubts
    from kilnline.branches.physics.model.predictor import require_scale
    from kilnline.core.processes import batches_by_size
    from kilnline.engine.devices import pick_device

    require_scale(arguments.scale, "--scale")
    notes = Counter[str]()
    files = [_read(path, arguments, notes) for path in arguments.scenes]
    print_notes(notes, "warning: ")
    scenes = [file.scene for file in files]
    places = [*map(str, arguments.scenes)]
    device = pick_device(arguments.device, "--device")
    predictor = load_predictor(arguments.model, device.type, arguments.trust_remote_code)
    print_doubts(places, scenes, predictor.ranges, arguments.scale, of_anchors=True)
    predictor.ranges = None  # it would warn again, without the names
    sizes = [len(scene.bodies) * arguments.frames for scene in scenes]
    for batch in batches_by_size(range(len(files)), sizes.__getitem__, _BODY_FRAMES_AT_ONCE):
        with naming_crowds([places[at] for at in batch]):
            given = [scenes[at] for at in batch]
            predictions = predictor.predict(given, arguments.frames, arguments.scale)
        for at, states in zip(batch, predictions, strict=True):
            _write(outputs[at], files[at], states, arguments)
    firsts = {scene.first_frame + len(scene.states) for scene in scenes}
    if len(firsts) == 1:
        span = f"frames {min(firsts)} to {min(firsts) + arguments.frames - 1}"
    else:
        span = f"the next {arguments.frames} frames"
    print(f"wrote {span} of {len(files)} scene(s) to {arguments.out}")


def _read(path: Path, arguments: argparse.Namespace, notes: Counter[str]) -> "SceneFile":
    from kilnline.branches.physics.sources.jsonl import MAX_BODY_FRAMES, has_frames, read_given

    context = arguments.context
    if context is None:
        context = _CONTEXT if has_frames(path) else 0
    file = read_given(path, None if context == _ALL else context, notes)
    most = MAX_BODY_FRAMES // len(file.scene.bodies)
    if arguments.frames > most:
        raise KilnlineError(
            f"--frames: {path} would have over {MAX_BODY_FRAMES:,} body-frames. Give at most "
            f"{most:,}, and go on from that output with --context {_ALL}."
        )
    return file


def _write(
    output: Path, file: "SceneFile", states: "np.ndarray", arguments: argparse.Namespace
) -> None:
    from kilnline.branches.physics.data.scene import filled_in, scaled_states
    from kilnline.branches.physics.scoring.examples import describe_rollout
    from kilnline.branches.physics.sources.jsonl import write_frames

    scene = file.scene
    scale = arguments.scale
    states, missing = filled_in(states, scene)
    if missing:
        print(
            f"warning: {output}: the model gave no usable state for {missing:,} body-frames. "
            "They hold the body's last given place, at rest.",
            file=sys.stderr,
        )
    decimals = 4 + max(0, math.ceil(math.log10(scale)))  # as fine as 4 decimals of a pixel
    write_frames(output, file.header, states, scene.first_frame + len(scene.states), decimals)
    if arguments.gif:
        from kilnline.report.animation import write_gif

        tracks = {"model": (scaled_states(states, scale), None)}
        rollout = describe_rollout(scene.scaled(scale), tracks)
        write_gif(Path(str(output).removesuffix(".gz")).with_suffix(".gif"), rollout)


def _output_paths(scenes: list[Path], folder: Path) -> list[Path]:
    name, count = Counter(scene.name for scene in scenes).most_common(1)[0]
    if count > 1:
        raise KilnlineError(f"{count} scenes are named {name}. Rename them, or run once for each.")
    for scene in scenes:
        if (folder / scene.name).resolve() == scene.resolve():
            raise KilnlineError(f"--out {folder} would overwrite {scene}. Choose another folder.")
    return [folder / scene.name for scene in scenes]
