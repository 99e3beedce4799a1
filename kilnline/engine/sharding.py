"""FSDP2 (Zhao et al., 2023): each rank holds a slice of every weight, gradient and moment."""

import copy
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from kilnline.core.errors import KilnlineError
from kilnline.engine.objective import Objective
from kilnline.engine.precision import autocast
from kilnline.engine.ranks import Ranks

_RUN = "run_gathered"  # a method that we add to each layer, around which FSDP gathers its weights


class Sharding:
    """Shards an objective in place, and can make it an ordinary module again."""

    def __init__(self, objective: Objective, ranks: Ranks, dtype: torch.dtype) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import (
            MixedPrecisionPolicy,
            fully_shard,
            register_fsdp_forward_method,
        )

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
        # Autocast would round the layers' matrices anyway, and this halves what is sent.
        self.gathered_type = dtype if objective.has_castable_layers else torch.float32
        cast = MixedPrecisionPolicy(self.gathered_type, torch.float32, cast_forward_inputs=False)
        units: list[tuple[Any, str, Any]] = [(layer, _RUN, cast) for layer in layers]
        for unit, method, policy in (*units, (objective, "validate", MixedPrecisionPolicy())):
            originals = [weight for weight in unit.parameters() if not is_sharded(weight)]
            fully_shard(unit, mesh=mesh, mp_policy=policy)
            if method == _RUN:
                setattr(unit, _RUN, MethodType(_run_block, unit))
            register_fsdp_forward_method(unit, method)
            for weight in originals:  # FSDP has moved these to the device, whole
                weight.data = torch.empty(0)

    def reduce_gradients(self, is_due: bool) -> None:
        """Say whether the next backward pass reduces the gradients, or leaves each rank its own."""
        self._objective.set_requires_gradient_sync(is_due)

    def validate(self, device: torch.device) -> dict[str, float]:
        with autocast(device, self.gathered_type):
            scores = self._objective.validate()
        self._objective.reshard()  # with no backward pass, the outermost weights stay gathered
        return scores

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


def ranks_of(tensor: Any) -> int:
    """Return how many ranks share the tensor."""
    return tensor.device_mesh.size() if is_sharded(tensor) else 1


def map_matrices(function: Callable[[Tensor], Tensor], stack: Any) -> Tensor:
    """Apply a function of whole matrices, (count, rows, columns), to a stack of weights' values.

    If the stack is sharded, one exchange gives each rank some of its weights whole, and another
    sends the results back. So no rank repeats another's work.
    """
    if not is_sharded(stack):
        return function(stack.flatten(0, -3)).view_as(stack)
    from torch.distributed.tensor import DTensor, Shard

    by_weight = [Shard(0)]
    own = stack.redistribute(placements=by_weight).to_local()
    results = map_matrices(function, own)
    mesh = stack.device_mesh
    joined = DTensor.from_local(results, mesh, by_weight, shape=stack.shape, stride=stack.stride())
    return joined.redistribute(placements=stack.placements)


def sharded_like(value: Tensor, weight: Any) -> Tensor:
    """Return this rank's part of `value`, which every rank has whole, if `weight` is sharded."""
    if not is_sharded(weight) or value.shape != weight.shape:
        return value
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value, weight.device_mesh, weight.placements, src_data_rank=None)
