"""A language model's export: the transformers folder, its tokenizer, and ONNX and GGUF files."""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer

from kilnline.core.export_settings import LLAMA_SERVER_VARIABLE, ExportSettings, find_llama_server
from kilnline.core.files import read_json, write_text
from kilnline.export.card_sections import NOT_RUN, format_sections
from kilnline.export.checks import Check, write_checks
from kilnline.export.folder import copy_files, describe_export
from kilnline.lm.models import load_with_tokenizer
from kilnline.tokens.packed import START, TokenFile

_PROBES, _PROBE_TOKENS = 4, 48


def export_language_model(
    folder: Path,
    branch: str,
    data: Path,
    settings: ExportSettings,
    *,
    about: str,
    usage: str,
    prompt: str = "The",
) -> None:
    """`usage` is Python that may use `model` and `tokenizer`. `prompt` is for the other formats."""
    copy_files(data / "model", folder)
    copy_files(data / "tokenizer", folder)
    # The GRU is not one of transformers' classes; its short source is in the folder.
    trust = ", trust_remote_code=True" if "auto_map" in read_json(folder / "config.json") else ""
    loading = (
        "from transformers import AutoModelForCausalLM, AutoTokenizer\n\n"
        f'model = AutoModelForCausalLM.from_pretrained("."{trust})\n'
        f'tokenizer = AutoTokenizer.from_pretrained("."{trust})\n'
    )
    describe_export(folder, branch, data, about=about, usage=loading + usage.strip())
    if settings.formats:
        checks = _add_formats(folder, settings.formats, TokenFile(data / "tokens", "val"))
        write_checks(folder, checks)
        card = (folder / "README.md").read_text(encoding="utf-8")
        sections = format_sections(settings.formats, prompt, checks)
        write_text(folder / "README.md", f"{card}\n{sections}")


def _add_formats(folder: Path, formats: tuple[str, ...], held_out: TokenFile) -> list[Check]:
    model, tokenizer = load_with_tokenizer(folder)
    probes, checks = _probes(held_out), []
    if "onnx" in formats:
        from kilnline.export.onnx_file import ONNX_FILE, check_onnx, write_onnx

        write_onnx(model, folder / ONNX_FILE)
        checks.append(check_onnx(model, folder / ONNX_FILE, probes))
    if "gguf" in formats:
        checks += _add_gguf(folder, model, tokenizer, probes)
    return checks


def _add_gguf(folder: Path, model: Any, tokenizer: Tokenizer, probes: torch.Tensor) -> list[Check]:
    from kilnline.export.gguf_file import check_weights, write_gguf
    from kilnline.export.llama_cpp import check_in_llama_cpp

    checks, program = [], find_llama_server()
    for precision in ("f16", "q8_0"):
        path = folder / f"model-{precision}.gguf"
        write_gguf(model, tokenizer, path, precision)
        checks.append(check_weights(model, path, precision))
        if program:
            checks += check_in_llama_cpp(program, model, tokenizer, path, precision, probes)
    if not program:
        advice = f"To run them too, put it on PATH or name it in {LLAMA_SERVER_VARIABLE}."
        print(f"warning: {NOT_RUN} {advice}", file=sys.stderr)
    return checks


def _probes(held_out: TokenFile) -> torch.Tensor:
    """Rows of tokens from the starts of documents, with room in the context for one more."""
    size = min(_PROBE_TOKENS, held_out.block_size - 1)
    starts = np.flatnonzero(held_out.flags[: 2**20] & START)
    chosen = starts[np.arange(_PROBES) * len(starts) // _PROBES]
    tokens = held_out.tokens.take(chosen[:, None] + np.arange(size), mode="wrap")
    return torch.from_numpy(np.array(tokens, np.int64))
