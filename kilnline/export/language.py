"""A language model's export: the transformers folder, its tokenizer, and ONNX and GGUF files."""

import importlib
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from kilnline.core.files import read_json, write_text
from kilnline.engine.history import TRAINING, TRAINING_FILE
from kilnline.export.checks import NOT_RUN, Check, checks_table, write_checks
from kilnline.export.folder import copy_files, describe_export
from kilnline.export.settings import WRITERS, ExportSettings
from kilnline.lm.architectures import PLUGIN_KEY
from kilnline.lm.models import load_with_tokenizer
from kilnline.scoring.tables import escape_markdown, markdown_table
from kilnline.tokens.bpe import CONFIG_FILE
from kilnline.tokens.packed import TokenFile, document_starts

_PROBES = 4
_PROBE_TOKENS = 48
_PLAIN_USAGE = """
ids = tokenizer({prompt!r}, return_tensors="pt").input_ids
longest = min(30, model.config.max_position_embeddings)
while ids.shape[1] < longest and ids[0, -1] != tokenizer.eos_token_id:
    likeliest = model(input_ids=ids).logits[0, -1].argmax()
    ids = ids.new_tensor([[*ids[0], likeliest]])
print(tokenizer.decode(ids[0], skip_special_tokens=True))
"""
_OWN_CODE = (
    " Its class is defined by the Python files in this folder, so load it with "
    "`trust_remote_code=True`. Without that, transformers refuses it or builds another model."
)


def export_language_model(
    folder: Path,
    branch: str,
    data: Path,
    settings: ExportSettings,
    *,
    about: str,
    usage: str,
    prompt: str = "The",
    is_partly_set: bool = False,
) -> None:
    """Fill `folder` from the stages' outputs in `data`, which is data/BRANCH.

    For the card, `usage` is Python that may use `model` and `tokenizer`, and `prompt` is the text
    with which the examples for the other formats start. `is_partly_set` says that a new model's
    weights were not all drawn at random; `about` should then say which were not.
    """
    copy_files(data / "model", folder)
    copy_files(data / "tokenizer", folder)
    config = read_json(folder / "config.json")
    # A class that transformers lacks has its source in the folder.
    trust = ", trust_remote_code=True" if "auto_map" in config else ""
    if trust and PLUGIN_KEY in config:  # it need not have `generate`
        usage = _PLAIN_USAGE.format(prompt=prompt)
    loading = (
        "from transformers import AutoModelForCausalLM, AutoTokenizer\n\n"
        f'model = AutoModelForCausalLM.from_pretrained("."{trust})\n'
        f'tokenizer = AutoTokenizer.from_pretrained("."{trust})\n'
    )
    params = TRAINING.read(folder / TRAINING_FILE)["params"]
    about += _origin(params.get("model", {}), is_partly_set)
    if trust:
        about += _OWN_CODE
    describe_export(folder, branch, data, about=about, usage=loading + usage.strip())
    if settings.formats:
        checks = _add_formats(folder, settings.formats, TokenFile(data / "tokens", "val"))
        write_checks(folder, checks)
        card = (folder / "README.md").read_text(encoding="utf-8")
        eos = read_json(folder / CONFIG_FILE)["eos_token"]
        sections = format_sections(settings.formats, prompt, eos, checks)
        write_text(folder / "README.md", f"{card}\n{sections}")


def _origin(params: Mapping[str, Any], is_partly_set: bool) -> str:
    if not params.get("checkpoint"):
        if is_partly_set:
            return " Only the weights that were not set by hand began at random."
        if params.get("init") == "bigram":
            return (
                " It began as a bigram model of its training text, with any attention heads of its "
                "first layer set by hand to look one or two tokens back (`model.init: bigram`)."
            )
        return " It began with random weights."
    merged = " Its LoRA is merged." if params["lora_rank"] else ""
    name = escape_markdown(params["checkpoint"])
    return f" It was tuned from {name}, whose licence applies.{merged}"


def _add_formats(folder: Path, formats: tuple[str, ...], held_out: TokenFile) -> list[Check]:
    model, tokenizer = load_with_tokenizer(folder)
    probes = _probes(held_out)
    checks = []
    for name, module in WRITERS.items():
        if name in formats:
            writer = importlib.import_module(module)
            checks += writer.add_files(folder, model, tokenizer, probes)
    return checks


def _probes(held_out: TokenFile) -> torch.Tensor:
    """Return rows of tokens from the starts of documents, with room in the context for one more."""
    size = min(_PROBE_TOKENS, held_out.block_size - 1)
    starts = np.flatnonzero(document_starts(held_out.flags[: 2**20]))
    chosen = starts[np.arange(_PROBES) * len(starts) // _PROBES]
    tokens = held_out.tokens.take(chosen[:, None] + np.arange(size), mode="wrap")
    return torch.from_numpy(np.array(tokens, np.int64))


_ONNX = """## ONNX

`model.onnx` needs neither torch nor transformers. This decodes greedily:

```python
import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
import numpy as np
import onnxruntime
from tokenizers import Tokenizer

tokenizer = Tokenizer.from_file("tokenizer.json")
tokenizer.encode_special_tokens = True
session = onnxruntime.InferenceSession("model.onnx")
states = session.get_inputs()[2:]
past = [np.zeros([dict(batch=1, past=0).get(n, n) for n in s.shape], np.float32) for s in states]
ids = new = tokenizer.encode({prompt!r}).ids
for _ in range(30):
    inputs = dict(input_ids=np.array([new]), attention_mask=np.ones((1, len(ids)), np.int64))
    logits, *past = session.run(None, inputs | {{s.name: p for s, p in zip(states, past)}})
    new = [int(logits[0, -1].argmax())]
    ids = ids + new
    if new == [tokenizer.token_to_id({eos!r})]:
        break
print(tokenizer.decode(ids))
```"""

_GGUF = """## GGUF

`model-f16.gguf` and `model-q8_0.gguf` each hold the weights and the tokenizer. This continues a
text with llama.cpp. Without `-no-cnv`, a model with a chat template would start a conversation.

```sh
llama-completion --model model-f16.gguf --prompt {prompt} --predict 30 --temp 0 -no-cnv
```"""

# llama.cpp undoes these. On one line, a prompt cannot close the code block.
_ESCAPES = str.maketrans({"\\": "\\\\", "\n": "\\n", "\r": "\\r"})


def format_sections(formats: tuple[str, ...], prompt: str, eos: str, checks: list[Check]) -> str:
    sections = []
    if "onnx" in formats:
        sections.append(_ONNX.format(prompt=prompt, eos=eos))
    if "gguf" in formats:
        sections.append(_GGUF.format(prompt=shlex.quote(prompt.translate(_ESCAPES))))
        if all(check.run_in != "llama.cpp" for check in checks):
            sections.append(NOT_RUN)
    table = checks_table(checks)
    return "\n\n".join([*sections, f"## {table.title}", markdown_table(table)]) + "\n"
