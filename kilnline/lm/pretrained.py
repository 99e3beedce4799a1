"""Training that starts from weights: loading them, LoRA, and a rate that does not undo them."""

import sys
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer

from kilnline.core.errors import KilnlineError
from kilnline.core.packages import install_advice
from kilnline.lm.models import load_model, require_vocabulary
from kilnline.lm.plugin_models import is_causal, logits_of
from kilnline.lm.settings import ARCHITECTURES
from kilnline.tokens.bpe import special_ids

# At this width, tuning takes this share of the rate for random weights.
_NARROW, _NARROW_SHARE = 128, 0.25
_LORA_FACTOR = 5


def load_pretrained(
    folder: Path, tokenizer: Tokenizer, place: str, *, trust_remote_code: bool = False
) -> Any:
    """Anyone's causal language model, in float32."""
    model = load_model(folder, trust_remote_code=trust_remote_code, dtype=torch.float32)
    require_vocabulary(model, tokenizer, place)
    with torch.no_grad():
        logits = logits_of(model, torch.zeros(1, 1, dtype=torch.long))
    if not logits.max().isfinite():  # the largest is NaN if any is
        raise KilnlineError(
            f"{place}: its logits are not finite, so it is damaged or its training "
            "diverged. Copy it again, or choose another model."
        )
    if not is_causal(model, min(8, context_length(model) or 8)):
        raise KilnlineError(
            f"{place}: this {model.config.model_type} model sees later tokens, so its scores "
            "would be false. Choose a causal language model, such as distilbert/distilgpt2."
        )
    return model


def starting_model(folder: Path, tokenizer: Tokenizer, block_size: int, branch: str) -> Any:
    """The checkpoint's model, ready for rows of this length."""
    model = load_pretrained(folder, tokenizer, f"{branch}.model.checkpoint")
    if not extend_context(model, block_size):
        limit = context_length(model)
        raise KilnlineError(
            f"{branch}.tokenize.block_size: {block_size} is more than the {limit} positions that "
            f"the checkpoint has. Set it to {limit} or less."
        )
    keys = ("pad_token_id", "bos_token_id", "eos_token_id")
    config = getattr(model, "generation_config", None)
    for key, token in zip(keys, special_ids(tokenizer), strict=True):
        if config and getattr(config, key) is None:
            setattr(config, key, token)
    return model


def context_length(model: Any) -> int | None:
    """None for a recurrent model, which has no limit."""
    return getattr(model.config, "max_position_embeddings", None)


def extend_context(model: Any, length: int) -> bool:
    """Whether it can be trained on so many tokens. Rotary positions go on; a table of them ends."""
    limit = context_length(model)
    if limit is None or length <= limit:
        return True
    has_pointer = model.config.model_type == ARCHITECTURES["conv"]  # which knows no positions
    if not (has_pointer or getattr(model.config, "rope_parameters", None)):
        return False
    print(f"the model's context grows from {limit:,} to {length:,} tokens", file=sys.stderr)
    model.config.max_position_embeddings = length
    return True


def tuning_share(model: Any, *, lora: bool) -> float:
    """Of the rate for random weights. A wider model's weights are smaller, and bear less."""
    width = model.get_input_embeddings().weight.shape[1]
    share = _NARROW_SHARE * (_NARROW / width) ** 1.5
    return min(_NARROW_SHARE, share * (_LORA_FACTOR if lora else 1))


def with_lora(model: Any, rank: int, seed: int, key: str) -> Any:
    """LoRA (Hu et al., 2021): only adapters on the linear layers are trained.

    They start as no change, and go inside `model`. What is returned only merges them.
    """
    try:
        import peft
    except ImportError:
        raise KilnlineError(f"{key} needs peft. {install_advice('lora')}") from None
    torch.manual_seed(seed)
    # GPT-2's layers store their matrices transposed.
    is_transposed = any(type(one).__name__ == "Conv1D" for one in model.modules())
    config = peft.LoraConfig(
        r=rank, lora_alpha=2 * rank, target_modules="all-linear", fan_in_fan_out=is_transposed
    )
    try:
        return peft.get_peft_model(model, config)
    except ValueError as error:
        reason = str(error).partition(". ")[0]
        raise KilnlineError(
            f"{key}: peft cannot adapt this model ({reason}). Set it to 0."
        ) from None
