"""A text model's export."""

from pathlib import Path

from kilnline.branches.text.data.lineage import lineage_of_run
from kilnline.core.files import read_json, write_json
from kilnline.export.language import export_language_model
from kilnline.export.settings import ExportSettings
from kilnline.tokens.bpe import load_tokenizer, options_of
from kilnline.tokens.chat import ChatFormat

_ABOUT = "A causal language model. It only continues text."
_USAGE = """
prompt = tokenizer("The", return_tensors="pt")
print(tokenizer.decode(model.generate(**prompt, max_new_tokens=30)[0], skip_special_tokens=True))
"""
_ABOUT_CHAT = "A causal language model with a chat template. `kilnline chat .` talks to it."
_USAGE_CHAT = """
messages = [{"role": "user", "content": "Hello."}]
prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
written = model.generate(**prompt, max_new_tokens=30)
print(tokenizer.decode(written[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True))
"""


def export_text(folder: Path, data: Path, settings: ExportSettings) -> None:
    tokenizer = load_tokenizer(data / "tokenizer")
    if options_of(tokenizer).get("chat_template"):
        export_language_model(folder, "text", data, settings, about=_ABOUT_CHAT, usage=_USAGE_CHAT)
        for token in sorted(ChatFormat(tokenizer).ends):
            _stop_at(token, folder / "generation_config.json")
    else:
        export_language_model(folder, "text", data, settings, about=_ABOUT, usage=_USAGE)
    lineage_of_run(data).write(folder)


def _stop_at(token: int, path: Path) -> None:
    """Make `generate` stop at a token that ends a turn, as a base model's config may not."""
    config = read_json(path) if path.exists() else {}
    ends = config.get("eos_token_id", token)
    if not isinstance(ends, list):
        ends = [ends]
    if token not in ends:
        write_json(path, config | {"eos_token_id": [*ends, token]})
