"""Training speed of the MAE, beside transformers' ViTMAE of the same shape."""

from collections.abc import Iterator
from typing import Any

import torch
from transformers import ViTMAEConfig, ViTMAEForPreTraining

from kilnline.bench.inputs import Inputs
from kilnline.bench.peer import PEER, alternate_with_trainer
from kilnline.bench.rows import Row, rate_row
from kilnline.bench.timing import training_burst
from kilnline.branches.mae.prithvi import Config, PrithviMAE
from kilnline.branches.mae.settings import SIZES
from kilnline.engine.objective import Batch, Loss, Objective
from kilnline.engine.settings import TrainSettings

_BANDS = 6
_FRAMES = 4
_PATCHES_ACROSS = 8
_BATCH = 16


class _RandomImages(Objective):
    """Both sides train on images that are already in memory."""

    tokens_per_row = 1

    def __init__(self, model: PrithviMAE, pixels: torch.Tensor) -> None:
        super().__init__()
        self.model = model
        self.rows_per_epoch = len(pixels)
        self._pixels = pixels

    def batch(self, step: int, rows: range) -> Batch:
        coordinates = {
            "time": torch.ones(len(rows), _FRAMES, 2),
            "location": torch.ones(len(rows), 2),
        }
        return {"pixels": self._pixels[list(rows)], **coordinates}

    def forward(self, batch: Batch) -> Loss:
        output = self.model(**batch, hidden_only=True)
        return Loss(output.error, output.scored)

    def validate(self) -> dict[str, float]:
        raise NotImplementedError("the benchmark only takes steps")


def images_per_second(inputs: Inputs) -> Iterator[Row]:
    """In float32 both run the same kernels, but our last block skips the visible patches."""
    size = "reduced" if inputs.device.type == "cpu" else "100M"
    shape = SIZES[size]
    count = inputs.rows(_BATCH)
    patch = shape.patch_size
    side = _PATCHES_ACROSS * patch
    encoder = (shape.width, shape.depth, shape.heads)
    decoder = (shape.decoder_width, shape.decoder_depth, shape.decoder_heads)
    model = PrithviMAE(Config((side, side), (1, patch, patch), _FRAMES, _BANDS, *encoder, *decoder))
    objective = _RandomImages(model, torch.randn(count, _BANDS, _FRAMES, side, side))
    ours = training_burst(
        objective, TrainSettings("adamw", batch_size=count, compile=True), inputs.device
    )
    # ViTMAE has no time axis, so it gets the four frames as one image of twice the side.
    config = ViTMAEConfig(
        image_size=2 * side,
        patch_size=patch,
        num_channels=_BANDS,
        hidden_size=shape.width,
        intermediate_size=4 * shape.width,
        num_hidden_layers=shape.depth,
        num_attention_heads=shape.heads,
        decoder_hidden_size=shape.decoder_width,
        decoder_intermediate_size=4 * shape.decoder_width,
        decoder_num_hidden_layers=shape.decoder_depth,
        decoder_num_attention_heads=shape.decoder_heads,
    )
    pixels = torch.randn(4 * count, _BANDS, 2 * side, 2 * side)
    images: Any = [{"pixel_values": image} for image in pixels]
    rates = alternate_with_trainer(
        ViTMAEForPreTraining(config), images, count, 1, {"ours": ours}, inputs.device
    )
    yield rate_row("mae", "images/s", rates["ours"], rates[PEER], f"size {size}, AdamW")
