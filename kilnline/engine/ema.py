"""An exponential moving average of the trained weights."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


class WeightAverage:
    """With decay 0 it holds nothing and changes nothing."""

    def __init__(self, weights: dict[str, nn.Parameter], decay: float) -> None:
        self._weights, self._decay = (weights if decay else {}), decay
        self.tensors = {name: weight.detach().clone() for name, weight in self._weights.items()}

    @torch.no_grad()
    def update(self, step: int) -> None:
        # Debiased, so that a short run's average holds nothing of the random initial weights.
        share = (1 - self._decay) / (1 - self._decay ** (step + 1))
        for name, weight in self._weights.items():
            self.tensors[name].lerp_(weight, share)

    @torch.no_grad()
    def swap(self) -> None:
        for name, weight in self._weights.items():
            raw = weight.detach().clone()
            weight.copy_(self.tensors[name])
            self.tensors[name].copy_(raw)

    @contextmanager
    def applied(self) -> Iterator[None]:
        self.swap()
        try:
            yield
        finally:
            self.swap()
