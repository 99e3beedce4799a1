"""Which split a file belongs to, by the names that the Hugging Face Hub goes by."""

import re
from collections.abc import Sequence

MOST_UNREAD = 0.1  # the share of a folder's bytes that may be left unread without an error
_WORDS = {
    "train": "train|training",
    "val": "validation|valid|dev|val",
    "test": "test|testing|eval|evaluation",
}
_NAMES = {
    split: re.compile(rf"(?:^|[-._ 0-9])(?:{words})(?:$|[-._ 0-9])", re.IGNORECASE)
    for split, words in _WORDS.items()
}


def named_split(parts: Sequence[str]) -> str | None:
    """Return the split that a path below the source names. Its folders decide before its file."""
    for names in (parts[:-1], parts[-1:]):
        found = [split for split, pattern in _NAMES.items() if any(map(pattern.search, names))]
        if found:
            return found[-1]  # a name that says both is never trained on
    return None
