"""The train stage: masked reconstruction on standardised chips."""

import math
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kilnline.branches.mae.cost import masked_cost, with_refiner
from kilnline.branches.mae.data.chips import Chips
from kilnline.branches.mae.data.published import hub_commit, model_path, read_published
from kilnline.branches.mae.masking import fixed_batch, predict, shown_patches, windows_at_once
from kilnline.branches.mae.prithvi import PrithviMAE
from kilnline.branches.mae.refined import RefinedMAE, as_images
from kilnline.branches.mae.settings import MaeShape, MaeTrainSettings, ModelSettings
from kilnline.branches.mae.weights import build_model, save_model
from kilnline.branches.mae.windows import Windows
from kilnline.config.runtime import Runtime
from kilnline.core.files import atomic_folder
from kilnline.engine.checkpoints import Folders
from kilnline.engine.cost import Cost
from kilnline.engine.history import write_history
from kilnline.engine.loop import params_record, train
from kilnline.engine.objective import Batch, Loss, Objective, shuffled_rows
from kilnline.engine.optimizers import peak_lr
from kilnline.engine.ranks import is_main_rank
from kilnline.engine.saved_steps import SavedSteps
from kilnline.engine.schedules import total_steps

_VALIDATION_WINDOWS = 128  # during training; the evaluate stage scores every window
_LEAST_STEPS_BETWEEN_VALIDATIONS = 5
_MOST_VALIDATIONS = 20
_CLOUD_LEVEL = (0.7, 1.5)  # mean and spread: from wisps to, in about a third, the whole window
_ROOT_FLOOR = 0.01  # keeps the root's slope finite
_NARROW = 128
_NARROW_SHARE = 0.25  # of the usual rate, for a checkpoint no wider than _NARROW
_OWN_KEYS = ("checkpoint", "mask_ratio", "norm_pix_loss", "refiner")  # beside a published shape
_HEADS = (
    "decoder_pred",
    "by_date.2",
    "by_pixel",
    ".out",
)  # output layers, which are no hidden matrices


