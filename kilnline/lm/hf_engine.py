"""`engine: hf`: transformers.Trainer on our batches, with transformers' own forward pass."""

import shutil
import sys
import time
from contextlib import nullcontext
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
from kilnline.engine.curves import Curves
from kilnline.engine.devices import device_name, pick_device
from kilnline.engine.history import History
from kilnline.engine.learner import WeightAverage
from kilnline.engine.loop import (
    describe_validation,
    epochs_warning,
    log_interval,
    require_finite,
    validation_steps,
)
from kilnline.engine.memory import fitting_accumulation
from kilnline.engine.optimizers import build_optimizers
from kilnline.engine.peak import peak_flops
from kilnline.engine.precision import compute_type, type_name
from kilnline.engine.ranks import Ranks, is_main_rank, join_ranks
from kilnline.engine.schedules import lr_share, total_steps
from kilnline.engine.settings import TrainSettings
from kilnline.lm.architectures import measure_routing
from kilnline.lm.forward import Pass, accepted_inputs, choose_own_pass, has_routers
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
    checkpoints = Checkpoints(checkpoints) if isinstance(checkpoints, Path) else checkpoints
    device, steps = pick_device(runtime.device), total_steps(settings, objective)
    folder, dtype = checkpoints.folder, compute_type(settings.precision, device)
    ranks = join_ranks(device, runtime.timeout_seconds)  # the Trainer then uses this group
    block = objective.tokens_per_row
    recomputes, counted = settings.activation_checkpointing, objective.cost(dtype.itemsize)
    cost = model_cost(objective.model, counted, block, dtype.itemsize, recomputes, block)
    own = settings.batch_size // ranks.size
    fewest = fitting_accumulation(cost, settings, runtime, ranks)
    accumulation = next(count for count in range(fewest, own + 1) if own % count == 0)
    objective.to(device)
    if recomputes:
        recompute_layers(objective.model)
    arguments = OneDeviceArguments(
        output_dir=str(folder),
        max_steps=steps,
        per_device_train_batch_size=own // accumulation,
        gradient_accumulation_steps=accumulation,
        max_grad_norm=settings.clip,
        bf16=dtype == torch.bfloat16,
        fp16=dtype == torch.float16,
        torch_compile=bool(settings.compile),
        use_cpu=device.type == "cpu",
        seed=settings.seed % 2**32,
        logging_steps=log_interval(steps),
        logging_nan_inf_filter=False,
        save_strategy="no",  # the callback asks for checkpoints by the clock
        save_total_limit=2,
        **QUIET_TRAINER,
    )
    optimizers = build_optimizers(objective, settings)
    optimizer = optimizers[0] if len(optimizers) == 1 else _Together(optimizers)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda at: lr_share(settings, at, steps)
    )
    if is_main_rank():
        say(f"train: {device_name(device)}, {type_name(dtype)}, with transformers' Trainer")
        if warning := epochs_warning(objective, settings):
            say(f"train: {warning}")
    shown = runtime.progress and is_main_rank()
    with (
        checkpoints.locked() if is_main_rank() else nullcontext(),
        Progress("train", steps, "step", shown=shown) as progress,
    ):
        watcher = _Watcher(objective, settings, runtime, progress, checkpoints, ranks)
        trainer = InOrderTrainer(
            model=objective.model,
            args=arguments,
            train_dataset=Rows(objective, steps),
            optimizers=(optimizer, schedule),
            compute_loss_func=partial(_loss, objective.model.config),
            callbacks=[watcher],
        )
        trainer.forward_pass = choose_own_pass(objective.model, objective.tokens_per_row)
        if checkpoint := _last_complete(folder):
            print(f"train: resuming from {checkpoint.name}", file=sys.stderr, flush=True)
            watcher.average.tensors = safetensors.torch.load_file(
                checkpoint / _AVERAGE, str(device)
            )
        trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
        if is_main_rank():
            _finish(checkpoints, steps)
    watcher.average.swap()
    objective.eval()
    history = watcher.history
    history.flops = round(steps * settings.batch_size * cost.row_flops)
    history.kept_step, history.device = steps, device_name(device)
    history.precision, peak = type_name(dtype), peak_flops(device, dtype)[0]
    history.share_of_peak = round(history.flops / ranks.size / history.seconds / peak, 3)
    return history


class Rows(torch.utils.data.Dataset):
    """Every step's rows, in the order that our engine reads them."""

    def __init__(self, objective: LanguageObjective, steps: int) -> None:
        self._objective, self._steps = objective, steps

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
    forward_pass: Pass

    def _get_train_sampler(self, *_: Any) -> torch.utils.data.Sampler:
        return torch.utils.data.SequentialSampler(self.train_dataset)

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
    """transformers' recurrent models cannot be told where a packed document starts."""
    starts = (positions.flatten() == 0).nonzero()[1:, 0].tolist()
    ids, targets = (list(one.flatten().tensor_split(starts)) for one in (input_ids, labels[:, 1:]))
    padded = nn.utils.rnn.pad_sequence(targets, batch_first=True, padding_value=IGNORED)
    return {
        "input_ids": nn.utils.rnn.pad_sequence(ids, batch_first=True),
        "labels": F.pad(padded, (1, 0), value=IGNORED),
    }


