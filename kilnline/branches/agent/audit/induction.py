"""Initial weights that already find repeats, which the drills alone are slow to discover.

One head copies the previous token, as in an induction circuit (Olsson et al., 2022). One attends
to equal tokens and one to equal pairs, by having keys that are their queries (Trockman and Kolter,
2023).
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.functional import normalize

_SLOW_ANGLE = 0.004  # radians a position; a rotary pair that turns less can compare content
_ENTRY = 0.4  # the typical size of an entry that is set in an embedding
_PREVIOUS_TOKEN_SCORES = (6, 4, 4, 4)  # one for each of the fastest rotary pairs


def has_room(model: Any, layers: int) -> bool:
    """Whether a llama of this shape, with so many layers, can hold the three heads."""
    half = len(model.model.rotary_emb.inv_freq)  # of a head's width
    return min(layers, model.config.num_key_value_heads, _code_width(model), half - 3) >= 2


def _code_width(model: Any) -> int:
    """Return how many entries of the residual stream a token's code takes."""
    slow_pairs = int((model.model.rotary_emb.inv_freq < _SLOW_ANGLE).sum())
    return min(slow_pairs, model.config.hidden_size // 8)


@torch.no_grad()
def start_comparing(model: Any, sizes: Mapping[int, int]) -> None:
    """Write the three heads into a llama, unless it is too small to hold them.

    `sizes` maps numbers to their tokens, whose embeddings are made to grow with them.
    """
    if not has_room(model, model.config.num_hidden_layers):
        return
    angles = model.model.rotary_emb.inv_freq
    half = len(angles)  # of a head's width
    count = _code_width(model)

    # Four parts of the residual stream: two random codes for the token, room for the previous
    # token's code, and a constant.
    code, second_code, previous, constant = torch.arange(4 * count).view(4, count)
    table = model.get_input_embeddings().weight
    for part in (code, second_code):
        table[:, part] = _ENTRY * count**0.5 * normalize(table[:, part])
    table[:, previous] = 0
    table[:, constant] = _ENTRY
    for size, token in sizes.items():
        table[token, -4:] = 1.8 * (size / max(sizes) - 0.5)

    # A weight of `unit` in both query and key gives a score of 1 for each code that matches.
    unit = float(table.square().mean().sqrt()) / _ENTRY * ((2 * half) ** 0.5 / count) ** 0.5
    first, second = (layer.self_attn for layer in model.model.layers[:2])
    _match(first, 1, half, torch.cat([code, second_code]), unit * 4**0.5)  # equal tokens
    _match(second, 0, half, torch.cat([code, previous]), unit * 8**0.5)  # equal pairs

    # The first head of the first layer attends to the previous token, and copies its code.
    query = first.q_proj.weight
    key = first.k_proj.weight
    value = first.v_proj.weight
    query[: 2 * half] = 0
    key[: 2 * half] = 0
    for pair, score in enumerate(_PREVIOUS_TOKEN_SCORES):  # keys are turned ahead by one position
        weight = unit * (score / count) ** 0.5
        query[pair, constant] = weight
        key[pair, constant] = weight * angles[pair].cos()
        key[pair + half, constant] = weight * angles[pair].sin()
    value[:count] = 0
    value[code, code] = 1
    first.o_proj.weight[previous, code] = 0.35


def _match(attention: Any, head: int, half: int, inputs: torch.Tensor, weight: float) -> None:
    """Make a head attend where these inputs equal its own, through its slowest rotary pairs."""
    start = head * 2 * half
    slowest = torch.arange(half - len(inputs) // 2, half)
    rows = start + torch.cat([slowest, slowest + half])
    for projection in (attention.q_proj.weight, attention.k_proj.weight):
        projection[start : start + 2 * half] = 0
        projection[rows, inputs] = weight
