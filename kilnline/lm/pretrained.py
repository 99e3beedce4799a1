"""Training that starts from weights: loading them, LoRA, and a rate that does not undo them."""

import copy
import sys
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer

from kilnline.core.errors import KilnlineError
from kilnline.core.packages import install_advice
from kilnline.lm.models import TOKEN_KEYS, load_model, require_vocabulary, save_model
from kilnline.lm.plugin_models import is_causal, logits_of
from kilnline.lm.settings import ARCHITECTURES
from kilnline.tokens.bpe import FOREIGN, options_of, special_ids

# At this width, tuning takes this share of the rate for random weights.
_NARROW = 128
_NARROW_SHARE = 0.25
_LORA_FACTOR = 5
_TRIAL_TOKENS = 8


def load_pretrained(
    folder: Path, tokenizer: Tokenizer, place: str, *, trust_remote_code: bool = False
) -> Any:
    """Load anyone's causal language model in float32, and refuse one that would score falsely."""
    model = load_model(folder, trust_remote_code=trust_remote_code, dtype=torch.float32)
    _add_rows_for_added_tokens(model, tokenizer, place)
    require_vocabulary(model, tokenizer, place)
    with torch.no_grad():
        logits = logits_of(model, torch.zeros(1, 1, dtype=torch.long))
    if not logits.max().isfinite():  # the largest is NaN if any is
        raise KilnlineError(
            f"{place}: its logits are not finite, so it is damaged or its training "
            "diverged. Copy it again, or choose another model."
        )
    if not is_causal(model, min(_TRIAL_TOKENS, context_length(model) or _TRIAL_TOKENS)):
        raise KilnlineError(
            f"{place}: this {model.config.model_type} model sees later tokens, so its scores "
            "would be false. Choose a causal language model, such as distilbert/distilgpt2."
        )
    return model


def _add_rows_for_added_tokens(model: Any, tokenizer: Tokenizer, place: str) -> None:
    """Some models are published with special tokens that their table lacks, such as a pad token.

    Each new row is the mean of the others, which makes its token no likelier than an average one.
    """
    rows = model.config.get_text_config().vocab_size
    tokens = tokenizer.get_vocab_size()
    surplus = set(range(rows, tokens))
    are_added = surplus <= set(tokenizer.get_added_tokens_decoder())
    if not (surplus and are_added and options_of(tokenizer).get(FOREIGN)):
        return
    with torch.random.fork_rng([]), torch.no_grad():
        model.resize_token_embeddings(tokens, mean_resizing=False)
        for table in (model.get_input_embeddings(), model.get_output_embeddings()):
            for weight in table.parameters():
                weight[rows:] = weight[:rows].mean(dim=0)
    print(f"{place}: {len(surplus)} added tokens had no embedding, and get one", file=sys.stderr)


def starting_model(folder: Path, tokenizer: Tokenizer, block_size: int, branch: str) -> Any:
    """Load the checkpoint's model, ready to be trained on rows of this length."""
    model = load_pretrained(folder, tokenizer, f"{branch}.model.checkpoint")
    if not extend_context(model, block_size):
        limit = context_length(model)
        raise KilnlineError(
            f"{branch}.tokenize.block_size: {block_size} is more than the {limit} positions that "
            f"the checkpoint has. Set it to {limit} or less."
        )
    freeze_other_modalities(model)
    _require_savable_config(model, f"{branch}.model.checkpoint")
    config = getattr(model, "generation_config", None)
    for key, token in zip(TOKEN_KEYS, special_ids(tokenizer), strict=True):
        if config and getattr(config, key) is None:
            setattr(config, key, token)
    return model


def _require_savable_config(model: Any, key: str) -> None:
    """transformers checks a config more strictly when it saves one, which is after training."""
    model.config.output_attentions = False  # which it allows only with its slowest attention
    try:
        with tempfile.TemporaryDirectory() as scratch:
            model.config.save_pretrained(scratch)
    except OSError:
        raise
    except Exception as error:  # its validators raise many types
        reason = " ".join(str(error).split())[:300]
        raise KilnlineError(
            f"{key}: transformers would not save this model ({reason}). Correct its config.json."
        ) from None


