"""Finding a codec: by its name in params, or by the file in a tokenizer's folder or an export."""

import inspect
from pathlib import Path
from typing import Any

from kilnline.branches.physics.codecs.frames.codec import FRAMES_CODEC, FramesCodec
from kilnline.branches.physics.codecs.impulses.codec import IMPULSE_CODEC, ImpulseCodec
from kilnline.branches.physics.codecs.kicks.codec import KICK_CODEC, KickCodec
from kilnline.branches.physics.codecs.motion.codec import MOTION_CODEC, MotionCodec
from kilnline.branches.physics.codecs.plugins.classes import CLASS_CODEC, ClassCodec
from kilnline.branches.physics.codecs.plugins.code import CODEC_KEY
from kilnline.branches.physics.codecs.plugins.functions import FUNCTION_CODEC, FunctionCodec
from kilnline.branches.physics.data.settings import (
    CODEC_FILE,
    FRAMES,
    IMPULSES,
    KICKS,
    MOTION,
    TokenizerSettings,
)
from kilnline.core.files import read_json
from kilnline.core.plugins import load_plugin

WordCodec = KickCodec | ImpulseCodec
WORD_CODECS = (KICKS, IMPULSES)
_BUILT_IN: dict[str, Any] = {
    MOTION: MotionCodec,
    FRAMES: FramesCodec,
    KICKS: KickCodec,
    IMPULSES: ImpulseCodec,
}
_BY_FORMAT: dict[str, Any] = {
    MOTION_CODEC.name: MotionCodec,
    FRAMES_CODEC.name: FramesCodec,
    KICK_CODEC.name: KickCodec,
    IMPULSE_CODEC.name: ImpulseCodec,
    FUNCTION_CODEC.name: FunctionCodec,
    CLASS_CODEC.name: ClassCodec,
}


def new_codec(settings: TokenizerSettings) -> Any:
    """Build the codec that `settings.codec` names."""
    return _class_named(settings.codec).of(settings)


def load_codec(folder: Path) -> Any:
    """Open the codec that the folder was made with."""
    return _class_stored(folder).load(folder)


def stored_codec(folder: Path) -> str:
    """Return the folder's codec as params name it, without importing a project's own."""
    stored = _class_stored(folder)
    for name, built_in in _BUILT_IN.items():
        if stored is built_in:
            return name
    plugin_format = CLASS_CODEC if stored is ClassCodec else FUNCTION_CODEC
    return str(plugin_format.read(folder / CODEC_FILE)["name"])


def is_text_codec(name: str) -> bool:
    """Whether the codec writes plain text, and so uses the machinery in `codecs.text`."""
    return _class_named(name) in (MotionCodec, FramesCodec, FunctionCodec)


def _class_named(name: str) -> Any:
    if name in _BUILT_IN:
        return _BUILT_IN[name]
    plugin = load_plugin(name, CODEC_KEY)
    return ClassCodec if inspect.isclass(plugin.target) else FunctionCodec


def _class_stored(folder: Path) -> Any:
    """A file of no known format goes to the kicks codec, whose reader says what is wrong."""
    stored = read_json(folder / CODEC_FILE)
    format_name = str(stored.get("format")) if isinstance(stored, dict) else ""
    return _BY_FORMAT.get(format_name, KickCodec)
