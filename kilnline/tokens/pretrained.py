"""The tokenizer of a model that was trained before, by us or by anyone."""

import json
import re
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from kilnline.core.errors import KilnlineError
from kilnline.core.files import read_json
from kilnline.core.formats import EXPORT_FILE
from kilnline.tokens.bpe import (
    CONFIG_FILE,
    FOREIGN,
    TOKENIZER_CONFIG,
    load_tokenizer,
    prepared,
    set_options,
)

_VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt", "*.model")


def open_tokenizer(folder: Path, place: str) -> Tokenizer:
    """Load a model's tokenizer. If it has no pad or start token, its end token stands in.

    A new token would be no use, since the model has no vector for it.
    """
    if _is_ours(folder):
        return load_tokenizer(folder)
    fix = "Save the model's tokenizer into its folder, with `save_pretrained`."
    if not any(any(folder.glob(pattern)) for pattern in _VOCABULARIES):
        raise KilnlineError(f"{place}: the model comes without a tokenizer. {fix}")
    import transformers

    try:
        found = transformers.AutoTokenizer.from_pretrained(
            folder, trust_remote_code=False, local_files_only=True
        )
        tokenizer = prepared(Tokenizer.from_str(found.backend_tokenizer.to_str()))
    except Exception as error:  # tokenizers raises bare Exceptions
        reason = str(error).strip().partition("\n")[0]
        raise KilnlineError(f"{place}: cannot load its tokenizer ({reason}). {fix}") from None
    eos = found.eos_token or _end_in_config(folder, tokenizer) or found.bos_token or found.sep_token
    if eos is None:
        raise KilnlineError(
            f"{place}: its tokenizer has no token that ends a text. Name one as `eos_token` in "
            f"{CONFIG_FILE}."
        )
    roles = {
        "pad_token": found.pad_token or eos,
        "bos_token": found.bos_token or eos,
        "eos_token": eos,
    }
    template = _single_template(found.chat_template or _processor_template(folder))
    if template:
        template = _with_own_tokens(template, found.special_tokens_map, roles)
    options = {"split_special_tokens": False, "chat_template": template, FOREIGN: True}
    set_options(tokenizer, **roles, **options)
    return tokenizer


def _is_ours(folder: Path) -> bool:
    config = folder / CONFIG_FILE
    if not config.is_file():
        # An export that has lost this file would otherwise pass for a stranger's, with other roles.
        return (folder / EXPORT_FILE).exists()
    return read_json(config).get("format") == TOKENIZER_CONFIG.name


def _processor_template(folder: Path) -> str | None:
    """A multimodal model may keep its template only in its processor's file."""
    path = folder / "chat_template.json"
    return read_json(path).get("chat_template") if path.is_file() else None


def _single_template(template: str | dict[str, str] | None) -> str | None:
    """Join named templates into one that chooses between them as transformers does."""
    if not isinstance(template, dict):
        return template
    if not {"default", "tool_use"} <= set(template):
        return template.get("default")
    # Jinja drops a template's last line break, and the first one after a tag.
    with_tools, default = (template[name].removesuffix("\n") for name in ("tool_use", "default"))
    return (
        "{% if tools %}\n" + with_tools + "{{ '' }}{% else %}\n" + default + "{{ '' }}{% endif %}"
    )


def _with_own_tokens(template: str, own: dict[str, Any], roles: dict[str, str]) -> str:
    """Make a template that names special tokens write what it wrote for the model's own tokenizer.

    Ours has only the three roles, and has filled those that were vacant.
    """
    lines = []
    for name in sorted({*own, *roles}):
        token = own.get(name) or ""
        if token != roles.get(name, "") and re.search(rf"\b{name}\b", template):
            lines.append(f"{{% set {name} = {json.dumps(token, ensure_ascii=False)} %}}\n")
    return "".join(lines) + template


def _end_in_config(folder: Path, tokenizer: Tokenizer) -> str | None:
    match read_json(folder / "config.json").get("eos_token_id"):
        case int(token) | [int(token), *_] if token >= 0:
            return tokenizer.id_to_token(token)
    return None