def freeze_other_modalities(model: Any) -> None:
    """Freeze what text never reaches, such as an image encoder. It would only decay."""
    if model.config.get_text_config() is model.config:
        return
    model.requires_grad_(False)
    for part in (model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings()):
        part.requires_grad_(True)


def context_length(model: Any) -> int | None:
    """Return the most tokens that a model takes, or None for a recurrent one."""
    return getattr(model.config.get_text_config(), "max_position_embeddings", None)


def extend_context(model: Any, length: int) -> bool:
    """Let a model take so many tokens if it can, and say whether it does.

    Rotary positions go on without end, but a table of positions does not.
    """
    limit = context_length(model)
    if limit is None or length <= limit:
        return True
    config = model.config.get_text_config()
    has_pointer = config.model_type == ARCHITECTURES["conv"]  # which knows no positions
    if not (has_pointer or getattr(config, "rope_parameters", None)):
        return False
    print(f"the model's context grows from {limit:,} to {length:,} tokens", file=sys.stderr)
    config.max_position_embeddings = length
    return True


def tuning_share(model: Any, *, lora: bool) -> float:
    """Return the share of the rate for random weights that tuning takes.

    A wider model's weights are smaller, and bear less.
    """
    width = model.get_input_embeddings().weight.shape[1]
    share = _NARROW_SHARE * (_NARROW / width) ** 1.5
    if lora:
        share *= _LORA_FACTOR
    return min(_NARROW_SHARE, share)


def with_lora(model: Any, rank: int, seed: int, key: str, tokens: Collection[int] = ()) -> Any:
    """LoRA (Hu et al., 2021): only adapters on the linear layers are trained.

    They start as no change, and go inside `model`. What is returned only merges them.

    The rows of `tokens` in the embedding and the head are trained too. In a base model, the tokens
    that delimit turns often share one vector with all spare ones, which no adapter can tell apart.
    """
    try:
        import peft
    except ImportError:
        raise KilnlineError(f"{key} needs peft. {install_advice('lora')}") from None
    torch.manual_seed(seed)
    # GPT-2's layers store their matrices transposed.
    is_transposed = any(type(module).__name__ == "Conv1D" for module in model.modules())
    # A router may be a linear layer that returns more than its product.
    spared = [
        name
        for name, module in model.named_modules()
        if _is_frozen(module) or name.endswith(".router")
    ]
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=2 * rank,
        target_modules="all-linear",
        exclude_modules=spared or None,
        fan_in_fan_out=is_transposed,
        trainable_token_indices=_token_rows(model, tokens) if tokens else None,
    )
    try:
        adapted = peft.get_peft_model(model, config)
        with torch.no_grad():
            logits_of(model, torch.zeros(1, 1, dtype=torch.long, device=model.device))
    except (ValueError, TypeError, AttributeError) as error:
        reason = str(error).partition(". ")[0]
        raise KilnlineError(
            f"{key}: peft cannot adapt this model ({reason}). Set it to 0."
        ) from None
    return adapted


def _is_frozen(module: torch.nn.Module) -> bool:
    return any(not weight.requires_grad for weight in module.parameters(recurse=False))


def _token_rows(model: Any, tokens: Collection[int]) -> dict[str, list[int]]:
    """Return the rows to train, by the names of their tables. peft itself follows a tied head."""
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    tables = [embedding] if head.weight is embedding.weight else [embedding, head]
    return {name: sorted(tokens) for name, module in model.named_modules() if module in tables}


def save_merged(model: Any, adapted: Any, folder: Path) -> None:
    """Save a model and leave it as it is. If it is `adapted` by LoRA, a merged copy is saved."""
    if adapted:
        model = copy.deepcopy(adapted).merge_and_unload()
    save_model(model, folder)
