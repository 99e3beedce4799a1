"""`engine: hf`: transformers.Trainer on our batches, with transformers' own forward pass."""

import math
import shutil
import time
from contextlib import closing, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

from kilnline.config.runtime import Runtime
from kilnline.core.files import content_hash, write_text
from kilnline.core.packages import versions
from kilnline.core.progress import Progress, say
from kilnline.engine.checkpoints import Checkpoints
from kilnline.engine.cost import Cost
from kilnline.engine.curves import Curves
from kilnline.engine.devices import avoid_faulty_experts, device_name, pick_device
from kilnline.engine.history import History
from kilnline.engine.learner import WeightAverage
from kilnline.engine.loop import (
    describe_recipe,
    describe_validation,
    epochs_warning,
    log_interval,
    require_finite,
)
from kilnline.engine.memory import fitting_accumulation
from kilnline.engine.optimizers import build_optimizers
from kilnline.engine.peak import peak_flops
from kilnline.engine.precision import compute_type, tensor_cores, type_name
from kilnline.engine.ranks import Ranks, is_main_rank, join_ranks
from kilnline.engine.saved_steps import SavedSteps
from kilnline.engine.schedules import Schedule, total_steps, validation_steps
from kilnline.engine.settings import TrainSettings
from kilnline.lm.forward import Pass, accepted_inputs, choose_own_pass, has_routers, routing_of
from kilnline.lm.objective import LanguageObjective, model_cost, recompute_layers
from kilnline.tokens.packed import IGNORED

_AVERAGE = "average.safetensors"
_CHECKSUM = ".sha256"  # hidden, so that it is not part of what it sums
QUIET_TRAINER: dict[str, Any] = {
    "report_to": "none",
    "disable_tqdm": True,
    "remove_unused_columns": False,
    "dataloader_pin_memory": False,
}


class OneDeviceArguments(TrainingArguments):
    """A lone Trainer would take every GPU that it sees, and a whole batch for each."""

    @property
    def n_gpu(self) -> int:
        return min(super().n_gpu, 1)


def train_with_trainer(
    objective: LanguageObjective,
    settings: TrainSettings,
    runtime: Runtime,
    checkpoints: Checkpoints | Path,
) -> History:
    """Train as `engine.loop.train` does, with the Trainer's own loop and checkpoints."""
    if isinstance(checkpoints, Path):
        checkpoints = Checkpoints(checkpoints)
    device = pick_device(runtime.device)
    dtype = compute_type(settings.precision, device)
    ranks = join_ranks(device, runtime.timeout_seconds)  # the Trainer then uses this group
    steps = total_steps(settings, objective)
    schedule = Schedule(settings, steps)
    cost = _own_pass_cost(objective, dtype)
    fewest = fitting_accumulation(cost, settings, runtime, ranks)
    objective.to(device)
    avoid_faulty_experts(objective.model, device)
    if settings.activation_checkpointing:
        recompute_layers(objective.model)
    forward_pass = choose_own_pass(objective.model, objective.tokens_per_row)
    optimizers = build_optimizers(objective, settings)
    optimizer = optimizers[0] if len(optimizers) == 1 else _Together(optimizers)
    # LambdaLR would put the attributes of any callable but a function into each checkpoint.
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: schedule.share(step))
    if is_main_rank():
        say(f"train: {device_name(device)}, {type_name(dtype)}, with transformers' Trainer")
        recipe = describe_recipe(objective, settings, is_compiled=bool(settings.compile))
        say(f"train: {recipe}")
        warning = epochs_warning(objective, settings)
        if warning:
            say(f"train: {warning}")

    with (
        tensor_cores(device),  # it also undoes what a compiled Trainer's arguments switch on
        checkpoints.locked() if is_main_rank() else nullcontext(),
        Progress("train", steps, "step", shown=runtime.progress and is_main_rank()) as progress,
        closing(_Watcher(objective, schedule, runtime, progress, checkpoints, ranks)) as watcher,
    ):
        trainer = InOrderTrainer(
            model=objective.model,
            args=_arguments(settings, steps, fewest, ranks, dtype, checkpoints.folder),
            train_dataset=Rows(objective, steps),
            optimizers=(optimizer, scheduler),
            compute_loss_func=partial(_loss, objective.model.config),
            callbacks=[watcher],
        )
        trainer.forward_pass = forward_pass
        checkpoint = _starting_point(checkpoints, watcher.saved_steps, ranks)
        if checkpoint:
            say(f"train: resuming from {checkpoint.name}")
            average = safetensors.torch.load_file(checkpoint / _AVERAGE, str(device))
            watcher.average.tensors = average
        trainer.train(resume_from_checkpoint=str(checkpoint) if checkpoint else None)
        if is_main_rank():
            _finish(checkpoints, steps)

    watcher.average.swap()
    objective.eval()
    history = watcher.history
    history.flops = round(steps * settings.batch_size * cost.row_flops)
    history.kept_step = steps
    history.device = device_name(device)
    history.precision = type_name(dtype)
    peak, _ = peak_flops(device, dtype)
    history.share_of_peak = round(history.flops / ranks.size / history.seconds / peak, 3)
    return history