def _loss(
    config: Any, outputs: Any, labels: torch.Tensor, num_items_in_batch: torch.Tensor
) -> torch.Tensor:
    logits, targets = outputs["logits"].flatten(0, 1).float(), labels[:, 1:].flatten()
    loss = F.cross_entropy(logits, targets, ignore_index=IGNORED, reduction="sum")
    for router_logits in outputs.get("router_logits") or ():
        probabilities = router_logits.float().softmax(-1)
        routing = measure_routing(probabilities, probabilities.topk(config.num_experts_per_tok)[1])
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
            part.param_groups, part.state = [next(groups) for _ in part.param_groups], self.state
            part.step()


class _Watcher(TrainerCallback):
    """Progress, validation and timed checkpoints. Its records ride in the Trainer's own log."""

    def __init__(
        self,
        objective: LanguageObjective,
        settings: TrainSettings,
        runtime: Runtime,
        progress: Progress,
        checkpoints: Checkpoints,
        ranks: Ranks,
    ) -> None:
        self.history, self._checkpoints = History(), checkpoints
        self._objective, self._settings, self._progress = objective, settings, progress
        self._checkpoint_seconds = runtime.checkpoint_seconds
        self._ranks = ranks
        self._versions = versions()
        self._tokens_per_step = settings.batch_size * objective.tokens_per_row
        self._saved = self._logged = time.monotonic()
        self.average = WeightAverage(dict(objective.model.named_parameters()), settings.ema)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        for entry in state.log_history:
            self._note(entry)
        places = (self._checkpoints.events, self._checkpoints.reports)
        self._curves = Curves(self.history, *(places if is_main_rank() else (None, None)))
        self._progress.advance(state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.average.update(state.global_step - 1)
        is_validated = state.global_step in validation_steps(self._settings, state.max_steps)
        control.should_log |= is_validated
        # Ranks must agree on when to save, and their clocks don't.
        is_due = time.monotonic() - self._saved >= self._checkpoint_seconds
        is_due |= state.global_step == state.max_steps
        control.should_save = control.should_log and self._ranks.share(is_due)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if torch.distributed.is_initialized():
            torch.distributed.barrier()  # each rank adds its random state
        if is_main_rank():
            folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
            (folder / _AVERAGE).write_bytes(safetensors.torch.save(self.average.tensors))
            write_text(folder / _CHECKSUM, content_hash(folder))
        self._saved = time.monotonic()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if "loss" not in logs:
            return
        require_finite([logs["loss"]], "loss", state.global_step)
        steps, seconds = state.global_step - self.history.steps, time.monotonic() - self._logged
        speed = steps * self._tokens_per_step / seconds
        self._progress.advance(steps, f"loss {logs['loss']:.4f}, {speed:,.0f} tokens/s")
        state.log_history[-1] |= {"seconds": seconds, "versions": self._versions}
        if state.global_step in validation_steps(self._settings, state.max_steps):
            with torch.no_grad(), self.average.applied():
                scores = state.log_history[-1]["validation"] = self._objective.validate()
            if is_main_rank():
                say(f"train: {describe_validation(state.global_step, scores)}")
        self._note(state.log_history[-1])
        self._curves.update(now="validation" in state.log_history[-1])
        self._logged = time.monotonic()

    def _note(self, entry: dict[str, Any]) -> None:
        history, step = self.history, entry["step"]
        history.train.append({"step": step, "loss": round(entry["loss"], 6)})
        if "validation" in entry:
            history.validation.append({"step": step, **entry["validation"]})
        history.steps, history.tokens = step, step * self._tokens_per_step
        history.seconds += entry["seconds"]
        history.note_versions(entry["versions"])


def _finish(checkpoints: Checkpoints, steps: int) -> None:
    """The last checkpoint stays, since the model is yet to be saved."""
    for older in checkpoints.folder.glob("checkpoint-*"):
        if older.name != f"checkpoint-{steps}":
            shutil.rmtree(older)
    checkpoints.finish(())


def _last_complete(folder: Path) -> Path | None:
    written = [checksum.parent for checksum in folder.glob(f"checkpoint-*/{_CHECKSUM}")]
    for checkpoint in sorted(written, key=lambda one: -int(one.name.removeprefix("checkpoint-"))):
        if (checkpoint / _CHECKSUM).read_bytes() == content_hash(checkpoint).encode():
            return checkpoint
        print(f"{checkpoint} is damaged; going back to the checkpoint before it", file=sys.stderr)
    return None
