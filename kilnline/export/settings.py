"""Which extra files an export holds, and which models each format can hold."""

import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from kilnline.config.schema import dotted, setting, spelt
from kilnline.core.errors import KilnlineError, SettingError
from kilnline.core.files import read_json
from kilnline.core.locations import local_path
from kilnline.core.packages import has_extra, install_advice
from kilnline.tokens.splitting import SPACED_WORD

EXPORTABLE = {"onnx": ("llama", "moe", "mamba", "gru", "prithvi"), "gguf": ("llama", "moe", "gpt2")}
LLAMA_SERVER_VARIABLE = "KILNLINE_LLAMA_SERVER"
# Each writes a language model in one format, with `add_files`.
WRITERS = {"onnx": "kilnline.export.onnx_file", "gguf": "kilnline.export.gguf_file"}
# Options that llama.cpp follows, or that change nothing once a model is trained.
_GGUF_OPTIONS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "tie_word_embeddings",
    "rms_norm_eps",
    "attention_dropout",
    "rope_theta",
    "rope_parameters.rope_theta",
    "max_position_embeddings",
)
_GGUF_VALUES = {"hidden_act": "silu", "rope_parameters.rope_type": "default"}
# What a checkpoint's config must say, if anything, for llama.cpp to run the same model.
_GGUF_CONFIG: dict[str, list[Any]] = {
    "hidden_act": ["silu"],
    "activation_function": ["gelu_new", "gelu_pytorch_tanh"],
    "scale_attn_weights": [True],
    "norm_topk_prob": [True],
    "decoder_sparse_step": [1],
    "mlp_only_layers": [[]],
    "attention_bias": [False],
    "mlp_bias": [False],
    "use_sliding_window": [False],
    "scale_attn_by_inverse_layer_idx": [False],
    "rope_scaling.rope_type": ["default"],
    "rope_scaling.type": ["default"],
    "rope_parameters.rope_type": ["default"],
    "rope_parameters.type": ["default"],
}
_KEY = "export.formats"


@dataclass(frozen=True)
class ExportSettings:
    formats: tuple[Literal["onnx", "gguf"], ...] = setting((), "files to write beside the weights")

    def modules(self, model_modules: list[str]) -> list[str]:
        """What exporting a language model that needs these modules loads by name."""
        traced = model_modules if "onnx" in self.formats else []
        return [*(WRITERS[name] for name in self.formats), *traced]

    def require_support(self, model: Any, tokenizer_file: str | None = None) -> None:
        """Refuse, before training, a format that cannot hold this family or these `LmSettings`."""
        has_checkpoint = bool(getattr(model, "checkpoint", None))  # see `require_support_for`
        if not has_checkpoint:
            self._require_family(model if isinstance(model, str) else model.architecture)
        for name in self.formats:
            if not has_extra(name):
                raise SettingError(_KEY, f"{name} needs more packages. {install_advice(name)}")
        if "gguf" in self.formats:
            find_llama_server()
            if not has_checkpoint:
                _require_gguf_support(model, tokenizer_file)

    def require_support_for(self, checkpoint: Path, family: str, branch: str) -> None:
        """The same, for a model that is tuned from the one in this folder."""
        config = read_json(checkpoint / "config.json")
        try:
            self._require_family(family)
            if "gguf" in self.formats:
                _require_gguf_config(config)
                if (checkpoint / "tokenizer.json").is_file():
                    gguf_pre_tokenizer(read_json(checkpoint / "tokenizer.json"))
        except SettingError as error:
            raise KilnlineError(f"{branch}.{error}") from None

    def _require_family(self, family: str) -> None:
        for name in self.formats:
            if family not in EXPORTABLE[name]:
                raise SettingError(
                    _KEY,
                    f"{name} cannot hold a {family} model, only {', '.join(EXPORTABLE[name])}. "
                    "Remove it from the list, or set model.architecture to one of those.",
                )


def _require_gguf_config(config: dict[str, Any]) -> None:
    for key, value in dotted(config).items():
        is_one_expert = (key, value) == ("num_experts_per_tok", 1)
        if is_one_expert or value not in [None, *_GGUF_CONFIG.get(key, [value])]:
            raise SettingError(
                _KEY,
                f"gguf cannot hold the checkpoint's {key}: {spelt(value)}. Remove gguf from the "
                "list.",
            )


def _require_gguf_support(model: Any, tokenizer_file: str | None) -> None:
    if model.architecture == "moe" and model.active_experts == 1:
        raise SettingError(
            _KEY,
            "gguf cannot hold a moe model with one active expert, whose weight llama.cpp would "
            "scale to 1. Raise model.active_experts, or remove gguf from the list.",
        )
    for key, value in dotted(model.options).items():
        if key not in _GGUF_OPTIONS and (key, value) not in _GGUF_VALUES.items():
            raise SettingError(
                _KEY,
                f"gguf cannot hold model.options.{key}: {spelt(value)}, which llama.cpp would not "
                "follow. Remove the option, or remove gguf from the list.",
            )
    path = local_path(tokenizer_file)
    if path:
        try:
            tokenizer = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError):
            return  # the tokenizer stage, which also precedes training, says what is wrong
        gguf_pre_tokenizer(tokenizer)


def gguf_pre_tokenizer(tokenizer: Any) -> str:
    """llama.cpp's name for the way that this tokenizer.json splits text."""
    match tokenizer:
        case {"model": {"ignore_merges": True}}:
            pass
        # Only a BPE has merges. Old files, such as GPT-2's, do not name their model's type.
        case {"model": {"merges": _}, "normalizer": None, "pre_tokenizer": splitter}:
            name = "gpt-2"
            match splitter:
                case {"pretokenizers": [{"type": "Digits", "individual_digits": True}, splitter]}:
                    name = "smollm"
                case {"pretokenizers": [{"pattern": {"Regex": word}}, _]} if word == SPACED_WORD:
                    return "bloom"
            match splitter:
                case {"type": "ByteLevel", "use_regex": False}:
                    pass
                case {"type": "ByteLevel", "add_prefix_space": False}:
                    return name
    raise SettingError(
        _KEY,
        "gguf cannot hold this tokenizer, only a byte-level BPE with no normalizer that splits "
        "text as GPT-2 does, or at every digit too. Use another, or remove gguf from the list.",
    )


def find_llama_server() -> str | None:
    """The program that checks GGUF files, if it is installed."""
    named = os.environ.get(LLAMA_SERVER_VARIABLE)
    found = shutil.which(named or "llama-server")
    if named and not found:
        raise SettingError(
            _KEY,
            f"{LLAMA_SERVER_VARIABLE} is {named!r}, which is not a program. "
            "Set it to the path of llama.cpp's llama-server, or unset it.",
        )
    return found
