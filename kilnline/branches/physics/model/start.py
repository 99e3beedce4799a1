"""The tokenizer of the model that a run starts from: a physics export, or any language model."""

from tokenizers import Tokenizer

from kilnline.branches.physics.codecs.registry import WORD_CODECS, stored_codec
from kilnline.branches.physics.data.settings import CODEC_FILE, FRAMES, MOTION
from kilnline.core.errors import KilnlineError
from kilnline.lm.locate import find_model
from kilnline.tokens.pretrained import open_tokenizer

_KEY = "physics.model.checkpoint"


def checkpoint_tokenizer(name: str, codec: str) -> Tokenizer:
    """Return the checkpoint's tokenizer, after checking that the model can read this codec."""
    folder = find_model(name, "physics", _KEY, weights=()).folder
    if (folder / CODEC_FILE).is_file():
        trained_with = stored_codec(folder)
        if trained_with != codec:
            raise KilnlineError(
                f"{_KEY}: {name} reads scenes as the codec {trained_with} writes them. Set "
                f"physics.tokenizer.codec to {trained_with}."
            )
    elif codec in WORD_CODECS:
        raise KilnlineError(
            f"{_KEY}: {name} is no physics model, and {codec} needs a token for each of its own "
            f"words. Set physics.tokenizer.codec to {MOTION} or {FRAMES}."
        )
    return open_tokenizer(folder, _KEY)
