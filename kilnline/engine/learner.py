"""The state that training changes, and one optimiser step on it."""

import gc
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from kilnline.config.runtime import Runtime
from kilnline.core.errors import KilnlineError, is_out_of_memory
from kilnline.core.processes import keep_freed_memory
from kilnline.core.progress import say
from kilnline.engine.devices import avoid_faulty_experts, compiled_or_eager, ordered_sums
from kilnline.engine.feeder import Feeder
from kilnline.engine.memory import (
    HALVINGS,
    NeedsSmallerMicroBatches,
    fitting_accumulation,
    whole_gradients_fit,
)
from kilnline.engine.objective import Batch, Loss, Objective
from kilnline.engine.optimizers import build_optimizers
from kilnline.engine.precision import LossScale, autocast, compute_type, tensor_cores
from kilnline.engine.ranks import Ranks
from kilnline.engine.schedules import Schedule, total_steps
from kilnline.engine.settings import TrainSettings
from kilnline.engine.sharding import Sharding, local, sharded_like, whole
from kilnline.engine.state import Tensors, restore_optimizer, save_optimizer

# Hidden weights times tokens beyond which compiling pays. A CPU spends a minute to save a sixth.
_WORK_WORTH_COMPILING = {"cpu": 5e12, "cuda": 3e15}


