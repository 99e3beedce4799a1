"""What keeps the scores of a model that diverged readable, and their JSON valid."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from kilnline.core.errors import KilnlineError, Wording

DIVERGED = Wording(
    "The model's weights are damaged or its training diverged. Copy it again, or train it with a "
    "lower train.lr."
)


def perplexity(loss: float) -> float | None:
    """Return exp(loss), or None above a loss of about 709, where no float can hold it."""
    try:
        return math.exp(loss)
    except OverflowError:
        return None


def require_finite_scores(scores: Mapping[str, Any]) -> None:
    """Refuse a NaN or an infinity at any depth, and name the first."""
    for name, number in _numbers(scores, ""):
        if not math.isfinite(number):
            raise KilnlineError(f"the score {name} is {number}. {DIVERGED}")


def _numbers(value: Any, name: str) -> Iterator[tuple[str, float]]:
    if isinstance(value, float):
        yield name, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _numbers(item, f"{name}.{key}" if name else key)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _numbers(item, name)
