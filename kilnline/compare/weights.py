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
from kilnline.core.locations import SAVED_STEPS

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
        old = _open_tensors(a, stack)
        new = _open_tensors(b, stack)
        old_shapes = {name: tensor.get_shape() for name, tensor in old.items()}
        new_shapes = {name: tensor.get_shape() for name, tensor in new.items()}
        # For each layer: its weights, the squared change, and the squared norm before it.
        sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(3))
        for name in sorted(old, key=_in_number_order):
            if old_shapes[name] != new_shapes.get(name):
                continue
            for before, after in zip(_slices(old[name]), _slices(new[name]), strict=True):
                moved = np.square(after - before).sum()
                sums[_layer(name)] += (before.size, moved, np.square(before).sum())
    layers = [
        Layer(name, int(size), _ratio(moved, norm)) for name, (size, moved, norm) in sums.items()
    ]
    return Weights(
        a=sum(map(math.prod, old_shapes.values())),
        b=sum(map(math.prod, new_shapes.values())),
        shapes=changed_values(old_shapes, new_shapes),
        layers=layers,
    )


def _open_tensors(folder: Path, stack: ExitStack) -> dict[str, Any]:
    """Open a model's final tensors by name, without reading them. `stack` closes their files."""
    tensors: dict[str, Any] = {}
    for file in list_files(folder):
        if file.suffix != ".safetensors" or file.is_relative_to(folder / SAVED_STEPS):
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
    """Read a stored tensor a few rows at a time, so that memory does not grow with the model."""
    shape = tensor.get_shape()
    if not shape:
        yield _as_float64(tensor[...])
    elif math.prod(shape):
        rows = max(1, _SLICE_VALUES // math.prod(shape[1:]))
        for start in range(0, shape[0], rows):
            yield _as_float64(tensor[start : min(start + rows, shape[0])])


def _as_float64(values: Any) -> np.ndarray:
    is_from_torch = hasattr(values, "float")
    return np.asarray(values.float() if is_from_torch else values, np.float64)


def _ratio(moved: float, norm: float) -> float | None:
    if moved == 0:
        return 0.0
    return math.sqrt(moved / norm) if norm and math.isfinite(moved + norm) else None


def _layer(name: str) -> str:
    """Return a tensor's layer: blocks.2 for blocks.2.mlp.weight, and head for head.bias."""
    numbered = _NUMBERED_LAYER.match(name)
    return numbered[0] if numbered else re.sub(r"\.(weight|bias)$", "", name)


def _in_number_order(name: str) -> list[str]:
    return [part.zfill(9) if part.isdigit() else part for part in name.split(".")]
