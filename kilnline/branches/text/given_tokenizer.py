"""A tokenizer.json of the user's own. Bits per byte are false unless it keeps all of the text."""

import json
import os
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from kilnline.core.errors import KilnlineError
from kilnline.tokens.bpe import SPECIAL_TOKENS, prepared, read_tokenizer_file, special_ids

_FIX = "Give a byte-level tokenizer, or remove the key to train one."
_MOST_UNUSED_IDS = 2**16


def read_given(path: Path) -> Tokenizer:
    """Read a tokenizer, whose ids stay as they are. Special tokens that it lacks get new ones."""
    tokenizer = read_tokenizer_file(path)
    stored = json.loads(path.read_bytes())
    place = f"text.tokenizer.file: {path.name}"
    if stored["model"].get("dropout"):
        raise KilnlineError(
            f"{place} has BPE dropout, so it encodes a text differently each time. Set its "
            '"dropout" to null.'
        )
    if isinstance(stored["model"]["vocab"], dict):
        filled = _with_gaps_filled(stored, place)
        if filled:
            stored["model"]["vocab"] = filled
            tokenizer = prepared(Tokenizer.from_str(json.dumps(stored)))
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS))
    if sorted(tokenizer.get_vocab().values()) != list(range(tokenizer.get_vocab_size())):
        raise KilnlineError(f"{place} lists a token twice, or gives two tokens one id. {_FIX}")
    return tokenizer


def _with_gaps_filled(stored: dict[str, Any], place: str) -> dict[str, int] | None:
    """Return the vocabulary with a token for each unused id, or None if no id is unused.

    `tokenizers` numbers new tokens from the count of the old, so with gaps two would share an id.
    """
    added = {token["content"]: token["id"] for token in stored.get("added_tokens") or ()}
    vocab = stored["model"]["vocab"] | added
    shared = [token_id for token_id, count in Counter(vocab.values()).items() if count > 1]
    if shared:
        raise KilnlineError(f"{place} gives the id {shared[0]} to two tokens. {_FIX}")
    size = max(vocab.values(), default=-1) + 1
    if size - len(vocab) > _MOST_UNUSED_IDS:
        raise KilnlineError(f"{place} has {len(vocab):,} tokens but ids up to {size:,}. {_FIX}")
    unused = sorted(set(range(size)) - set(vocab.values()))
    if not unused:
        return None
    return vocab | {f"<unused id {token_id}>": token_id for token_id in unused}


def encode_losslessly(
    tokenizer: Tokenizer, texts: Sequence[str], *, is_scored: bool
) -> list[list[int]]:
    """Encode texts, and refuse the tokenizer if one of them does not come back from its tokens.

    Text that is only trained on, and not scored, may come back in Unicode's composed form.
    """
    place = "text.tokenizer.file: the tokenizer"
    try:
        encodings = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
    except Exception as error:  # tokenizers raises bare Exceptions
        raise KilnlineError(f"{place} cannot encode the corpus ({error}). {_FIX}") from None
    encoded = [encoding.ids for encoding in encodings]
    special = set(special_ids(tokenizer))
    decoded = tokenizer.decode_batch(encoded, skip_special_tokens=False)
    for text, ids, back in zip(texts, encoded, decoded, strict=True):
        if back != text and (is_scored or back != unicodedata.normalize("NFC", text)):
            first_difference = len(os.path.commonprefix([text, back]))  # noqa: RUF071
            at = max(0, first_difference - 10)
            raise KilnlineError(
                f"{place} does not give the text back: {text[at : at + 30]!r} becomes "
                f"{back[at : at + 30]!r}. Its scores would be false. {_FIX}"
            )
        if any(token in text for token in SPECIAL_TOKENS) and not special.isdisjoint(ids):
            raise KilnlineError(
                f"{place} takes one of {', '.join(SPECIAL_TOKENS)} in the corpus's text for that "
                f"special token. {_FIX}"
            )
    return encoded
