"""How much of the physics each codec does for its model."""

from pathlib import Path

from kilnline.branches.physics.codecs.motion.codec import MotionCodec
from kilnline.branches.physics.codecs.registry import stored_codec
from kilnline.branches.physics.data.settings import FRAMES, IMPULSES, KICKS, MOTION

# A score means little without this, so every page that shows one says it.
_WORK = {
    MOTION: "moves bodies by inertia and gravity and says where the nearest things are, in an "
    "order that hints at contact, and the model decides whether they touch and what follows",
    FRAMES: "only writes positions and velocities as decimals, so all the physics is the model's",
    KICKS: "moves bodies by inertia and gravity, finds their contacts and measures them in each "
    "contact's own axes, so the model learns only the response",
    IMPULSES: "is a rigid-body solver with four formulas left out, so it does nearly all of the "
    "work and the model supplies only those",
}
_WORK_WITHOUT_NEIGHBOURS = (
    "moves bodies by inertia and gravity and gives their positions but no geometry, so every "
    "contact is the model's guess"
)


def who_does_what(folder: Path) -> str:
    """Return a sentence that names the folder's codec and says how much it does for the model."""
    name = stored_codec(folder)
    if name not in _WORK:
        return f"Its codec is the project's own, {name}, which may do some of the physics for it."
    if name == MOTION and not MotionCodec.load(folder).neighbours:
        return f"Its codec, {name}, {_WORK_WITHOUT_NEIGHBOURS}."
    return f"Its codec, {name}, {_WORK[name]}."
