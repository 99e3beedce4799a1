"""Each codec's way from a scene store to a tokenizer and token files."""

from types import ModuleType

from kilnline.branches.physics.codecs.plugins import classes as plugin_codec
from kilnline.branches.physics.codecs.registry import WORD_CODECS, is_text_codec
from kilnline.branches.physics.codecs.text import corpus as text_corpus
from kilnline.branches.physics.codecs.words import corpus as word_corpus


def corpus_of(codec: str) -> ModuleType:
    """A module with `write_tokenizer` and `write_tokens`."""
    if is_text_codec(codec):
        return text_corpus
    return word_corpus if codec in WORD_CODECS else plugin_codec
