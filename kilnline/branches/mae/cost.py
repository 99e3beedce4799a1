"""The masked autoencoder's memory and work, from its shape alone."""

from dataclasses import replace

from kilnline.branches.mae.settings import MaeShape
from kilnline.engine.cost import Cost

_MLP_RATIO = 4


def masked_cost(
    shape: MaeShape, patches: int, values: int, mask_ratio: float, size: int, *, recomputes: bool
) -> Cost:
    """Estimate the autoencoder's cost.

    A row has `patches` of `values` numbers each. Activations take `size` bytes a number.
    """
    shown = int(patches * (1 - mask_ratio))
    hidden = patches - shown
    wide = shape.width
    narrow = shape.decoder_width

    def products(width: int, tokens: int, outputs: int) -> int:
        """Count the multiplications of a block that reads `tokens` and writes `outputs`."""
        return width * (3 * width * tokens + ((1 + 2 * _MLP_RATIO) * width + 2 * tokens) * outputs)

    trained = (
        shape.depth * products(wide, shown + 1, shown + 1)
        + (shown + 1) * wide * narrow
        + (shape.decoder_depth - 1) * products(narrow, patches + 1, patches + 1)
        + products(narrow, patches + 1, hidden)  # the last block writes only hidden patches
        + hidden * narrow * values
    )
    flops = 6 * trained + 4 * shown * values * wide  # pixels need no gradient
    weights = values * (wide + narrow) + wide * narrow
    row_bytes = 24 * patches * values  # the pixels, their copies and their errors
    encoder = (wide, shape.depth, shown + 1)
    decoder = (narrow, shape.decoder_depth, patches + 1)
    for width, depth, tokens in (encoder, decoder):
        weights += depth * (4 + 2 * _MLP_RATIO) * width**2
        layer = tokens * width * (10 + (10 + 2 * _MLP_RATIO) * size)
        row_bytes += layer + depth * (4 * tokens * width if recomputes else layer)
    return Cost(weights, weights, flops, row_bytes)


def with_refiner(cost: Cost, width: int, bands: int, frames: int, side: int) -> Cost:
    """Add the refiner's cost. Its two stages of two heads work on every pixel, in float32."""
    if not width:
        return cost
    layers = width * (width + 6 * bands + 20)
    moving = 2 * frames * (bands + 2) + frames * bands  # pixels between dates
    spreading = 4 * side * (bands + 1)
    products = 6 * (layers + moving + spreading) + 2 * width * (2 * bands + 2) + spreading
    pixels = frames * side**2
    weights = 2 * layers + width * (6 * bands + 20)
    return replace(
        cost,
        weights=cost.weights + weights,
        trained=cost.trained + weights,
        row_flops=cost.row_flops + 2 * products * pixels,
        row_bytes=cost.row_bytes + 4 * (14 * width + 70 * bands + 60) * pixels,
    )
