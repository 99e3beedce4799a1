"""FSDP2 (Zhao et al., 2023): each rank holds a slice of every weight, gradient and moment."""

import copy
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from kilnline.core.errors import KilnlineError
from kilnline.engine.objective import Objective
from kilnline.engine.ranks import Ranks

_RUN = "run_gathered"  # a method that we add to each layer, around which FSDP gathers its weights


class Sharding:
    """Shards an objective in place, and can make it an ordinary module again."""

    def __init__(self, objective: Objective, ranks: Ranks) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

        for name, weight in objective.named_parameters():
            if weight.ndim == 0:
                raise KilnlineError(
                    f"runtime.parallelism: fsdp cannot split {name}, which has no axis. Give it "
                    "the shape (1,), or use ddp."
                )
        self._objective: Any = objective
        layers = objective.prepare_for_sharding()
        # FSDP replaces each module's weights, class and hooks, so `undo` needs the originals.
        self._weights = dict(objective.named_parameters())
        self._modules = [
            (module, type(module), _attributes(module)) for module in objective.modules()
        ]
        mesh = init_device_mesh(ranks.device.type, (ranks.size,))
        units: list[tuple[Any, str]] = [(layer, _RUN) for layer in layers]
        for unit, method in (*units, (objective, "validate")):
            originals = [weight for weight in unit.parameters() if not is_sharded(weight)]
            fully_shard(unit, mesh=mesh)
            if method == _RUN:
                setattr(unit, _RUN, MethodType(_run_block, unit))
            register_fsdp_forward_method(unit, method)
            for weight in originals:  # FSDP has moved these to the device, whole
                weight.data = torch.empty(0)

    def release(self) -> None:
        """Shard the outermost weights again, which stay gathered if no backward pass follows."""
        self._objective.reshard()

    @torch.no_grad()
    def undo(self) -> None:
        """Leave the whole model on the CPU."""
        for name, weight in self._objective.named_parameters():
            self._weights[name].data = whole(weight).cpu()
        for module, kind, attributes in self._modules:
            object.__setattr__(module, "__class__", kind)
            module.__dict__ = attributes
        self._objective.cpu()


def _attributes(module: nn.Module) -> dict[str, Any]:
    """Copy a module's attributes, with the dicts and lists that FSDP changes in place."""
    return {
        name: copy.copy(value) if isinstance(value, dict | list) else value
        for name, value in vars(module).items()
    }


def _run_block(layer: nn.Module, block: Callable[..., Any], *inputs: Any) -> Any:
    return block(layer, *inputs)


def gathered(block: Callable[..., Any], *inputs: Any) -> Any:
    """Call `block(*inputs)`. If the first input is a sharded layer, gather its weights for it."""
    run = getattr(inputs[0], _RUN, None)
    return block(*inputs) if run is None else run(block, *inputs[1:])


def is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "device_mesh")


def whole(tensor: Any) -> Tensor:
    """Return a tensor with all ranks' parts. If it is sharded, every rank must call this."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def local(tensor: Any) -> Tensor:
    return tensor.to_local() if is_sharded(tensor) else tensor


def sharded_like(value: Tensor, weight: Any) -> Tensor:
    """Return this rank's part of `value`, which every rank has whole, if `weight` is sharded."""
    if not is_sharded(weight) or value.shape != weight.shape:
        return value
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value, weight.device_mesh, weight.placements, src_data_rank=None)
