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
from kilnline.engine.devices import compiled_or_eager, ordered_sums
from kilnline.engine.feeder import Feeder
from kilnline.engine.memory import HALVINGS, NeedsSmallerPieces, fitting_accumulation
from kilnline.engine.objective import Loss, Objective
from kilnline.engine.optimizers import build_optimizers
from kilnline.engine.precision import LossScale, autocast, compute_type, tensor_cores
from kilnline.engine.ranks import Ranks
from kilnline.engine.schedules import lr_share, total_steps
from kilnline.engine.settings import TrainSettings
from kilnline.engine.sharding import Sharding, local, sharded_like, whole
from kilnline.engine.state import Tensors, restore_optimizer, save_optimizer

# Hidden weights times tokens beyond which compiling pays. A CPU spends a minute to save a sixth.
_WORK_WORTH_COMPILING = {"cpu": 5e12, "cuda": 3e15}


class Learner:
    def __init__(
        self,
        objective: Objective,
        settings: TrainSettings,
        ranks: Ranks,
        runtime: Runtime | None = None,
    ) -> None:
        keep_freed_memory()
        runtime, device = runtime or Runtime(), ranks.device
        self.objective, self.settings, self.ranks = objective, settings, ranks
        self.steps = total_steps(settings, objective)
        self.tokens_per_step = settings.batch_size * objective.tokens_per_row
        self.dtype = compute_type(settings.precision, device)
        self.cost = objective.cost(self.dtype.itemsize)
        planned = fitting_accumulation(self.cost, settings, runtime, ranks)
        halved = planned << int(os.environ.get(HALVINGS, 0))
        self.accumulation = ranks.largest(min(halved, settings.batch_size // ranks.size))
        is_sharded = ranks.size > 1 and runtime.parallelism == "fsdp"
        self.sharding = Sharding(objective, ranks) if is_sharded else None
        if not is_sharded:
            objective.to(device)
        self.weights = {
            name: weight
            for name, weight in objective.model.named_parameters()
            if weight.requires_grad
        }
        self.optimizers = build_optimizers(objective, settings)
        self._peaks = [[group.get("lr") for group in one.param_groups] for one in self.optimizers]
        self.average = WeightAverage(self.weights, settings.ema)
        self._scale = None
        if self.dtype == torch.float16:
            self._scale = LossScale(self.tokens_per_step, device)
        self._feeder = Feeder(objective, device, self.steps)
        self._ddp = None
        if ranks.size > 1 and not is_sharded:
            is_unsure = not objective.uses_every_weight
            self._ddp = DistributedDataParallel(objective, find_unused_parameters=is_unsure)
        self._forward: Any = self._ddp or objective
        is_compiled = self._should_compile()
        self._sums = ordered_sums if is_compiled and device.type == "cpu" else nullcontext
        if is_compiled:
            self._forward = compiled_or_eager(self._forward, device)

    def _should_compile(self) -> bool:
        if self.settings.compile is not None:
            return self.settings.compile
        size = sum(weight.numel() for weight in self.objective.hidden_matrices())
        threshold = _WORK_WORTH_COMPILING.get(self.ranks.device.type, float("inf"))
        return self.objective.compiles and size * self.steps * self.tokens_per_step > threshold

    def step(self, step: int) -> Tensors:
        """Train on one batch. The figures stay on the device, so the host need not wait."""
        self.objective.train()
        with self._sums(), tensor_cores(self.ranks.device):
            while (sums := self._gradients_if_they_fit(step)) is None:
                self._halve_pieces()
        terms = sums.pop("terms").clamp_min(1e-12)
        figures = {name: value / terms for name, value in sums.items()}
        figures |= self._normalise_gradients(terms)
        share = lr_share(self.settings, step, self.steps)
        for optimizer, peaks in zip(self.optimizers, self._peaks, strict=True):
            for group, peak in zip(optimizer.param_groups, peaks, strict=True):
                if peak is not None:
                    group["lr"] = peak * share
            optimizer.step()
        self.objective.zero_grad()
        self.average.update(step)
        return figures

    def _gradients_if_they_fit(self, step: int) -> Tensors | None:
        try:
            return self._accumulate_gradients(step)
        except (RuntimeError, MemoryError) as error:
            is_one_row = self.accumulation >= self.settings.batch_size // self.ranks.size
            if not is_out_of_memory(error):
                raise
            if is_one_row:
                raise KilnlineError(
                    "out of memory, even with one row at a time. Turn on "
                    "train.activation_checkpointing, share the model among processes with "
                    "runtime.parallelism: fsdp, or choose a smaller model."
                ) from None
            if self.ranks.size > 1:  # the others may be inside a collective, so all start again
                raise NeedsSmallerPieces from None
        return None  # only now are the failed pass's tensors free

    def _halve_pieces(self) -> None:
        self.objective.zero_grad()
        gc.collect()
        torch.cuda.empty_cache()
        self.accumulation = min(2 * self.accumulation, self.settings.batch_size)
        say(f"out of memory; going on with each step in {self.accumulation} pieces")

    def _accumulate_gradients(self, step: int) -> Tensors:
        # For dropout and sampling, so that a resumed run draws the same numbers.
        torch.manual_seed(hash((self.settings.seed, step, self.ranks.rank)) % 2**63)
        device = self.ranks.device
        sums: Tensors = defaultdict(lambda: torch.zeros((), device=device))
        pieces = self.ranks.pieces(self.settings.batch_size, self.accumulation)
        batches = self._feeder.batches(step, pieces)
        for batch in batches:
            with self._ddp.no_sync() if self._ddp and batch is not batches[-1] else nullcontext():
                with autocast(device, self.dtype):
                    loss: Loss = self._forward(batch)
                total = loss.total if loss.penalty is None else loss.total + loss.penalty
                (total * self._scale.value if self._scale else total).backward()
            sums["terms"] += loss.terms
            sums["loss"] += loss.total.detach()
            for name, mean in (loss.logged or {}).items():
                sums[name] += mean.detach() * loss.terms
        return dict(zip(sums, self.ranks.sum(torch.stack(list(sums.values()))), strict=True))

    @torch.no_grad()
    def _normalise_gradients(self, terms: Tensor) -> Tensors:
        gradients = [weight.grad for weight in self.weights.values() if weight.grad is not None]
        scale = self.ranks.size / terms  # ranks are averaged; we want the mean over terms
        if self._scale:
            scale = scale / self._scale.value
        norm = whole(torch.nn.utils.get_total_norm(gradients, foreach=None)) * scale
        if self.settings.clip:
            scale = scale * (self.settings.clip / (norm + 1e-6)).clamp(max=1.0)
        parts = [local(gradient) for gradient in gradients]
        torch._foreach_mul_(parts, scale)
        if not self._scale:
            return {"gradient_norm": norm}
        overflowed = self._scale.update(norm, parts)
        return {"gradient_norm": norm.masked_fill(overflowed, 0), "overflow": overflowed.float()}

    @torch.no_grad()
    def validate(self) -> dict[str, float]:
        """If the weights are sharded, every rank must call this."""
        self.objective.eval()
        with self.average.applied():
            scores = self.objective.validate()
            if self.sharding:
                self.sharding.release()
        return scores

    def state(self) -> tuple[Tensors, list[Any]]:
        """All tensors, and what else each optimiser holds."""
        tensors = self._tensors()
        numbered = enumerate(self.optimizers)
        return tensors, [save_optimizer(one, f"optimizer/{at}", tensors) for at, one in numbered]

    @torch.no_grad()
    def restore(self, tensors: Mapping[str, Tensor], optimizers: list[Any] | None) -> None:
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
        model = self.objective.model
        stored = model.state_dict()  # a running mean is in there, and a table of angles is not
        tensors: Tensors = {f"weight/{name}": weight for name, weight in self.weights.items()}
        tensors |= {f"buffer/{name}": one for name, one in model.named_buffers() if name in stored}
        tensors |= {"loss_scale": self._scale.state} if self._scale else {}
        return tensors | {f"average/{name}": one for name, one in self.average.tensors.items()}


class WeightAverage:
    """With decay 0 it holds nothing and changes nothing."""

    def __init__(self, weights: dict[str, nn.Parameter], decay: float) -> None:
        self._weights, self._decay = (weights if decay else {}), decay
        self.tensors = {name: weight.detach().clone() for name, weight in self._weights.items()}

    @torch.no_grad()
    def update(self, step: int) -> None:
        # Debiased, so that a short run's average holds nothing of the random initial weights.
        share = (1 - self._decay) / (1 - self._decay ** (step + 1))
        for name, weight in self._weights.items():
            self.tensors[name].lerp_(weight, share)

    @torch.no_grad()
    def swap(self) -> None:
        for name, weight in self._weights.items():
            raw = weight.detach().clone()
            weight.copy_(self.tensors[name])
            self.tensors[name].copy_(raw)

    @contextmanager
    def applied(self) -> Iterator[None]:
        self.swap()
        try:
            yield
        finally:
            self.swap()
