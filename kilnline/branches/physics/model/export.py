"""A physics model's export, which holds its codec too."""

import shutil
from pathlib import Path
from typing import NamedTuple

from kilnline.branches.physics.codecs.motion import continue_scene
from kilnline.branches.physics.codecs.plugins.code import record_code
from kilnline.branches.physics.codecs.registry import stored_codec
from kilnline.branches.physics.data.scene import SEGMENT_RADIUS
from kilnline.branches.physics.data.settings import FRAMES, IMPULSES, KICKS, MOTION
from kilnline.branches.physics.data.store import SceneStore
from kilnline.branches.physics.model.ranges import RANGES_KEY, ranges_of, ranges_table
from kilnline.branches.physics.model.trained import trained_by_run
from kilnline.core.files import write_text
from kilnline.export.folder import EXPORT, EXPORT_FILE
from kilnline.export.language import export_language_model
from kilnline.export.settings import ExportSettings
from kilnline.scoring.tables import markdown_table

_ALONE = " `kilnline predict` rolls whole scenes forward with this folder alone."
_USAGE = """
# {comment}
prompt = tokenizer({prompt!r}, return_tensors="pt")
print(tokenizer.decode(model.generate(**prompt, max_new_tokens={tokens})[0]))
"""


class _Card(NamedTuple):
    about: str
    prompt: str
    comment: str
    tokens: int = 8


_CARDS = {
    MOTION: _Card(
        "A language model that reads a line about one body of a 2D scene, and writes what happens "
        f"to that body in the next frame.{_ALONE} So does `python continue_scene.py SCENE.jsonl`, "
        "which needs only transformers and numpy.",
        "disc 33 wall 13 8 10 40 0 -34 0 47 moves 0 -13 0 -47 0 >",
        'A disc falls onto a floor. The answer should be an upward push, near " push 0 50 0 0 0".',
        7,
    ),
    IMPULSES: _Card(
        "A small language model that reads how two rigid bodies meet at one contact or joint in a "
        "2D scene, and writes the impulse between them. Its codec finds the contacts and has the "
        "structure of a rigid-body solver, so the model supplies only the laws of bounce, "
        f"friction, overlap and joints.{_ALONE}",
        " h El a Ja",
        'A hit with elasticity 0.5. The impulse should be near 1.5 times the speed: " Hx".',
        2,
    ),
    KICKS: _Card(
        "A small language model that reads what one rigid body touches in a 2D scene and writes "
        f"how its motion changes in one frame.{_ALONE}",
        " o q",
        '" o" is a disc and " q" asks what happens. Touching nothing, it should fall freely: " f".',
    ),
    FRAMES: _Card(
        "A small language model that continues 2D scenes written as decimal text, frame by "
        f"frame.{_ALONE}",
        "Type: pong\nGravity: (0, 0)\nTimestep: 0.01667\nFrame 1: in motion\n",
        "After a header, each frame has a line for each body.",
        40,
    ),
}
_PLUGIN_CARD = _Card(
    "A small language model, trained on 2D scenes as a codec of its project writes them. "
    "`kilnline predict` needs that codec, so run it in the project.",
    "",
    "A prompt of the codec goes here.",
)
_UNITS = (
    "Lengths are in pixels, with y up, time is in seconds and angles are in radians. Gravity on "
    "Earth is 981 px/s^2, so a pixel stands for a centimetre: give `--scale 100` for scenes in "
    f"metres. A static segment has a radius of {SEGMENT_RADIUS:g} px, unless it gives its own. "
    "`kilnline predict` warns about a scene that lies well outside these ranges."
)
_MOST_SCENES = 2000  # whose ranges are measured


def export_physics(folder: Path, data: Path, settings: ExportSettings) -> None:
    card = _CARDS.get(stored_codec(data / "tokenizer"), _PLUGIN_CARD)
    usage = _USAGE.format(**card._asdict())
    export_language_model(
        folder, "physics", data, settings, about=card.about, usage=usage, prompt=card.prompt
    )
    if card is _PLUGIN_CARD:
        record_code(folder)
    if card is _CARDS[MOTION]:
        shutil.copyfile(continue_scene.__file__, folder / "continue_scene.py")
    trained_by_run(data / "dataset").save(folder)
    _add_ranges(folder, SceneStore(data / "dataset", "train"))


def _add_ranges(folder: Path, store: SceneStore) -> None:
    """Record the training scenes' ranges in the manifest, and as a section of the model card."""
    ranges = ranges_of(store.read(store.first(_MOST_SCENES)))
    manifest = EXPORT.read(folder / EXPORT_FILE)
    EXPORT.write(folder / EXPORT_FILE, manifest | {RANGES_KEY: ranges})
    section = f"## Units\n\n{_UNITS}\n\n{markdown_table(ranges_table(ranges))}\n\n"
    card = (folder / "README.md").read_text(encoding="utf-8")
    write_text(folder / "README.md", card.replace("\n## Usage\n", f"\n{section}## Usage\n", 1))