def _own_pass_cost(objective: LanguageObjective, dtype: torch.dtype) -> Cost:
    """Estimate the cost of transformers' forward pass, which holds every token's logits."""
    block = objective.tokens_per_row
    counted = objective.cost(dtype.itemsize)
    recomputes = objective.settings.activation_checkpointing
    return model_cost(objective.model, counted, block, dtype.itemsize, recomputes, block)


def _arguments(
    settings: TrainSettings, steps: int, fewest: int, ranks: Ranks, dtype: torch.dtype, folder: Path
) -> TrainingArguments:
    """Translate our settings for the Trainer, with at least `fewest` micro-batches a step."""
    own_rows = settings.batch_size // ranks.size
    # The Trainer's micro-batches must all have one size.
    accumulation = next(count for count in range(fewest, own_rows + 1) if own_rows % count == 0)
    return OneDeviceArguments(
        output_dir=str(folder),
        max_steps=steps,
        per_device_train_batch_size=own_rows // accumulation,
        gradient_accumulation_steps=accumulation,
        max_grad_norm=settings.clip,
        bf16=dtype == torch.bfloat16,
        fp16=dtype == torch.float16,
        torch_compile=bool(settings.compile),
        use_cpu=ranks.device.type == "cpu",
        seed=settings.seed % 2**32,
        logging_steps=log_interval(steps),
        logging_nan_inf_filter=False,
        save_strategy="no",  # the callback asks for checkpoints by the clock
        save_total_limit=2,
        **QUIET_TRAINER,
    )


class Rows(torch.utils.data.Dataset):
    """Every step's rows, in the order that our engine reads them."""

    def __init__(self, objective: LanguageObjective, steps: int) -> None:
        self._objective = objective
        self._steps = steps

    def __len__(self) -> int:
        return self._steps * self._objective.settings.batch_size

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        step, row = divmod(index, self._objective.settings.batch_size)
        batch = self._objective.batch(step, range(row, row + 1))
        # A label that the Trainer shifts back, so that it counts exactly the predicted tokens.
        labels = F.pad(batch["labels"][0], (1, 0), value=IGNORED)
        return {
            "input_ids": batch["input_ids"][0],
            "position_ids": batch["positions"][0],
            "labels": labels,
        }


class QuietTrainer(Trainer):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.remove_callback(PrinterCallback)


