"""The codecs by name, and which of them a tokenizer folder or an export was made with."""

import inspect
from pathlib import Path

from kilnline.branches.physics.codecs.frames.codec import FRAMES_CODEC, FramesCodec
from kilnline.branches.physics.codecs.impulses.codec import IMPULSE_CODEC, ImpulseCodec
from kilnline.branches.physics.codecs.kicks.codec import Codec
from kilnline.branches.physics.codecs.motion.codec import MOTION_CODEC, MotionCodec
from kilnline.branches.physics.codecs.plugins.classes import PLUGIN_CODEC
from kilnline.branches.physics.codecs.plugins.functions import (
    CODEC_KEY,
    FUNCTION_CODEC,
    FunctionCodec,
)
from kilnline.branches.physics.codecs.text.codec import TextCodec
from kilnline.branches.physics.codecs.words.vocabulary import Vocabulary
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

WordCodec = Codec | ImpulseCodec
WORD_CODECS: dict[str, type[Codec] | type[ImpulseCodec]] = {KICKS: Codec, IMPULSES: ImpulseCodec}
_TEXT_CODECS: dict[str, type[MotionCodec] | type[FramesCodec]] = {
    MOTION: MotionCodec,
    FRAMES: FramesCodec,
}
_NAMES = {MOTION_CODEC.name: MOTION, FRAMES_CODEC.name: FRAMES, IMPULSE_CODEC.name: IMPULSES}


def stored_codec(folder: Path) -> str:
    """Its name in params. A damaged file counts as the first codec's, whose reader says so."""
    found = _stored_format(folder)
    for kind in (PLUGIN_CODEC, FUNCTION_CODEC):
        if found == kind.name:
            return str(kind.read(folder / CODEC_FILE)["name"])
    return _NAMES.get(found, KICKS)


def is_text_codec(name: str) -> bool:
    """Whether it shares the windows, the BPE and the decoding in `physics.text`."""
    if name in WORD_CODECS or name in _TEXT_CODECS:
        return name in _TEXT_CODECS
    return not inspect.isclass(load_plugin(name, CODEC_KEY).target)


def has_text_codec(folder: Path) -> bool:
    return stored_codec(folder) in _TEXT_CODECS or _stored_format(folder) == FUNCTION_CODEC.name


def new_text_codec(settings: TokenizerSettings) -> TextCodec:
    if settings.codec in _TEXT_CODECS:
        return _TEXT_CODECS[settings.codec].of(settings)
    return FunctionCodec.of(settings)


def stored_text_codec(folder: Path) -> TextCodec:
    name = stored_codec(folder)
    return _TEXT_CODECS[name].load(folder) if name in _TEXT_CODECS else FunctionCodec.load(folder)


def vocabulary_of(folder: Path) -> Vocabulary | None:
    """None for a codec that writes free text."""
    codec = WORD_CODECS.get(stored_codec(folder))
    return codec.vocabulary if codec else None


def _stored_format(folder: Path) -> str:
    stored = read_json(folder / CODEC_FILE)
    return str(stored.get("format")) if isinstance(stored, dict) else ""
