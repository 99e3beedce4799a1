"""Sampling text, which is yielded as it is written."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tokenizers import Tokenizer

from kilnline.config.schema import setting
from kilnline.core.errors import KilnlineError
from kilnline.lm.decoding import decoder_for
from kilnline.lm.pretrained import context_length
from kilnline.scoring.finite import DIVERGED
from kilnline.tokens.bpe import special_ids
from kilnline.tokens.chat import chat_format
from kilnline.tokens.turns import SYSTEM, USER, Turn, Variables

_HALF_A_CHARACTER = "\ufffd"


@dataclass(frozen=True)
class Sampling:
    max_tokens: int = setting(200, "the most tokens to write", at_least=1)
    temperature: float = setting(0.8, "0 always takes the likeliest token", at_least=0)
    top_k: int = setting(0, "sample among this many tokens; 0: all", at_least=0)
    top_p: float = setting(
        0.95, "sample among tokens of this total probability", above=0, at_most=1
    )
    seed: int = setting(0, "the same seed gives the same text", at_least=0)


def generate(model: Any, tokenizer: Tokenizer, prompt: str, sampling: Sampling) -> Iterator[str]:
    """Yield the continuation as it is written, up to <eos>."""
    _, bos, eos = special_ids(tokenizer)
    ids = [bos, *tokenizer.encode(prompt, add_special_tokens=False).ids]
    return _continued(model, tokenizer, ids, {eos}, sampling)


def reply(
    model: Any,
    tokenizer: Tokenizer,
    turns: Sequence[Turn],
    sampling: Sampling,
    variables: Variables | None = None,
) -> Iterator[str]:
    """Yield the next response. The oldest exchanges give way if it might not fit the context."""
    chat = chat_format(tokenizer)
    window = context_length(model)
    room = window - min(sampling.max_tokens, window // 4) if window else math.inf
    turns = list(turns)
    oldest = 1 if turns[0].role == SYSTEM else 0
    ids = chat.prompt(turns, variables)
    while len(ids) > room:
        later_prompts = [at for at in range(oldest + 1, len(turns)) if turns[at].role == USER]
        if not later_prompts:
            break
        del turns[oldest : later_prompts[0]]
        ids = chat.prompt(turns, variables)
    eos = special_ids(tokenizer)[2]
    return _continued(model, tokenizer, ids, {*chat.ends, eos}, sampling)


def _continued(
    model: Any, tokenizer: Tokenizer, ids: list[int], ends: set[int], sampling: Sampling
) -> Iterator[str]:
    generator = torch.Generator().manual_seed(sampling.seed)
    window = context_length(model) or len(ids) + sampling.max_tokens
    barred = sorted(set(special_ids(tokenizer)) - ends)
    vocab_size = tokenizer.get_vocab_size()
    shown = len(tokenizer.decode(ids))  # characters
    start_decoder = decoder_for(model)
    decoder = None
    cached = 0
    for _ in range(sampling.max_tokens):
        if decoder is None or cached >= window:
            # Attention was trained on no longer distance, so start again from the recent text.
            kept = window if decoder is None else window // 2
            recent = ids[-kept:]
            decoder = start_decoder(torch.tensor([recent], device=model.device))
            cached = len(recent)
        else:
            decoder.advance(torch.tensor(ids[-1:], device=model.device))
            cached += 1
        logits = decoder.logits[0, :vocab_size].cpu()  # a table may have rows that no token has
        if not logits.max().isfinite():  # the largest is NaN if any is
            raise KilnlineError(f"the next token's logits are not finite. {DIVERGED}")
        logits[barred] = -torch.inf
        token = draw(logits, sampling, generator)
        if token in ends:
            break
        ids.append(token)
        text = tokenizer.decode(ids)
        if not text.endswith(_HALF_A_CHARACTER):  # or wait for the rest of its bytes
            yield text[shown:]
            shown = len(text)
    yield tokenizer.decode(ids)[shown:]


def draw(logits: torch.Tensor, sampling: Sampling, generator: torch.Generator) -> int:
    """Draw a token from logits of the shape (vocabulary,)."""
    if sampling.temperature == 0:
        return int(logits.argmax())
    ordered, tokens = logits.double().sort(descending=True, stable=True)
    kept = ordered[: sampling.top_k or None]
    probabilities = ((kept - kept[0]) / sampling.temperature).softmax(-1)
    likelier = probabilities.cumsum(-1) - probabilities  # the total of the tokens before each
    probabilities[likelier >= sampling.top_p] = 0
    return int(tokens[torch.multinomial(probabilities, 1, generator=generator)])
