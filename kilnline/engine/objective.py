"""What a model family gives the training loop."""

import math
from abc import ABC, abstractmethod
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from kilnline.engine.cost import Cost

Batch = dict[str, Any]  # of tensors, or packed sequences


class Loss(NamedTuple):
    """The loop minimises (all totals + all penalties) / (all terms) over a step's micro-batches."""

    total: torch.Tensor  # a sum, never a mean, so that unequal micro-batches weigh correctly
    terms: torch.Tensor  # how many terms that sum has
    penalty: torch.Tensor | None = None  # summed like `total`, but left out of the logged loss
    logged: dict[str, torch.Tensor] | None = None  # means over this micro-batch, for the history


class Objective(nn.Module, ABC):
    model: Any  # the module whose parameters are trained and stored
    rows_per_epoch: int  # converts train.epochs to steps
    tokens_per_row: int  # converts train.tokens to steps, and gives the speed
    compiles = True  # whether `train.compile: auto` may compile `forward`
    uses_every_weight = True  # whether each trained weight is sure to get a gradient in each step
    has_castable_layers = False  # whether FSDP may gather the layers' weights in 16 bits
    ignores_length = True  # whether a step is the same whatever the run's length
    batch_threads = 1  # how many steps' batches may be built at once, to feed a fast device
    most_useful_epochs = math.inf  # a longer run gets a warning
    flops_per_row: float = 0.0  # forward and backward

    @abstractmethod
    def batch(self, step: int, rows: range) -> Batch:
        """Return these rows of the step's batch. It must not depend on how the batch is split.

        Called ahead of time on another thread, so it must not read the weights or torch's seed.
        """

    @abstractmethod
    def forward(self, batch: Batch) -> Loss:
        """Return one micro-batch's loss. This runs under autocast, and may be compiled."""

    @abstractmethod
    def validate(self) -> dict[str, float]:
        """Return scores on held-out data, in eval mode. For the first, lower is better."""

    def cost(self, size: int) -> Cost:
        """Estimate a step's memory and work, where activations take `size` bytes a number.

        This default knows nothing of activations, so micro-batches shrink when memory runs out.
        """
        weights = sum(weight.numel() for weight in self.parameters())
        trained = sum(weight.numel() for weight in self.parameters() if weight.requires_grad)
        return Cost(weights, trained, self.flops_per_row)

    def prepare_for_sharding(self) -> list[nn.Module]:
        """Return the layers that FSDP may gather one at a time, as every rank calls them alike."""
        return []

    def hidden_matrices(self) -> list[nn.Parameter]:
        """The weights that Muon orthogonalises: all matrices but embeddings and output heads."""
        return [
            module.weight  # type: ignore[misc]
            for module in self.model.modules()
            if isinstance(module, nn.Linear)
        ]


def shuffled_rows(seed: int, step: int, rows: range, batch_size: int, size: int) -> np.ndarray:
    """Indices into `size` examples: a fresh permutation each epoch, with no state to resume."""
    epochs, offsets = np.divmod(step * batch_size + np.asarray(rows), size)
    places = zip(epochs, offsets, strict=True)
    return np.array([_permutation(seed, int(epoch), size)[offset] for epoch, offset in places])


@lru_cache(maxsize=2)
def _permutation(seed: int, epoch: int, size: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(size)
