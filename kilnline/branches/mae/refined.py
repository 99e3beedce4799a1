"""The reference autoencoder, followed by the refiner."""

import math
from contextlib import nullcontext

import torch
from torch import Tensor

from kilnline.branches.mae.prithvi import Config, Output, PrithviMAE, patchify, unpatchify
from kilnline.branches.mae.refiner import Refiner


class RefinedMAE(PrithviMAE):
    def __init__(self, config: Config, width: int) -> None:
        super().__init__(config)
        self.refiner = Refiner(config.in_chans, width)

    def forward(
        self,
        pixels: Tensor,
        time: Tensor | None = None,
        location: Tensor | None = None,
        visible: Tensor | None = None,
        usable: Tensor | None = None,
        hidden_only: bool = False,
        known: Tensor | None = None,
        refiner_time: Tensor | None = None,
    ) -> Output:
        """Predict as the reference does, and then refine all patches.

        The refiner reads the pixels that are `known`. Those must include the visible patches', and
        by default are just those. `refiner_time` replaces `time` for the refiner alone.
        """
        if usable is None:
            usable = torch.ones_like(pixels[:, 0], dtype=torch.bool)
        output = super().forward(pixels, time, location, visible, usable, hidden_only=True)
        guess, hidden = as_images(self.config, pixels, output)
        if known is None:
            known = usable & ~hidden
        if refiner_time is None:
            refiner_time = time
        refined = self.refine(pixels, known, refiner_time, guess)
        scored = usable & ~known
        error = ((refined - pixels).square().mean(1) * scored).sum()
        patches = patchify(refined, self.config.patch_size)
        return output._replace(error=error, scored=scored.sum(), patches=patches)

    def refine(self, pixels: Tensor, known: Tensor, time: Tensor | None, guess: Tensor) -> Tensor:
        """Run the refiner. No gradient reaches the autoencoder, which learns as it would alone."""
        if time is None or "time" not in self.config.coords_encoding:
            time = pixels.new_full((len(pixels), pixels.shape[2], 2), torch.nan)
        # Its weights span too many orders of magnitude for 16 bits.
        device = pixels.device.type
        with nullcontext() if device == "meta" else torch.autocast(device, enabled=False):
            return self.refiner(pixels, known, time, guess.detach())


def as_images(config: Config, pixels: Tensor, output: Output) -> tuple[Tensor, Tensor]:
    """Return `pixels` with a `hidden_only` output's patches put in, and which pixels those are."""
    patch = config.patch_size
    grid = config.grid(pixels.shape)
    predicted = output.patches
    numbers = output.hidden.argsort(dim=1, stable=True)[:, -predicted.shape[1] :]
    patches = patchify(pixels, patch).scatter(1, numbers[..., None].expand_as(predicted), predicted)
    return unpatchify(patches, patch, grid), by_pixel(config, output.hidden, pixels)


def by_pixel(config: Config, hidden: Tensor, pixels: Tensor) -> Tensor:
    """Expand a mask from (batch, patches) to (batch, frames, height, width)."""
    values = hidden[..., None].expand(-1, -1, math.prod(config.patch_size))
    return unpatchify(values, config.patch_size, config.grid(pixels.shape))[:, 0].bool()
