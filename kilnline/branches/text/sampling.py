"""Sampling text, piece by piece."""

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
from kilnline.tokens.chat import SYSTEM, USER, ChatFormat, Turn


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
    model: Any, tokenizer: Tokenizer, chat: ChatFormat, turns: Sequence[Turn], sampling: Sampling
) -> Iterator[str]:
    """Yield the next response. The oldest exchanges give way if it might not fit the context."""
    window, turns = context_length(model), list(turns)
    room = window - min(sampling.max_tokens, window // 4) if window else math.inf
    first = int(turns[0].role == SYSTEM)
    while len(ids := chat.prompt(turns)) > room:
        later = [at for at in range(first + 1, len(turns)) if turns[at].role == USER]
        if not later:
            break
        del turns[first : later[0]]
    return _continued(model, tokenizer, ids, {chat.end, special_ids(tokenizer)[2]}, sampling)


def _continued(
    model: Any, tokenizer: Tokenizer, ids: list[int], ends: set[int], sampling: Sampling
) -> Iterator[str]:
    generator = torch.Generator().manual_seed(sampling.seed)
    window = context_length(model) or len(ids) + sampling.max_tokens
    barred, size = sorted(set(special_ids(tokenizer)) - ends), tokenizer.get_vocab_size()
    shown = len(tokenizer.decode(ids))
    start, decoder, cached = decoder_for(model), None, 0
    for _ in range(sampling.max_tokens):
        if decoder is None or cached >= window:
            # Attention was trained on no longer distance, so start again from the recent text.
            recent = ids[-(window if decoder is None else window // 2) :]
            decoder, cached = (
                start(torch.tensor([recent], device=model.device)),
                len(recent),
            )
        else:
            decoder.advance(torch.tensor(ids[-1:], device=model.device))
            cached += 1
        logits = decoder.logits[0, :size].cpu()  # a table may have rows that no token has
        if not logits.max().isfinite():  # the largest is NaN if any is
            raise KilnlineError(f"the next token's logits are not finite. {DIVERGED}")
        logits[barred] = -torch.inf
        if (token := draw(logits, sampling, generator)) in ends:
            break
        ids.append(token)
        text = tokenizer.decode(ids)
        if not text.endswith("\ufffd"):  # wait for the rest of a character's bytes
            yield text[shown:]
            shown = len(text)
    yield tokenizer.decode(ids)[shown:]


def draw(logits: torch.Tensor, sampling: Sampling, generator: torch.Generator) -> int:
    if sampling.temperature == 0:
        return int(logits.argmax())
    ordered, tokens = logits.double().sort(descending=True, stable=True)
    kept = ordered[: sampling.top_k or None]
    probabilities = ((kept - kept[0]) / sampling.temperature).softmax(-1)
    probabilities[probabilities.cumsum(-1) - probabilities >= sampling.top_p] = 0
    return int(tokens[torch.multinomial(probabilities, 1, generator=generator)])
