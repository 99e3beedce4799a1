"""The model that a command names: an export, a run, a transformers folder or a Hub model."""

from typing import Any

from tokenizers import Tokenizer

from kilnline.export.folder import EXPORT_FILE, read_export
from kilnline.lm.locate import find_model
from kilnline.lm.pretrained import load_pretrained
from kilnline.tokens.pretrained import open_tokenizer


def open_model(
    name: str,
    device: Any,
    *,
    trust_remote_code: bool,
    branches: tuple[str, ...] = ("text", "agent"),
) -> tuple[Any, Tokenizer]:
    """Load a model and its tokenizer by name. An export must be from one of `branches`."""
    folder = find_model(name, "text", "MODEL").folder
    if (folder / EXPORT_FILE).exists():
        read_export(folder, *branches)
    tokenizer = open_tokenizer(folder, name)
    model = load_pretrained(folder, tokenizer, name, trust_remote_code=trust_remote_code)
    return model.to(device), tokenizer
