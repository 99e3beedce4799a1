"""Guesses which key a user meant, when one is misspelt, in the wrong section, or both."""

import difflib
from collections.abc import Mapping
from typing import Any

from kilnline.config.schema import UnknownKey, value_at

# What other trainers call our keys.
_SYNONYMS = {
    "learning_rate": "lr",
    "max_iters": "steps",
    "num_train_epochs": "epochs",
    "gradient_accumulation_steps": "accumulation",
    "n_embd": "hidden",
    "d_model": "hidden",
    "hidden_size": "hidden",
    "n_layer": "layers",
    "num_hidden_layers": "layers",
    "seq_len": "block_size",
    "max_seq_length": "block_size",
    "context_length": "block_size",
}


def meant_key(error: UnknownKey, raw: Mapping[str, Any], keys: list[str]) -> str | None:
    """Return the dotted key that was probably meant. `raw` is params.yaml's content."""
    section = error.key.rpartition(".")[0]
    sibling = f"{section}.{error.meant}".lstrip(".") if error.meant else None
    value = value_at(raw, error.key)
    if sibling and isinstance(value, dict) and value:
        return sibling  # a misspelt section

    # In `train: {lr: 0.1}` the unknown key is `train`, but the user was after `lr`.
    typed = error.key
    while isinstance(value, dict) and value:
        child = next(iter(value))
        typed += f".{child}"
        value = value[child]
    name = _last_part(typed).lower().replace("-", "_")
    name = _SYNONYMS.get(name, name)

    names = [_last_part(key) for key in keys]
    if sibling and name not in names:
        return sibling
    close_names = difflib.get_close_matches(name, names, n=1, cutoff=0.8)
    candidates = [key for key in keys if _last_part(key) in close_names]
    nearest = difflib.get_close_matches(typed, candidates, n=1, cutoff=0)
    return nearest[0] if nearest else None


def _last_part(key: str) -> str:
    return key.rpartition(".")[2]