class MaskedObjective(Objective):
    batch_threads = 4

    def __init__(self, model: PrithviMAE, tokens: Path, settings: MaeTrainSettings) -> None:
        super().__init__()
        self.model = model
        self.settings = settings
        self.train_windows = Windows(Chips(tokens, "train"))
        self.val_windows = Windows(Chips(tokens, "val"))
        self.rows_per_epoch = len(self.train_windows)
        self.tokens_per_row = math.prod(model.config.grid())
        for blocks in (model.encoder.blocks, model.decoder.decoder_blocks):
            blocks.recompute = settings.activation_checkpointing

    def batch(self, step: int, rows: range) -> Batch:
        """Return crops as they are stored, and the random numbers with which `forward` varies them.

        The numbers are drawn for the whole step, so that a row's do not depend on its micro-batch.
        """
        settings = self.settings
        size = settings.batch_size
        own = np.asarray(rows)
        numbers = shuffled_rows(settings.seed, step, rows, size, self.rows_per_epoch)
        rng = np.random.default_rng([settings.seed, step, 1])
        uniform = rng.random((size, self.train_windows.draws_per_row))
        arrays = self.train_windows.drawn(numbers, uniform[own])
        for name in ("time", "location"):
            is_dropped = rng.random(size)[own] < settings.coordinate_dropout
            arrays[name][is_dropped] = np.nan
        arrays["flips"] = (rng.random((size, 3))[own] < 0.5) & settings.flips
        jitter = rng.standard_normal((size, 2, self.model.config.in_chans, 1, 1, 1), np.float32)
        arrays["jitter"] = settings.jitter * jitter[own]
        arrays["noise"] = rng.random((size, self.tokens_per_row), np.float32)[own]
        if isinstance(self.model, RefinedMAE):
            arrays |= {name: draws[own] for name, draws in self._cloud_draws(rng).items()}
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def _cloud_draws(self, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Draw a coarse field that is cloud where it is negative, and noise that picks its date."""
        size = self.settings.batch_size
        frames = self.model.config.num_frames
        field = rng.standard_normal((size, 1, 3, 3)) - rng.normal(*_CLOUD_LEVEL, (size, 1, 1, 1))
        return {
            "cloud": field.astype(np.float32),
            "cloud_date": rng.random((size, frames), np.float32),
            "is_cloudy": rng.random(size) < self.settings.cloud_share,
        }

    def inputs(self, batch: Batch) -> Batch:
        """Flip, jitter and mask a batch. Pixels reach the device as float16, and widen here."""
        pixels = _flipped(batch["pixels"], batch["flips"])
        usable = _flipped(batch["usable"], batch["flips"])
        gain, offset = batch["jitter"].unbind(1)
        return {
            "pixels": (pixels.transpose(1, 2).float() * gain.exp() + offset) * usable[:, None],
            "time": batch["time"],
            "location": batch["location"],
            "visible": shown_patches(self.model, usable, batch["noise"]),
            "usable": usable,
        }

    def forward(self, batch: Batch) -> Loss:
        model = self.model
        inputs = self.inputs(batch)
        pixels = inputs["pixels"]
        usable = inputs["usable"]
        is_refined = isinstance(model, RefinedMAE)
        if is_refined:
            cloud, is_cloudy = _pasted_cloud(batch, usable)
            inputs["visible"] = shown_patches(model, usable & ~cloud, batch["noise"])
        output = PrithviMAE.forward(model, **inputs, hidden_only=True)
        if model.config.norm_pix_loss or (self.settings.loss == "squared" and not is_refined):
            return Loss(output.error, output.scored)
        guess, hidden = as_images(model.config, pixels, output)
        total = self._error(guess, pixels, usable & hidden).sum()
        if isinstance(model, RefinedMAE):
            # In a row with a pasted cloud the refiner fills that, and in the others the patches.
            known = usable & ~cloud & (is_cloudy | ~hidden)
            # A partly cloudy patch may be shown, with pixels from under the pasted cloud.
            guess = guess * (hidden | known)[:, None]
            refined = model.refine(pixels, known, inputs["time"], guess)
            errors = self._error(refined, pixels, usable & ~known)
            # A cloud covers one date only, so its pixels count double.
            total = total + (errors * (1 + is_cloudy.flatten())).sum()
        return Loss(total, output.scored)

    def _error(self, guess: Tensor, truth: Tensor, scored: Tensor) -> Tensor:
        """Return each row's error, summed over its scored pixels."""
        counts = scored.sum((2, 3))
        squares = ((guess - truth).square().mean(1) * scored).sum((2, 3))
        if self.settings.loss == "squared":
            return squares.sum(1)
        root_by_date = (squares / counts.clamp_min(1) + _ROOT_FLOOR).sqrt()
        return (root_by_date * counts).sum(1)

    def validate(self) -> dict[str, float]:
        total = len(self.val_windows)
        size = windows_at_once(self.model)
        numbers = range(0, total, math.ceil(total / _VALIDATION_WINDOWS))
        error = 0.0
        count = 0
        for start in range(0, len(numbers), size):
            batch = fixed_batch(self.model, self.val_windows, numbers[start : start + size])
            predicted, hidden = predict(self.model, batch)
            scored = hidden & batch["usable"]
            error += (predicted - batch["pixels"]).square().mean(1)[scored].double().sum().item()
            count += int(scored.sum())
        return {"masked_patch_mse": round(error / max(count, 1), 6)}

    def cost(self, size: int) -> Cost:
        """Estimate the cost from the config, but count the weights that the model really has."""
        config = self.model.config
        counted = super().cost(size)
        shape = MaeShape(
            width=config.embed_dim,
            depth=config.depth,
            heads=config.num_heads,
            patch_size=config.patch_size[1],
            decoder_width=config.decoder_embed_dim,
            decoder_depth=config.decoder_depth,
            decoder_heads=config.decoder_num_heads,
        )
        cost = masked_cost(
            shape,
            self.tokens_per_row,
            math.prod(config.patch_size) * config.in_chans,
            config.mask_ratio,
            size,
            recomputes=self.settings.activation_checkpointing,
        )
        width = self.model.refiner.width if isinstance(self.model, RefinedMAE) else 0
        cost = with_refiner(cost, width, config.in_chans, config.num_frames, config.img_size[0])
        return replace(cost, weights=counted.weights, trained=counted.trained)

    def prepare_for_sharding(self) -> list[nn.Module]:
        return [*self.model.encoder.blocks, *self.model.decoder.decoder_blocks]

    def hidden_matrices(self) -> list[nn.Parameter]:
        return [
            module.weight  # type: ignore[misc]
            for name, module in self.model.named_modules()
            if isinstance(module, nn.Linear) and not name.endswith(_HEADS)
        ]


def _pasted_cloud(batch: Batch, usable: Tensor) -> tuple[Tensor, Tensor]:
    """Return the pixels of a cloud on one date of some rows, and which rows those are.

    A row gets one only if another of its dates shows the ground.
    """
    seen = usable.flatten(2).any(2)
    is_cloudy = (batch["is_cloudy"] & (seen.sum(1) > 1)).view(-1, 1, 1, 1)
    date = (batch["cloud_date"] + seen).argmax(1, keepdim=True)
    is_date = torch.arange(seen.shape[1], device=seen.device) == date
    field = F.interpolate(batch["cloud"], usable.shape[-2:], mode="bicubic", align_corners=True)
    return (field < 0) & is_date[..., None, None] & is_cloudy, is_cloudy


def _flipped(images: Tensor, flips: Tensor) -> Tensor:
    """Mirror, invert and transpose each row, as its three flags say."""
    mirror, invert, transpose = flips.view(-1, 3, *[1] * (images.ndim - 1)).unbind(1)
    images = torch.where(mirror, images.flip(-1), images)
    images = torch.where(invert, images.flip(-2), images)
    return torch.where(transpose, images.mT, images)


def validation_count(settings: MaeTrainSettings, objective: MaskedObjective) -> int:
    """Plan a validation after each epoch, unless that makes very many or very frequent ones."""
    steps = total_steps(settings, objective)
    epochs = math.ceil(settings.epochs or steps * settings.batch_size / objective.rows_per_epoch)
    by_epoch = min(epochs, steps // _LEAST_STEPS_BETWEEN_VALIDATIONS, _MOST_VALIDATIONS)
    return max(settings.validations, by_epoch)


def tuning_rate(settings: MaeTrainSettings, width: int) -> float:
    """Return the rate for a checkpoint, unless the user gave one.

    The rate for random weights would wipe it, and the wider it is, the less it bears.
    """
    share = _NARROW_SHARE * min(1, _NARROW / width) ** 1.5
    return settings.lr or float(f"{peak_lr(settings) * share:.2g}")


def train_and_save(
    shape: ModelSettings, settings: MaeTrainSettings, runtime: Runtime, folders: Folders
) -> None:
    start = None
    commit = None
    if shape.checkpoint:
        start = model_path(shape.checkpoint)
        commit = hub_commit(shape.checkpoint, start)
    model = build_model(shape, Chips(folders.tokens, "train").geometry, settings.seed, start)
    weights = sum(weight.numel() for weight in model.parameters())
    if start:
        settings = replace(settings, lr=tuning_rate(settings, model.config.embed_dim))
    if start and is_main_rank():
        print(
            f"starting from {shape.checkpoint}: {weights:,} weights, at the rate {settings.lr:g}",
            file=sys.stderr,
        )
    if shape.norm_pix_loss and (shape.refiner or settings.loss != "squared") and is_main_rank():
        print(
            "mae.model.norm_pix_loss predicts no brightness, so this model has no refiner and "
            "takes the squared loss",
            file=sys.stderr,
        )
    objective = MaskedObjective(model, folders.tokens, settings)
    planned = replace(settings, validations=validation_count(settings, objective))
    checkpoints = folders.checkpoints(commit=commit)
    history = train(objective, planned, runtime, checkpoints)
    if not is_main_rank():
        return
    params = params_record(shape, settings)
    if start and read_published(start):
        params["model"] = {key: params["model"][key] for key in _OWN_KEYS}
    if commit:
        params["model"]["commit"] = commit

    def save(folder: Path) -> None:
        save_model(model, folder)
        folders.add_tokenizer(folder)

    saved_steps = SavedSteps(checkpoints.folder, settings.save_every)
    with atomic_folder(folders.output) as folder:
        saved_steps.write_models(model, history.steps, folder, save)
        save(folder)
        write_history(history, params, weights, folder, folders.reports)
