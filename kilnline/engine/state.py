"""Any optimiser's state as tensors and JSON values, which a checkpoint can hold."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer

from kilnline.core.errors import KilnlineError
from kilnline.engine.sharding import sharded_like

Tensors = dict[str, torch.Tensor]


def save_optimizer(optimizer: Optimizer, prefix: str, tensors: Tensors) -> Any:
    """Add its tensors to `tensors`, and return the rest as JSON values.

    Besides its state dict, that holds counters and tensors that it keeps as attributes.
    """
    own = optimizer.state_dict()
    attributes = {
        name: value
        for name, value in vars(optimizer).items()
        if isinstance(value, int | float | torch.Tensor) and name != "_opt_called"
    }
    return {
        "state": _flattened(own.pop("state"), prefix, tensors),
        "rest": _flattened(own, f"{prefix}/rest", tensors),
        "attributes": _flattened(attributes, f"{prefix}/attributes", tensors),
    }


def restore_optimizer(optimizer: Optimizer, saved: Any, tensors: Mapping[str, Any]) -> None:
    """Load what `save_optimizer` returned into a newly built optimiser."""
    state = _rebuilt(saved["state"], tensors)
    rest = _rebuilt(saved["rest"], tensors)
    attributes = _rebuilt(saved["attributes"], tensors)

    groups = zip(optimizer.param_groups, rest["param_groups"], strict=True)
    rest["param_groups"] = [built | stored for built, stored in groups]
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    for index, slots in state.items():
        for slot, value in slots.items():
            if isinstance(value, torch.Tensor):
                slots[slot] = sharded_like(value, weights[index])
    optimizer.load_state_dict({**rest, "state": state})

    for index, weight in enumerate(weights):
        for slot, value in state.get(index, {}).items():
            loaded = optimizer.state[weight][slot]
            # torch casts tensors to their weight's type, and takes text for a sequence.
            if isinstance(value, torch.Tensor) and value.dtype != loaded.dtype:
                optimizer.state[weight][slot] = value.to(loaded.device)
            elif isinstance(value, str):
                optimizer.state[weight][slot] = value
    for name, value in attributes.items():
        if isinstance(value, torch.Tensor):
            value = value.to(weights[0].device)
        setattr(optimizer, name, value)


def _flattened(value: Any, name: str, tensors: Tensors) -> Any:
    """Serialise a value as JSON. Its tensors are added to `tensors`, and referred to by name."""
    if isinstance(value, torch.Tensor):
        tensors[name] = value
        return {"tensor": name}
    if isinstance(value, dict):
        return {"dict": [[key, _flattened(value[key], f"{name}/{key}", tensors)] for key in value]}
    if isinstance(value, list | tuple):
        items = [_flattened(item, f"{name}/{at}", tensors) for at, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, int | float | str):
        return value
    if callable(value) or isinstance(value, torch.dtype | torch.device):
        return {"setting": None}  # a group's choice, which building the optimiser makes again
    raise KilnlineError(
        f"train.optimizer: a checkpoint cannot hold its {name.rpartition('/')[2]!r}, which is a "
        f"{type(value).__name__}. Keep state in tensors, numbers, text, lists and dicts."
    )


def _rebuilt(saved: Any, tensors: Mapping[str, Any]) -> Any:
    """Undo `_flattened`."""
    match saved:
        case {"tensor": name}:
            return tensors[name].clone()
        case {"dict": pairs}:
            kept = (pair for pair in pairs if pair[1] != {"setting": None})
            return {key: _rebuilt(value, tensors) for key, value in kept}
        case {"tuple": items}:
            return tuple(_rebuilt(items, tensors))
        case list():
            return [_rebuilt(item, tensors) for item in saved]
    return saved