class InOrderTrainer(QuietTrainer):
    """Reads the rows unshuffled, and keeps the documents in a row apart."""

    forward_pass: Pass

    def _get_train_sampler(self, *_: Any) -> torch.utils.data.Sampler:
        return torch.utils.data.SequentialSampler(self.train_dataset)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save only the weights, under their own names, which is all that resuming loads.

        `save_pretrained` refuses some published generation flags, and a tied table under LoRA.
        """
        if self.args.should_save:
            folder = Path(output_dir or self.args.output_dir or "")
            folder.mkdir(parents=True, exist_ok=True)
            safetensors.torch.save_model(self.model, str(folder / "model.safetensors"))

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], *rest: Any, **options: Any
    ) -> Any:
        # Without a cache, transformers' attention finds packed documents from their positions.
        inputs["use_cache"] = False
        if self.forward_pass is Pass.APART:
            positions = inputs.pop("position_ids")
            inputs |= _one_document_a_row(inputs["input_ids"], inputs["labels"], positions)
        if has_routers(self.model.config):
            inputs["output_router_logits"] = True
        inputs = accepted_inputs(self.model, **inputs) | {"labels": inputs["labels"]}
        return super().compute_loss(model, inputs, *rest, **options)


def _one_document_a_row(
    input_ids: torch.Tensor, labels: torch.Tensor, positions: torch.Tensor
) -> dict[str, torch.Tensor]:
    """Unpack the rows, as transformers' recurrent models cannot be told where documents start."""
    starts = (positions.flatten() == 0).nonzero()[1:, 0].tolist()
    documents = list(input_ids.flatten().tensor_split(starts))
    targets = list(labels[:, 1:].flatten().tensor_split(starts))
    padded_targets = nn.utils.rnn.pad_sequence(targets, batch_first=True, padding_value=IGNORED)
    return {
        "input_ids": nn.utils.rnn.pad_sequence(documents, batch_first=True),
        "labels": F.pad(padded_targets, (1, 0), value=IGNORED),
    }


def _loss(
    config: Any, outputs: Any, labels: torch.Tensor, num_items_in_batch: torch.Tensor
) -> torch.Tensor:
    """Return a micro-batch's share of the step's mean loss."""
    logits = outputs["logits"].flatten(0, 1).float()
    targets = labels[:, 1:].flatten()
    loss = F.cross_entropy(logits, targets, ignore_index=IGNORED, reduction="sum")
    for router_logits in outputs.get("router_logits") or ():
        routing = routing_of(router_logits, config)
        loss = loss + config.router_aux_loss_coef * routing.balance * (targets != IGNORED).sum()
    return loss / num_items_in_batch


class _Together(torch.optim.Optimizer):
    """Muon and AdamW as the single optimiser that the Trainer expects."""

    def __init__(self, parts: list[torch.optim.Optimizer]) -> None:
        super().__init__([group for part in parts for group in part.param_groups], {})
        self._parts = parts

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        groups = iter(self.param_groups)
        for part in self._parts:
            # Loading a checkpoint replaces these objects, so they are handed down at each step.
            part.param_groups = [next(groups) for _ in part.param_groups]
            part.state = self.state
            part.step()


