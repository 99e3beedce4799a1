"""TOKENIZER_STATS.json."""

from collections import Counter
from collections.abc import Iterable

import numpy as np


def length_statistics(lengths: Iterable[int], vocab_size: int, unit: str) -> dict[str, int]:
    """`unit` is what each length measures, such as "scene"."""
    values, counts = np.array(sorted(Counter(lengths).items())).T
    cumulative = np.cumsum(counts)
    median, p90 = values[np.searchsorted(cumulative, np.array([0.5, 0.9]) * cumulative[-1])]
    return {
        "vocab_size": vocab_size,
        f"median_tokens_per_{unit}": int(median),
        f"p90_tokens_per_{unit}": int(p90),
        "max_tokens": int(values[-1]),
        f"n_train_{unit}s": int(cumulative[-1]),
    }
