"""Each codec's way from a scene store to a tokenizer and token files."""

from types import ModuleType

from kilnline.branches.physics.codecs.plugins import classes as class_corpus
from kilnline.branches.physics.codecs.registry import WORD_CODECS, is_text_codec
from kilnline.branches.physics.codecs.text import corpus as text_corpus
from kilnline.branches.physics.codecs.words import corpus as word_corpus


def corpus_of(codec: str) -> ModuleType:
    """Return the module whose `write_tokenizer` and `write_tokens` serve the codec's family."""
    if codec in WORD_CODECS:
        return word_corpus
    return text_corpus if is_text_codec(codec) else class_corpus
