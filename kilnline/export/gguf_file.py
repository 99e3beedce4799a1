"""An attention model and its tokenizer as one GGUF file."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from tokenizers import Tokenizer

from kilnline.export.checks import NOT_RUN, Check, passed
from kilnline.export.llama_cpp import check_in_llama_cpp
from kilnline.export.settings import LLAMA_SERVER_VARIABLE, find_llama_server, gguf_pre_tokenizer
from kilnline.tokens.bpe import options_of, special_ids
from kilnline.tokens.chat import ChatFormat

_ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "qwen3_moe": gguf.MODEL_ARCH.QWEN3MOE,
    "gpt2": gguf.MODEL_ARCH.GPT2,
}
_FILE_TYPES = {"f16": gguf.LlamaFileType.MOSTLY_F16, "q8_0": gguf.LlamaFileType.MOSTLY_Q8_0}
_WEIGHT_LIMITS = {"f16": 1e-3, "q8_0": 5e-3}  # rounding alone gives up to 2^-11 and about 1/254
_Q8_BLOCK = 32
Type = gguf.GGMLQuantizationType


def add_files(folder: Path, model: Any, tokenizer: Tokenizer, probes: torch.Tensor) -> list[Check]:
    """Write the GGUF files and return their checks. `probes` are tokens, (rows, length)."""
    checks = []
    program = find_llama_server()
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


def write_gguf(model: Any, tokenizer: Tokenizer, path: Path, precision: str) -> None:
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[_ARCHITECTURES[model.config.model_type]])
    writer.add_name("kilnline")
    writer.add_file_type(_FILE_TYPES[precision])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_shape(writer, model.config)
    _add_tokenizer(writer, tokenizer, model.config)
    for name, weight in _tensors(model):
        kind = _storage(name, weight, precision)
        writer.add_tensor(name, gguf.quantize(weight, kind), raw_dtype=kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def check_weights(model: Any, path: Path, precision: str) -> Check:
    """Read the file back. This needs no llama.cpp, and cannot tell how llama.cpp would run it."""
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    errors = []
    for name, weight in _tensors(model):
        found = gguf.dequantize(stored[name].data, stored[name].tensor_type).reshape(weight.shape)
        errors.append(np.abs(found - weight).max() / max(np.abs(weight).max(), 1e-2))
    measure = "largest relative weight error"
    return passed(path, "gguf's reader", measure, np.max(errors), _WEIGHT_LIMITS[precision])


def _add_shape(writer: Any, config: Any) -> None:
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    if config.model_type == "gpt2":
        writer.add_feed_forward_length(config.n_inner or 4 * config.hidden_size)
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
        return
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    writer.add_key_length(width)
    writer.add_value_length(width)
    writer.add_rope_dimension_count(width)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    if config.model_type == "qwen3_moe":
        writer.add_expert_count(config.num_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)


def _add_tokenizer(writer: Any, tokenizer: Tokenizer, config: Any) -> None:
    stored = json.loads(tokenizer.to_str())
    tokens = [tokenizer.id_to_token(at) for at in range(config.vocab_size)]
    types = [gguf.TokenType.NORMAL if token else gguf.TokenType.UNUSED for token in tokens]
    for at, token in tokenizer.get_added_tokens_decoder().items():
        types[at] = gguf.TokenType.CONTROL if token.special else gguf.TokenType.USER_DEFINED
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(gguf_pre_tokenizer(stored))
    writer.add_token_list([token or f"[PAD{at}]" for at, token in enumerate(tokens)])
    writer.add_token_types(types)
    # llama.cpp demands merges, and gguf leaves an empty list out. No text holds this pair.
    writer.add_token_merges([" ".join(pair) for pair in stored["model"]["merges"]] or ["\t \t"])
    pad, bos, eos = special_ids(tokenizer)
    writer.add_pad_token_id(pad)
    writer.add_bos_token_id(bos)
    writer.add_eos_token_id(eos)
    writer.add_add_bos_token(tokenizer.encode("").ids == [bos])
    writer.add_add_eos_token(False)
    if template := options_of(tokenizer).get("chat_template"):
        writer.add_chat_template(template)
        writer.add_eot_token_id(ChatFormat(tokenizer).end)


def _tensors(model: Any) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the weights, named and laid out as llama.cpp wants them."""
    config = model.config
    names = gguf.get_tensor_name_map(_ARCHITECTURES[config.model_type], config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        stem, _, kind = name.rpartition(".")
        if kind not in ("weight", "bias"):  # a stack of experts is a parameter without a module
            stem = name
            kind = "weight"
        weight = parameter.detach().numpy()
        if config.model_type == "gpt2" and stem.endswith(("c_attn", "c_proj", "c_fc")):
            weight = weight.T  # its layers store their matrices transposed
        if config.model_type == "llama" and stem.endswith(("q_proj", "k_proj")):
            # llama.cpp's Llama rotates neighbouring rows; transformers pairs a head's two halves.
            halves = weight.reshape(-1, 2, config.head_dim // 2, weight.shape[1])
            weight = halves.swapaxes(1, 2).reshape(weight.shape)
        parts = {stem: weight}
        if stem.endswith("gate_up_proj"):
            gate, up = np.split(weight, 2, axis=1)
            parts = {stem.replace("gate_up", "gate"): gate, stem.replace("gate_up", "up"): up}
        for part, values in parts.items():
            yield f"{names.get_name(part)}.{kind}", np.ascontiguousarray(values)


def _storage(name: str, weight: np.ndarray, precision: str) -> Any:
    """Choose a tensor's type. Vectors, routers and positions are small, and keep every bit."""
    if weight.ndim == 1 or "ffn_gate_inp" in name or "position_embd" in name:
        return Type.F32
    return Type.Q8_0 if precision == "q8_0" and weight.shape[-1] % _Q8_BLOCK == 0 else Type.F16
