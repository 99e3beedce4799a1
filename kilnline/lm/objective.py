"""Next-token prediction on packed token files."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from kilnline.core.errors import KilnlineError
from kilnline.core.plugins import Plugin, is_plugin, load_plugin
from kilnline.engine.cost import Cost
from kilnline.engine.devices import is_on_host
from kilnline.engine.history import OWN_LOSS
from kilnline.engine.memory import in_batches
from kilnline.engine.objective import Batch, Loss, Objective, shuffled_rows
from kilnline.engine.sharding import gathered
from kilnline.lm.architectures import Architecture, Routing, architecture_of
from kilnline.lm.cost import Dimensions, dimensions_of, language_cost
from kilnline.lm.forward import Pass, choose_own_pass, choose_pass, own_logits, recomputed
from kilnline.lm.loss import label_losses, losses_through_head, total_loss
from kilnline.lm.models import hidden_matrices
from kilnline.lm.own_loss import own_total, scored_only
from kilnline.lm.sampled_loss import VocabularySampler, sampled_losses
from kilnline.lm.settings import LmTrainSettings
from kilnline.tokens.packed import IGNORED, TokenFile

_VALIDATION_TOKENS = 32_768  # during training; the evaluate stage scores every row
_SCORING_TOKENS = 4096
_COLUMNS = ("input_ids", "positions", "labels", "samples", "log_chances")
_SCORED_ROUNDING = 64  # few distinct shapes, since each builds its own bfloat16 kernels


class LanguageObjective(Objective):
    """Reads the splits `train` and `val` of a token folder.

    Whichever `train.loss` is minimised, cross-entropy is what is logged and validated.
    """

    # Up to four epochs are as good as new text, and few gain beyond 16 (Muennighoff et al., 2023).
    most_useful_epochs = 10

    def __init__(self, model: Any, tokens: Path, settings: LmTrainSettings) -> None:
        super().__init__()
        self.model = model
        self.settings = settings
        self.train_file = TokenFile(tokens, "train")
        self.val_file = TokenFile(tokens, "val")
        self.rows_per_epoch = self.train_file.rows
        self.tokens_per_row = self.train_file.block_size
        self.forward_pass = choose_pass(model, self.tokens_per_row, training=True)
        self._fused = _fused(model, self.forward_pass)
        loss = settings.applied_loss
        self.own_loss = load_plugin(loss, "train.loss") if is_plugin(loss) else None
        if self.own_loss and self._fused and self._fused.with_pointer:  # that pass makes no logits
            self.forward_pass = choose_own_pass(model, self.tokens_per_row)
            self._fused = None
        # Only the fused pass stops short of the logits, and so can sample them.
        dimensions = _dimensions(model).with_loss(loss if self._fused else "")
        self.sampler = None
        if dimensions.is_sampled:
            self.sampler = VocabularySampler(self.train_file, dimensions.vocab)
        self.compiles = bool(self._fused and self._fused.compiles)
        self.uses_every_weight = self._fused is not None
        self.has_castable_layers = bool(self._fused) and model.config.model_type == "llama"
        self._call_block = recomputed if settings.activation_checkpointing else gathered
        if settings.activation_checkpointing and not self._fused:
            recompute_layers(model)
        # Where most tokens are prompts, it pays to finish the pass only for the scored ones.
        tokens_in_all = self.rows_per_epoch * self.tokens_per_row
        is_mostly_prompts = 2 * self.train_file.targets < tokens_in_all
        self.scores_few = is_mostly_prompts and not settings.activation_checkpointing

    def chosen_rows(self, step: int, rows: range) -> np.ndarray:
        """Return where these rows of the step's batch lie in the token file."""
        settings = self.settings
        return shuffled_rows(settings.seed, step, rows, settings.batch_size, self.rows_per_epoch)

    def batch(self, step: int, rows: range) -> Batch:
        batch = _read(self.train_file, self.chosen_rows(step, rows))
        if self._fused:
            batch |= self._fused.prepare(batch["positions"])
        if self.sampler:
            rows_before = step * self.settings.batch_size
            batch["samples"] = self.sampler.samples(rows_before + np.asarray(rows))
            batch["log_chances"] = self.sampler.log_chances
        return batch

    def forward(self, batch: Batch) -> Loss:
        terms = (batch["labels"] != IGNORED).sum()
        penalty = None
        logged = {}
        if self.own_loss:
            minimised, total, routings = self._own_loss(self.own_loss, batch)
            penalty = minimised - total  # `total` has no gradient, and is only logged
            logged[OWN_LOSS] = minimised / terms.clamp_min(1)
        else:
            total, routings = self._cross_entropy(batch)
        if routings:
            balance = torch.stack([routing.balance for routing in routings])
            imbalance = self.model.config.router_aux_loss_coef * balance.sum() * terms
            penalty = imbalance if penalty is None else penalty + imbalance
            logged["balance"] = balance.mean()
            for layer, routing in enumerate(routings):
                for expert, load in enumerate(routing.load):
                    logged[f"expert_load/{layer}/{expert}"] = load
        return Loss(total, terms, penalty, logged)

    def _own_loss(
        self, plugin: Plugin, batch: Batch
    ) -> tuple[torch.Tensor, torch.Tensor, list[Routing]]:
        """Return the sums of the plug-in's loss and of cross-entropy, and each layer's routing."""
        inputs = (self.model, batch["input_ids"], batch["positions"])
        if self._fused:
            hidden, routings = self._fused.hidden_states(
                *inputs, self._call_block, **_prepared(batch)
            )
            hidden, targets = scored_only(hidden, batch["labels"])
            logits = self.model.lm_head(hidden)
        else:
            logits, routings = own_logits(*inputs, self.forward_pass)
            logits, targets = scored_only(logits, batch["labels"])
        minimised, cross_entropy = own_total(plugin, logits, targets)
        return minimised, cross_entropy, routings

    def _cross_entropy(self, batch: Batch) -> tuple[torch.Tensor, list[Routing]]:
        """Return the sum over the scored tokens by the quickest way, and each layer's routing.

        With a sampler, the sum is an estimate (see `sampled_losses`).
        """
        inputs = (self.model, batch["input_ids"], batch["positions"])
        labels = batch["labels"]
        fused = self._fused
        if fused is None:
            logits, routings = own_logits(*inputs, self.forward_pass)
            return label_losses(logits, labels).sum(), routings
        # On another device, picking the scored tokens would make the host wait.
        if fused.halves and self.scores_few and is_on_host(labels) and not self.sampler:
            first_half, second_half = fused.halves
            hidden = first_half(*inputs, **_prepared(batch))
            return _total_of_scored(self.model, second_half, hidden, labels), []
        hidden, routings = fused.hidden_states(*inputs, self._call_block, **_prepared(batch))
        head = self.model.lm_head
        if self.sampler:
            losses = sampled_losses(head, hidden, labels, batch["samples"], batch["log_chances"])
        elif fused.with_pointer:
            losses = losses_through_head(head, hidden, labels)
        else:  # nothing needs each label's loss, and the sum alone is quicker
            return total_loss(head, hidden, labels), routings
        if fused.with_pointer:
            losses = fused.with_pointer(*inputs, hidden, labels, losses)
        return losses.sum(), routings

    def validate(self) -> dict[str, float]:
        stride = max(1, self.val_file.rows * self.tokens_per_row // _VALIDATION_TOKENS)
        loss = mean_loss(self.model, self.val_file, stride, self.forward_pass)
        return {"loss": round(loss, 6)}

    def hidden_matrices(self) -> list[nn.Parameter]:
        return list(hidden_matrices(self.model).values())

    def cost(self, size: int) -> Cost:
        block = self.tokens_per_row
        recomputes = self.settings.activation_checkpointing
        is_chunked = self._fused is not None and not (self._fused.with_pointer or self.own_loss)
        whole_logits = 0 if is_chunked else block
        counted = super().cost(size)
        is_sampled = self.sampler is not None
        return model_cost(self.model, counted, block, size, recomputes, whole_logits, is_sampled)

    def prepare_for_sharding(self) -> list[nn.Module]:
        if self.forward_pass is Pass.APART:  # ranks would call them unequally often
            return []
        self.scores_few = False  # that shortcut reads layers' weights without gathering them
        modules = self.model.modules()
        return [module for module in modules if isinstance(module, GradientCheckpointingLayer)]


def model_cost(
    model: Any,
    counted: Cost,
    block: int,
    size: int,
    recomputes: bool,
    whole_logits: int,
    is_sampled: bool = False,
) -> Cost:
    """Estimate a model's cost from its config, with the weights and matrices that it really has."""
    shape = _dimensions(model)._replace(is_sampled=is_sampled)
    cost = language_cost(shape, block, size, recomputes=recomputes, whole_logits=whole_logits)
    flops = shape.mixing_flops(block)
    matrices = list(hidden_matrices(model).values())
    head = model.get_output_embeddings()
    if head:
        matrices.append(head.weight[: shape.logits] if is_sampled else head.weight)
    for weight in matrices:
        # A token passes only some of a stack of experts, and a frozen matrix needs no gradient.
        share = shape.mlp / (shape.mlp + shape.spare_mlp) if weight.ndim == 3 else 1
        flops_per_weight = 6 if weight.requires_grad else 4
        flops += round(flops_per_weight * share * weight.numel())
    return replace(cost, weights=counted.weights, trained=counted.trained, row_flops=block * flops)


def recompute_layers(model: Any) -> None:
    if not model.supports_gradient_checkpointing:
        raise KilnlineError(
            f"train.activation_checkpointing: {type(model).__name__} does not support "
            "transformers' gradient checkpointing. Set it to false, and raise train.accumulation."
        )
    model.gradient_checkpointing_enable({"use_reentrant": False})


def mean_loss(model: Any, file: TokenFile, stride: int = 1, kind: Pass | None = None) -> float:
    """Return the mean cross-entropy in nats for a predicted token, over every `stride`-th row."""
    batches = token_losses(model, file, stride, kind)
    sums = [(losses.sum(), counted.sum()) for losses, counted in batches]
    total, count = np.sum(sums, axis=0)
    return float(total / max(count, 1))


@torch.no_grad()
def token_losses(
    model: Any, file: TokenFile, stride: int = 1, kind: Pass | None = None
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield, batch by batch in file order, each label's loss in nats and whether it is scored."""
    kind = kind or choose_pass(model, file.block_size, training=False)
    fused = _fused(model, kind)
    rows = np.arange(0, file.rows, stride)

    def score(chosen: Any) -> tuple[np.ndarray, np.ndarray]:
        batch = {name: value.to(model.device) for name, value in _read(file, chosen).items()}
        inputs = (model, batch["input_ids"], batch["positions"])
        labels = batch["labels"]
        if fused is None:
            losses = label_losses(own_logits(*inputs, kind)[0], labels)
        else:
            hidden = fused.hidden_states(*inputs, gathered)[0]
            losses = losses_through_head(model.lm_head, hidden, labels)
            if fused.with_pointer:
                losses = fused.with_pointer(*inputs, hidden, labels, losses)
        return losses.cpu().double().numpy(), (labels != IGNORED).flatten().cpu().numpy()

    yield from in_batches(score, rows, max(1, _SCORING_TOKENS // file.block_size))


def _dimensions(model: Any) -> Dimensions:
    return dimensions_of(model.config.get_text_config().to_dict())


def _fused(model: Any, kind: Pass) -> Architecture | None:
    return architecture_of(model.config.to_dict()) if kind is Pass.FUSED else None


def _read(file: TokenFile, rows: np.ndarray) -> Batch:
    return {name: torch.from_numpy(value) for name, value in file.read(rows).items()}


def _prepared(batch: Batch) -> Batch:
    """Return what the architecture's `prepare` added to the batch."""
    return {name: value for name, value in batch.items() if name not in _COLUMNS}


@torch.compiler.disable
def _total_of_scored(
    model: Any, finish: Callable[..., torch.Tensor], x: torch.Tensor, labels: torch.Tensor
) -> torch.Tensor:
    """Sum the loss, calling `finish` on `x` only at the scored tokens and a few that pad them."""
    is_ignored = labels.flatten() == IGNORED
    count = (int((~is_ignored).sum()) // _SCORED_ROUNDING + 1) * _SCORED_ROUNDING
    chosen = is_ignored.argsort(stable=True)[:count]
    hidden = finish(model, x.flatten(0, 1).index_select(0, chosen))
    return total_loss(model.lm_head, hidden, labels.flatten()[chosen])
