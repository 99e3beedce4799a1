"""Shapes and relative change by layer, reading a slice of one tensor at a time."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from kilnline.compare.causes import Change, changed_values
from kilnline.core.errors import RESTORE, KilnlineError
from kilnline.core.files import list_files

_SLICE_VALUES = 2**20
_NUMBERED_LAYER = re.compile(r".*?\.\d+(?=\.)")


@dataclass(frozen=True)
class Layer:
    name: str
    weights: int  # in the tensors that have one shape on both sides
    relative_change: float | None  # |b - a| / |a|; None where that is not a finite number


@dataclass(frozen=True)
class Weights:
    a: int
    b: int
    shapes: list[Change]  # None for a tensor that one side lacks
    layers: list[Layer]


def compare_weights(a: Path, b: Path) -> Weights:
    with ExitStack() as stack:
        one, two = _open_tensors(a, stack), _open_tensors(b, stack)
        shapes = [
            {name: tensor.get_shape() for name, tensor in side.items()} for side in (one, two)
        ]
        sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(3))
        for name in sorted(one, key=_in_number_order):
            if shapes[0][name] == shapes[1].get(name):
                for old, new in zip(_slices(one[name]), _slices(two[name]), strict=True):
                    sums[_layer(name)] += old.size, np.square(new - old).sum(), np.square(old).sum()
    layers = [
        Layer(name, int(size), _ratio(moved, norm)) for name, (size, moved, norm) in sums.items()
    ]
    totals = [sum(map(math.prod, side.values())) for side in shapes]
    return Weights(totals[0], totals[1], changed_values(*shapes), layers)


def _open_tensors(folder: Path, stack: ExitStack) -> dict[str, Any]:
    tensors: dict[str, Any] = {}
    for file in list_files(folder):
        if file.suffix != ".safetensors":
            continue
        try:
            opened = stack.enter_context(safe_open(file, "np"))
            names = opened.keys()
            if any(opened.get_slice(name).get_dtype() == "BF16" for name in names):
                opened = stack.enter_context(safe_open(file, "pt"))  # NumPy has no bfloat16
        except SafetensorError as error:
            raise KilnlineError(f"{file} is damaged ({error}). {RESTORE}") from None
        prefix = "".join(f"{part}/" for part in file.parent.relative_to(folder).parts)
        tensors |= {prefix + name: opened.get_slice(name) for name in names}
    if not tensors:
        raise KilnlineError(f"{folder} holds no weights. {RESTORE}")
    return tensors


def _slices(tensor: Any) -> Iterator[np.ndarray]:
    shape = tensor.get_shape()
    if not math.prod(shape):
        return
    rows = max(1, _SLICE_VALUES // math.prod(shape[1:]))
    for start in range(0, shape[0] if shape else 1, rows):
        values = tensor[start : min(start + rows, shape[0])] if shape else tensor[...]
        yield np.asarray(values.float() if hasattr(values, "float") else values, np.float64)


def _ratio(moved: float, norm: float) -> float | None:
    if moved == 0:
        return 0.0
    return math.sqrt(moved / norm) if norm and math.isfinite(moved + norm) else None


def _layer(name: str) -> str:
    numbered = _NUMBERED_LAYER.match(name)
    return numbered[0] if numbered else re.sub(r"\.(weight|bias)$", "", name)


def _in_number_order(name: str) -> list[str]:
    return [part.zfill(9) if part.isdigit() else part for part in name.split(".")]
