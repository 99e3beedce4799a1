"""Fragments of a scene's document as tokens, for our own tokenizer or for anyone's."""

import re
from collections.abc import Iterable

from tokenizers import Tokenizer

from kilnline.tokens.bpe import FOREIGN, options_of, special_ids

HEADER_SHARE = 4  # a header takes at most one part in so many of a window


def encode(tokenizer: Tokenizer, fragments: Iterable[str]) -> list[list[int]]:
    """Tokenize each fragment as it would be in the middle of a text."""
    if not options_of(tokenizer).get(FOREIGN):
        return _ids(tokenizer, fragments)
    # Some tokenizers put a space before a text. After a newline they do not.
    fragments = list(fragments)
    (newline,) = _ids(tokenizer, ["\n"])
    after_newline = _ids(tokenizer, (f"\n{fragment}" for fragment in fragments))
    encoded = []
    for fragment, tokens in zip(fragments, after_newline, strict=True):
        if tokens[: len(newline)] == newline:
            encoded.append(tokens[len(newline) :])
        else:  # the newline merged with the fragment's start
            encoded += _ids(tokenizer, [fragment])
    return encoded


def _ids(tokenizer: Tokenizer, texts: Iterable[str]) -> list[list[int]]:
    encodings = tokenizer.encode_batch_fast(list(texts), add_special_tokens=False)
    return [encoding.ids for encoding in encodings]


def split_lines(text: str) -> list[str]:
    """Split at newlines and keep them. Unlike in `str.splitlines`, nothing else ends a line."""
    return re.findall(r"[^\n]*\n|[^\n]+", text)


def header_tokens(tokenizer: Tokenizer, header: str, block_size: int) -> tuple[list[int], bool]:
    """Return <bos> and as many of the header's lines as have room, and whether that is all."""
    tokens = [special_ids(tokenizer)[1]]
    for line in encode(tokenizer, split_lines(header)):
        if len(tokens) + len(line) > block_size // HEADER_SHARE:
            return tokens, False
        tokens += line
    return tokens, True


def token_texts(tokenizer: Tokenizer) -> list[str]:
    """Return what each token adds to a text. A special token adds nothing."""
    (newline,) = _ids(tokenizer, ["\n"])
    before = len(tokenizer.decode(newline))
    texts = tokenizer.decode_batch([[*newline, at] for at in range(tokenizer.get_vocab_size())])
    return [text[before:] for text in texts]


def number_tokens(texts: list[str]) -> dict[int, float]:
    """Map each token that is a whole number after a space to its value, from the least upwards.

    Where a tokenizer keeps the minus sign apart, that sign stands for all negative numbers.
    """
    values = {
        token: -0.5 if text == " -" else float(text)
        for token, text in enumerate(texts)
        if re.fullmatch(r" (-|-?[0-9]+)", text)
    }
    return dict(sorted(values.items(), key=lambda item: item[1]))