class Learner:
    """An objective on its device, with its optimisers, its schedule and its weight average."""

    def __init__(
        self,
        objective: Objective,
        settings: TrainSettings,
        ranks: Ranks,
        runtime: Runtime | None = None,
    ) -> None:
        keep_freed_memory()
        runtime = runtime or Runtime()
        device = ranks.device
        self.objective = objective
        self.settings = settings
        self.ranks = ranks
        self.steps = total_steps(settings, objective)
        self.schedule = Schedule(settings, self.steps)
        self.tokens_per_step = settings.batch_size * objective.tokens_per_row
        self.dtype = compute_type(settings.precision, device)
        self.cost = objective.cost(self.dtype.itemsize)

        planned = fitting_accumulation(self.cost, settings, runtime, ranks)
        planned *= 2 ** int(os.environ.get(HALVINGS, 0))
        self.accumulation = ranks.largest(min(planned, settings.batch_size // ranks.size))

        avoid_faulty_experts(objective.model, device)
        self.sharding = None
        self._reduces_once = True  # in a step, rather than after each micro-batch
        if ranks.size > 1 and runtime.parallelism == "fsdp":
            fits = whole_gradients_fit(self.cost, settings, runtime, ranks, self.accumulation)
            lacks_room = ranks.largest(int(not fits))  # on any rank, as all must reduce together
            self._reduces_once = not lacks_room
            self.sharding = Sharding(objective, ranks, self.dtype)
        else:
            objective.to(device)
        self.weights = {
            name: weight
            for name, weight in objective.model.named_parameters()
            if weight.requires_grad
        }
        self.optimizers = build_optimizers(objective, settings)
        self._peaks = [group.get("lr") for group in self._groups()]
        self.average = WeightAverage(self.weights, settings.ema)
        self._scale = None
        if self.dtype == torch.float16:
            self._scale = LossScale(self.tokens_per_step, device)
        self._feeder = Feeder(objective, device, self.steps)

        self._ddp = None
        if ranks.size > 1 and not self.sharding:
            may_skip_weights = not objective.uses_every_weight
            self._ddp = DistributedDataParallel(objective, find_unused_parameters=may_skip_weights)
        self._forward: Any = self._ddp or objective
        self.is_compiled = self._should_compile()
        self._summing = ordered_sums if self.is_compiled and device.type == "cpu" else nullcontext
        if self.is_compiled:
            self._forward = compiled_or_eager(self._forward, device)

    def _groups(self) -> list[dict[str, Any]]:
        """List the optimisers' groups. Loading a checkpoint replaces them, so none is held."""
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def _should_compile(self) -> bool:
        if self.settings.compile is not None:
            return self.settings.compile
        size = sum(weight.numel() for weight in self.objective.hidden_matrices())
        threshold = _WORK_WORTH_COMPILING.get(self.ranks.device.type, float("inf"))
        return self.objective.compiles and size * self.steps * self.tokens_per_step > threshold

    def step(self, step: int) -> Tensors:
        """Train on one batch, and return its figures on the device, so the host need not wait."""
        self.objective.train()
        with self._summing(), tensor_cores(self.ranks.device):
            sums = self._gradients_if_they_fit(step)
            while sums is None:
                self._halve_micro_batches()
                sums = self._gradients_if_they_fit(step)
        terms = sums.pop("terms").clamp_min(1e-12)
        figures = {name: value / terms for name, value in sums.items()}
        figures |= self._normalise_gradients(terms)
        share = self.schedule.share(step)
        for group, peak in zip(self._groups(), self._peaks, strict=True):
            if peak is not None:  # a plug-in's optimiser may have no rate
                group["lr"] = peak * share
        for optimizer in self.optimizers:
            optimizer.step()
        self.objective.zero_grad()
        self.average.update(step)
        return figures

    def _gradients_if_they_fit(self, step: int) -> Tensors | None:
        """Accumulate the gradients, or return None if smaller micro-batches are needed."""
        try:
            return self._accumulate_gradients(step)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            if self.accumulation >= self.settings.batch_size // self.ranks.size:
                raise KilnlineError(
                    "out of memory, even with one row at a time. Turn on "
                    "train.activation_checkpointing, share the model among processes with "
                    "runtime.parallelism: fsdp, or choose a smaller model."
                ) from None
            if self.ranks.size > 1:  # the others may be inside a collective, so all start again
                raise NeedsSmallerMicroBatches from None
        return None  # outside the handler, whose traceback holds the failed pass's tensors

    def _halve_micro_batches(self) -> None:
        self.objective.zero_grad()
        gc.collect()
        torch.cuda.empty_cache()
        self.accumulation = min(2 * self.accumulation, self.settings.batch_size)
        say(f"out of memory; going on with each step in {self.accumulation} micro-batches")

    def _accumulate_gradients(self, step: int) -> Tensors:
        """Run each micro-batch forward and backward. Return the figures' sums over all ranks."""
        # For dropout and sampling, so that a resumed run draws the same numbers.
        torch.manual_seed(hash((self.settings.seed, step, self.ranks.rank)) % 2**63)
        sums: Tensors = defaultdict(lambda: torch.zeros((), device=self.ranks.device))
        rows = self.ranks.micro_batches(self.settings.batch_size, self.accumulation)
        batches = self._feeder.batches(step, rows)
        for batch in batches:
            reduces = batch is batches[-1] or not self._reduces_once
            if self.sharding:
                self.sharding.reduce_gradients(reduces)
            with self._ddp.no_sync() if self._ddp and not reduces else nullcontext():
                loss = self._forward_and_backward(batch)
            sums["terms"] += loss.terms
            sums["loss"] += loss.total.detach()
            for name, mean in (loss.logged or {}).items():
                sums[name] += mean.detach() * loss.terms
        own_sums = torch.stack(list(sums.values()))
        all_sums = self.ranks.sum(own_sums)
        return dict(zip(sums, all_sums, strict=True))

    def _forward_and_backward(self, batch: Batch) -> Loss:
        with autocast(self.ranks.device, self.dtype):
            loss: Loss = self._forward(batch)
        minimised = loss.total
        if loss.penalty is not None:
            minimised = minimised + loss.penalty
        if self._scale:
            minimised = minimised * self._scale.value
        minimised.backward()
        return loss

    @torch.no_grad()
    def _normalise_gradients(self, terms: Tensor) -> Tensors:
        """Turn the gradients of a sum into the clipped gradients of a mean, in one pass."""
        gradients = [weight.grad for weight in self.weights.values() if weight.grad is not None]
        scale = self.ranks.size / terms  # ranks are averaged; we want the mean over terms
        if self._scale:
            scale = scale / self._scale.value
        raw_norm = whole(torch.nn.utils.get_total_norm(gradients, foreach=None))
        norm = raw_norm * scale
        if self.settings.clip:
            scale = scale * (self.settings.clip / (norm + 1e-6)).clamp(max=1.0)
        own_parts = [local(gradient) for gradient in gradients]
        torch._foreach_mul_(own_parts, scale)
        if not self._scale:
            return {"gradient_norm": norm}
        overflowed = self._scale.update(norm, own_parts)
        return {"gradient_norm": norm.masked_fill(overflowed, 0), "overflow": overflowed.float()}

    @torch.no_grad()
    def validate(self) -> dict[str, float]:
        """Score the averaged weights. If they are sharded, every rank must call this."""
        self.objective.eval()
        with self.average.applied():
            if self.sharding:
                return self.sharding.validate(self.ranks.device)
            return self.objective.validate()

    def state(self) -> tuple[Tensors, list[Any]]:
        """Return what a checkpoint holds: all tensors, and each optimiser's other values."""
        tensors = self._tensors()
        optimizers = []
        for index, optimizer in enumerate(self.optimizers):
            saved = save_optimizer(optimizer, f"optimizer/{index}", tensors)
            optimizers.append(saved)
        return tensors, optimizers

    @torch.no_grad()
    def restore(self, tensors: Mapping[str, Tensor], optimizers: list[Any] | None) -> None:
        """Load what `state` returned. Without `optimizers`, their state stays as it is."""
        names = set(tensors)
        for name, tensor in self._tensors().items():
            if name != "loss_scale" or name in names:  # another card may not have needed one
                tensor.copy_(sharded_like(tensors[name], tensor))
        if optimizers is not None:
            for optimizer, saved in zip(self.optimizers, optimizers, strict=True):
                restore_optimizer(optimizer, saved, tensors)

    def finish(self) -> None:
        """Leave the objective with an ordinary model, which has the averaged weights."""
        self.average.swap()
        if self.sharding:
            self.sharding.undo()
        self.objective.eval()

    def _tensors(self) -> Tensors:
        tensors = changing_tensors(self.objective.model)
        if self._scale:
            tensors["loss_scale"] = self._scale.state
        for name, average in self.average.tensors.items():
            tensors[f"average/{name}"] = average
        return tensors


def changing_tensors(model: nn.Module) -> Tensors:
    """Return the model's tensors that training may change, by their names in a checkpoint."""
    tensors: Tensors = {}
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            tensors[f"weight/{name}"] = weight
    stored = model.state_dict()  # a running mean is in there, and a table of angles is not
    for name, buffer in model.named_buffers():
        if name in stored:
            tensors[f"buffer/{name}"] = buffer
    return tensors


class WeightAverage:
    """An exponential moving average of weights. With decay 0 it holds and changes nothing."""

    def __init__(self, weights: dict[str, nn.Parameter], decay: float) -> None:
        self._weights = weights if decay else {}
        self._decay = decay
        self.tensors = {name: weight.detach().clone() for name, weight in self._weights.items()}

    @torch.no_grad()
    def update(self, step: int) -> None:
        # Debiased, so that a short run's average holds nothing of the random initial weights.
        share = (1 - self._decay) / (1 - self._decay ** (step + 1))
        for name, weight in self._weights.items():
            self.tensors[name].lerp_(weight, share)

    @torch.no_grad()
    def swap(self) -> None:
        """Exchange the model's weights with their averages."""
        for name, weight in self._weights.items():
            raw = weight.detach().clone()
            weight.copy_(self.tensors[name])
            self.tensors[name].copy_(raw)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Give the model the averaged weights for the length of the block."""
        self.swap()
        try:
            yield
        finally:
            self.swap()
