"""Token-by-token decoding with a cache, for any architecture."""

import inspect
from typing import Any

import torch

_CACHE_NAMES = ("cache", "cache_params", "past_key_values")


def cache_argument(model: Any) -> str:
    """What `forward` calls its cache, which differs by architecture and transformers release."""
    accepted = inspect.signature(model.forward).parameters
    return next(name for name in _CACHE_NAMES if name in accepted)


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
        self._mask, self.logits = self._mask[rows], self.logits[rows]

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
