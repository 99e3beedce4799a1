"""Token-by-token decoding with a cache, for any architecture."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from tokenizers import Tokenizer

from kilnline.lm.forward import accepted_inputs, gives, probe_row
from kilnline.tokens.bpe import special_ids

_CACHE_NAMES = ("cache", "cache_params", "past_key_values")
_ROWS_AT_ONCE = 256


def cache_argument(model: Any) -> str:
    """Return what `forward` calls its cache, which differs by architecture and by release."""
    accepted = inspect.signature(model.forward).parameters
    return next(name for name in _CACHE_NAMES if name in accepted)


def decoder_for(model: Any) -> Callable[..., "Decoder | PlainDecoder"]:
    """Return a function from prompts and their mask to a decoder.

    It uses the model's cache only if a trial shows that this gives the logits of a whole pass.
    """
    tokens = probe_row(model, 8)[0].view(2, 4)
    mask = tokens.new_tensor([[1, 1, 1], [0, 1, 1]])

    def after_a_step(kind: Any) -> torch.Tensor:
        decoder = kind(model, tokens[:, :3], mask)
        decoder.keep(tokens.new_tensor([1, 0]))
        decoder.advance(tokens[:, 3])
        return decoder.logits

    has_cache = gives(partial(after_a_step, Decoder), after_a_step(PlainDecoder))
    return partial(Decoder if has_cache else PlainDecoder, model)


class Decoder:
    """Feeds left-padded prompts, then one token a row at a time. `logits` are for the next one."""

    def __init__(self, model: Any, prompts: torch.Tensor, mask: torch.Tensor | None = None) -> None:
        self._model = model
        self._is_recurrent = model.config.model_type == "mamba2"
        self._mask = torch.ones_like(prompts) if mask is None else mask.long()
        self._cache: Any = None
        self._cache_name = cache_argument(model)
        self.logits = self._feed(prompts)

    def advance(self, tokens: torch.Tensor) -> None:
        self._mask = torch.cat([self._mask, torch.ones_like(tokens[:, None])], dim=1)
        self.logits = self._feed(tokens[:, None])

    def keep(self, rows: torch.Tensor) -> None:
        """Continue with these rows only."""
        self._cache.reorder_cache(rows)
        self._mask = self._mask[rows]
        self.logits = self.logits[rows]

    @torch.no_grad()
    def _feed(self, tokens: torch.Tensor) -> torch.Tensor:
        if self._is_recurrent:
            inputs = {"attention_mask": self._mask[:, -tokens.shape[1] :]}
        else:
            positions = (self._mask.cumsum(1) - 1).clamp_min(0)[:, -tokens.shape[1] :]
            inputs = {"attention_mask": self._mask, "position_ids": positions}
        inputs[self._cache_name] = self._cache
        output = self._model(input_ids=tokens, use_cache=True, logits_to_keep=1, **inputs)
        self._cache = next(output[name] for name in _CACHE_NAMES if name in output)
        return output.logits[:, -1].float()


class PlainDecoder:
    """As `Decoder`, with a whole pass for each token. Any causal model can do that."""

    def __init__(self, model: Any, prompts: torch.Tensor, mask: torch.Tensor | None = None) -> None:
        self._model = model
        self._tokens = prompts
        is_padding = torch.zeros_like(prompts) if mask is None else mask == 0
        self._padding = is_padding.sum(1)
        self.logits = self._last_logits()

    def advance(self, tokens: torch.Tensor) -> None:
        self._tokens = torch.cat([self._tokens, tokens[:, None]], dim=1)
        self.logits = self._last_logits()

    def keep(self, rows: torch.Tensor) -> None:
        self._tokens = self._tokens[rows]
        self._padding = self._padding[rows]
        self.logits = self.logits[rows]

    @torch.no_grad()
    def _last_logits(self) -> torch.Tensor:
        rows, length = self._tokens.shape
        last = length - 1 - self._padding
        # Padding moves to the right, where it changes nothing.
        columns = torch.arange(int(last.max()) + 1, device=last.device)
        tokens = self._tokens.gather(1, (columns + self._padding[:, None]) % length)
        inputs = accepted_inputs(self._model, input_ids=tokens, use_cache=False)
        return self._model(**inputs)["logits"][torch.arange(rows), last].float()


def complete(
    model: Any, tokenizer: Tokenizer, start: Callable[..., Any], limit: int, prompts: Sequence[str]
) -> list[str]:
    """Continue each prompt greedily, up to <eos> or until its text has `limit` tokens.

    `start` is what `decoder_for` returns. Prompts of like length share a batch.
    """
    pad, bos, eos = special_ids(tokenizer)
    encodings = tokenizer.encode_batch_fast(list(prompts), add_special_tokens=False)
    texts = [[bos, *encoding.ids] for encoding in encodings]
    prompt_lengths = [len(text) for text in texts]
    unfinished = sorted((text for text in texts if len(text) < limit), key=len)
    for first in range(0, len(unfinished), _ROWS_AT_ONCE):
        batch = unfinished[first : first + _ROWS_AT_ONCE]
        longest = len(batch[-1])
        padded = [[pad] * (longest - len(text)) + text for text in batch]
        tokens = torch.tensor(padded, device=model.device)
        _extend_greedily(batch, start(tokens, tokens != pad), eos, limit)
    continuations = [text[size:] for text, size in zip(texts, prompt_lengths, strict=True)]
    return tokenizer.decode_batch(continuations)


def _extend_greedily(texts: list[list[int]], decoder: Any, eos: int, limit: int) -> None:
    """Append the likeliest token to each text, in place, until all have ended."""
    while True:
        chosen = decoder.logits.argmax(-1)
        for text, token in zip(texts, chosen.tolist(), strict=True):
            text.append(token)
        going = [row for row, text in enumerate(texts) if text[-1] != eos and len(text) < limit]
        if not going:
            return
        texts = [texts[row] for row in going]
        decoder.keep(chosen.new_tensor(going))
        decoder.advance(chosen[going])