class _Watcher(TrainerCallback):
    """Progress, validation and timed checkpoints. Its records ride in the Trainer's own log."""

    def __init__(
        self,
        objective: LanguageObjective,
        schedule: Schedule,
        runtime: Runtime,
        progress: Progress,
        checkpoints: Checkpoints,
        ranks: Ranks,
    ) -> None:
        settings = objective.settings
        self.history = History()
        self.average = WeightAverage(dict(objective.model.named_parameters()), settings.ema)
        self.saved_steps = SavedSteps(checkpoints.folder, settings.save_every)
        self._objective = objective
        self._schedule = schedule
        self._checkpoint_seconds = runtime.checkpoint_seconds
        self._progress = progress
        self._checkpoints = checkpoints
        self._ranks = ranks
        self._versions = versions()
        self._validated = validation_steps(settings, total_steps(settings, objective))
        self._tokens_per_step = settings.batch_size * objective.tokens_per_row
        self._curves = Curves(self.history, None, None)
        self._save_time = self._log_time = time.monotonic()

    def close(self) -> None:
        self._curves.close()

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        for entry in state.log_history:  # of the run that is resumed
            self._note(entry)
        if is_main_rank():
            self._curves = Curves(self.history, self._checkpoints.events, self._checkpoints.reports)
        self._progress.advance(state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        done = state.global_step
        self.average.update(done - 1)
        if self.saved_steps.is_due(done):
            with self.average.applied():
                self.saved_steps.save(done, self._objective.model, self._ranks)
        control.should_log |= done in self._validated
        if control.should_log:
            is_due = time.monotonic() - self._save_time >= self._checkpoint_seconds
            # Ranks must agree on when to save, and their clocks don't.
            control.should_save = self._ranks.share(is_due or done == state.max_steps)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if torch.distributed.is_initialized():
            torch.distributed.barrier()  # each rank adds its random state
        if is_main_rank():
            folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
            (folder / _AVERAGE).write_bytes(safetensors.torch.save(self.average.tensors))
            write_text(folder / _CHECKSUM, content_hash(folder))
        self._save_time = time.monotonic()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if "loss" not in logs:
            return
        step = state.global_step
        require_finite([logs["loss"]], "loss", step)
        seconds = time.monotonic() - self._log_time
        steps = step - self.history.steps
        speed = steps * self._tokens_per_step / seconds
        self._progress.advance(steps, f"loss {logs['loss']:.4f}, {speed:,.0f} tokens/s")
        entry = state.log_history[-1]
        entry["seconds"] = seconds
        entry["versions"] = self._versions
        if step in self._validated:
            every_bit = tensor_cores(self._ranks.device, is_allowed=False)
            with torch.no_grad(), every_bit, self.average.applied():
                entry["validation"] = self._objective.validate()
            if is_main_rank():
                say(f"train: {describe_validation(step, entry['validation'])}")
        self._note(entry)
        self._curves.update(now=step in self._validated)
        self._log_time = time.monotonic()

    def _note(self, entry: dict[str, Any]) -> None:
        """Add an entry of the Trainer's log to our history."""
        history = self.history
        step = entry["step"]
        # The Trainer gives the last step's norm, and no mean. One that overflowed counts as 0.
        norm = entry["grad_norm"] if math.isfinite(entry["grad_norm"]) else 0.0
        history.train.append(
            {
                "step": step,
                "loss": round(entry["loss"], 6),
                "gradient_norm": round(norm, 6),
                "learning_rate": self._schedule.logged_rate(step),
            }
        )
        if "validation" in entry:
            history.validation.append({"step": step, **entry["validation"]})
        history.steps = step
        history.tokens = step * self._tokens_per_step
        history.seconds += entry["seconds"]
        history.note_versions(entry["versions"])


def _finish(checkpoints: Checkpoints, steps: int) -> None:
    """Delete all checkpoints but the last, which stays since the model is yet to be saved."""
    for older in checkpoints.folder.glob("checkpoint-*"):
        if older.name != f"checkpoint-{steps}":
            shutil.rmtree(older)
    checkpoints.finish(())


def _last_complete(folder: Path) -> Path | None:
    """Return the newest of the Trainer's checkpoints that still has its checksum."""
    written = [checksum.parent for checksum in folder.glob(f"checkpoint-*/{_CHECKSUM}")]
    written.sort(key=_step_of)
    for checkpoint in reversed(written):
        if (checkpoint / _CHECKSUM).read_bytes() == content_hash(checkpoint).encode():
            return checkpoint
        say(f"{checkpoint} is damaged; going back to the checkpoint before it")
    return None


def _starting_point(checkpoints: Checkpoints, saved_steps: SavedSteps, ranks: Ranks) -> Path | None:
    """Return the checkpoint to resume from, or None. Every rank must call this."""
    checkpoint = _last_complete(checkpoints.folder)
    has_gap = False
    if checkpoint and ranks.rank == 0 and not saved_steps.are_complete(_step_of(checkpoint)):
        say("train: starting afresh, because weights that train.save_every kept are missing")
        checkpoints.set_aside()
        has_gap = True
    has_gap = ranks.share(has_gap)
    return None if has_gap else checkpoint


def _step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))
