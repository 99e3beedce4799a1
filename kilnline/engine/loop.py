"""The training loop: steps, validation, checkpoints and resuming."""

import math
import time
from contextlib import closing, nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from kilnline.config.runtime import Runtime
from kilnline.core.errors import KilnlineError, Wording
from kilnline.core.packages import versions
from kilnline.core.plugins import is_plugin
from kilnline.core.progress import Progress, say
from kilnline.engine.checkpoints import Checkpoints
from kilnline.engine.cost import GIB
from kilnline.engine.curves import Curves
from kilnline.engine.devices import device_name, pick_device
from kilnline.engine.history import History
from kilnline.engine.learner import Learner
from kilnline.engine.objective import Objective
from kilnline.engine.optimizers import peak_lr, weight_decay
from kilnline.engine.peak import peak_flops
from kilnline.engine.precision import type_name
from kilnline.engine.ranks import join_ranks
from kilnline.engine.resuming import starting_point
from kilnline.engine.saved_steps import SavedSteps
from kilnline.engine.schedules import total_steps, validation_steps
from kilnline.engine.settings import TrainSettings
from kilnline.engine.snapshots import Stored, Writer
from kilnline.engine.state import Tensors

_LOG_ENTRIES = 200  # in a run, unless they would be further apart than this:
_MOST_STEPS_AN_ENTRY = 50


def train(
    objective: Objective,
    settings: TrainSettings,
    runtime: Runtime,
    checkpoints: Checkpoints | Path,
    label: str = "train",
) -> History:
    """Train to the end, resuming if possible. The model is left with the weights to keep."""
    if isinstance(checkpoints, Path):
        checkpoints = Checkpoints(checkpoints)
    ranks = join_ranks(pick_device(runtime.device), runtime.timeout_seconds)
    learner = Learner(objective, settings, ranks, runtime)
    with checkpoints.locked() if ranks.rank == 0 else nullcontext():
        loop = _Loop(learner, runtime, checkpoints, label)
        loop.resume()
        loop.run()
        loop.finish()
    return loop.history


def params_record(shape: Any, settings: TrainSettings) -> dict[str, dict[str, Any]]:
    """Return the params that training.json records, with the rate that `lr: auto` became."""
    return {"model": asdict(shape), "train": asdict(settings) | {"lr": peak_lr(settings)}}


def log_interval(steps: int) -> int:
    return min(math.ceil(steps / _LOG_ENTRIES), _MOST_STEPS_AN_ENTRY)


def epochs_warning(objective: Objective, settings: TrainSettings) -> Wording | None:
    """Say that the run is cut short for lack of data, or repeats its data very often, if it is."""
    steps = total_steps(settings, objective)
    if steps < total_steps(replace(settings, max_epochs=None), objective):
        return (
            f"the data is small, so train.max_epochs ({settings.max_epochs:g}) ends this run after "
            f"{steps:,} of {settings.steps:,} steps"
        )
    epochs = steps * settings.batch_size / objective.rows_per_epoch
    if epochs <= objective.most_useful_epochs:
        return None
    return (
        f"warning: this run makes {epochs:,.0f} epochs over only "
        f"{objective.rows_per_epoch * objective.tokens_per_row:,} tokens, so the model may learn "
        "them by heart. Give it more data, lower train.steps, or set train.keep to best."
    )


def describe_recipe(objective: Objective, settings: TrainSettings, *, is_compiled: bool) -> Wording:
    """State the values that the run really has, among them those that `auto` became."""
    steps = total_steps(settings, objective)
    values = [f"steps {steps:,}", f"optimizer {settings.optimizer}", f"lr {peak_lr(settings):g}"]
    if not is_plugin(settings.optimizer):
        values.append(f"beta2 {settings.second_beta:g}")
        if settings.max_timescale:
            values.append(f"weight_decay {weight_decay(settings, objective):g}")
    values.append(f"schedule {settings.schedule}")
    if not is_plugin(settings.schedule):
        values.append(f"warm-up steps {settings.warmup_length(steps):,}")
    values.append("compile true" if is_compiled else "compile false")
    return ", ".join(values)


def describe_validation(step: int, scores: dict[str, float]) -> Wording:
    figures = ", ".join(f"{name} {value:.4f}" for name, value in scores.items())
    return f"step {step}, validation {figures}"


class _Lap(NamedTuple):
    steps: int
    seconds: float


class _Loop:
    """One process's part in a run. Rank 0 alone prints and writes.

    Every rank must reach each `ranks.share` together. If the weights are sharded, so it is with
    validating and saving, which gather them.
    """

    def __init__(
        self, learner: Learner, runtime: Runtime, checkpoints: Checkpoints, label: str
    ) -> None:
        self.learner = learner
        self.runtime = runtime
        self.checkpoints = checkpoints
        self.label = label
        self.ranks = learner.ranks
        self.settings = learner.settings
        self.is_main = self.ranks.rank == 0
        self.is_sharded = learner.sharding is not None
        self.writer = Writer(checkpoints, self.ranks)
        self.saved_steps = SavedSteps(checkpoints.folder, self.settings.save_every)
        self.history = History()
        self.on_device: list[Tensors] = []  # the figures of steps that the host has not seen
        self.unlogged: list[dict[str, float]] = []  # and those since the last log entry
        self.laps: list[_Lap] = []  # of this process, whereas the history spans resumes

    def say(self, line: str) -> None:
        if self.is_main:
            say(f"{self.label}: {line}")

    def resume(self) -> None:
        found = starting_point(self.learner, self.checkpoints, self.say) if self.is_main else None
        name = self.ranks.share(str(found) if found else None)
        if name is None:
            return
        file = Path(name)
        stored = Stored(file, self.ranks)
        self.learner.restore(stored, stored.record["optimizers"])
        self.history = History(**stored.record["history"])
        self.unlogged = stored.record["unlogged"]
        line = f"resuming at step {self.history.steps}"
        if file.parent != self.checkpoints.folder:
            line += ", the last checkpoint that it shares with an earlier run"
        self.say(line)

    def run(self) -> None:
        steps = self.learner.steps
        if self.history.steps < steps:
            self._introduce()
            self.history.note_versions(versions())
        curves = Curves(self.history, None, None)
        if self.is_main:
            curves = Curves(self.history, self.checkpoints.events, self.checkpoints.reports)
        is_shown = self.runtime.progress and self.is_main
        progress = Progress(self.label, steps, "step", shown=is_shown, done=self.history.steps)
        try:
            with progress, closing(curves):
                self._take_steps(progress, curves)
        finally:
            self.writer.wait()  # so that Ctrl-C loses no checkpoint that was on its way

    def _take_steps(self, progress: Progress, curves: Curves) -> None:
        steps = self.learner.steps
        validated = validation_steps(self.settings, steps)
        log_every = log_interval(steps)
        last_logged = self.history.steps
        self._save_time = self._lap_start = time.monotonic()
        for step in range(self.history.steps, steps):
            figures = self.learner.step(step)
            self.on_device.append(figures)
            done = step + 1
            is_logged = done % log_every == 0 or done in validated
            if is_logged:
                status = self._log()
                progress.advance(done - last_logged, status)
                last_logged = done
                if done in validated:
                    self._validate()
                curves.update(now=done in validated)
            if not (self.is_main or self.is_sharded):
                continue
            if self.saved_steps.is_due(done):
                with self.learner.average.applied():
                    self.saved_steps.save(done, self.learner.objective.model, self.ranks)
            self._save_if_due(done, is_logged)

    def _introduce(self) -> None:
        """Say where and how the run trains, and note it in the history."""
        learner = self.learner
        self.history.device = device_name(self.ranks.device)
        self.history.precision = type_name(learner.dtype)
        machine = f"{self.history.device}, {self.history.precision}"
        if self.ranks.size > 1:
            machine += f", {self.ranks.size} processes with {'FSDP' if self.is_sharded else 'DDP'}"
        batch = f"{self.settings.batch_size:,} rows a step"
        if learner.accumulation > 1:
            batch += f" in {learner.accumulation} micro-batches"
        needed_bytes = learner.cost.step_bytes(
            self.settings, learner.accumulation, self.ranks.size, self.is_sharded
        )
        gibibytes = math.ceil(100 * needed_bytes / GIB) / 100
        self.say(f"{machine}; {batch}, in up to {gibibytes:.2f} GiB")
        self.say(describe_recipe(learner.objective, self.settings, is_compiled=learner.is_compiled))
        warning = epochs_warning(learner.objective, self.settings)
        if warning:
            self.say(warning)

    def _fetch(self) -> None:
        """Bring the figures of the latest steps to the host, and count those steps in the history.

        The host waits for the device only here, so only for a log entry or a checkpoint.
        """
        if not self.on_device:
            return
        history = self.history
        names = list(self.on_device[0])
        count = len(self.on_device)
        table = torch.stack([torch.stack(list(figures.values())) for figures in self.on_device])
        # A checkpoint is written only after this, so none holds weights that have diverged.
        for step, row in enumerate(table.tolist(), history.steps + 1):
            require_finite(row, Wording("loss or its gradient"), step)
            self.unlogged.append(dict(zip(names, row, strict=True)))
        self.on_device.clear()

        now = time.monotonic()
        seconds = now - self._lap_start
        self._lap_start = now
        self.laps.append(_Lap(count, seconds))
        history.steps += count
        history.tokens += count * self.learner.tokens_per_step
        history.flops += round(count * self.settings.batch_size * self.learner.cost.row_flops)
        history.seconds += seconds

    def _log(self) -> str:
        """Add the means since the last entry to the history. Return the progress bar's text."""
        self._fetch()
        entry: dict[str, float] = {"step": self.history.steps}
        for name in self.unlogged[-1]:
            total = math.fsum(figures.get(name, 0) for figures in self.unlogged)
            entry[name] = round(total / len(self.unlogged), 6)
        entry["learning_rate"] = self.learner.schedule.logged_rate(self.history.steps)
        self.history.train.append(entry)
        self.unlogged = []
        lap = self.laps[-1]
        speed = lap.steps * self.learner.tokens_per_step / lap.seconds
        return f"loss {entry['loss']:.4f}, {speed:,.0f} tokens/s"

    def _validate(self) -> None:
        step = self.history.steps
        if self.is_main or self.is_sharded:
            scores = self.learner.validate()
            if self.is_sharded:  # the ranks must agree on the best step, as they save together
                scores = self.ranks.share(scores)
            require_finite(list(scores.values()), Wording("validation score"), step)
            self.history.validation.append({"step": step, **scores})
            self.say(describe_validation(step, scores))
        self._lap_start = time.monotonic()  # validating does not count as training time

    def _save_if_due(self, done: int, is_logged: bool) -> None:
        interval = self.runtime.checkpoint_seconds
        if not interval or done == self.learner.steps or done in self._spared():
            self._save()
            return
        if not self.writer.is_busy:
            self.writer.wait()  # raises at once if the last write failed
        is_due = time.monotonic() - self._save_time >= interval and not self.writer.is_busy
        if self.is_sharded:
            # Rank 0's clock decides for all. Asking it makes the host wait for the device, so
            # we ask only at a log entry, which has just waited anyway.
            if not is_logged:
                return
            is_due = self.ranks.share(is_due)
        if is_due:
            self._save()

    def _spared(self) -> set[int]:
        """Return the steps whose checkpoints outlive the two newest."""
        steps = [self.history.best_step]
        if self.learner.objective.ignores_length:
            steps.append(self.learner.schedule.decay_start)
        return {step for step in steps if step}

    def _save(self) -> None:
        self._fetch()
        step = self.history.steps
        tensors, optimizers = self.learner.state()
        record = {
            "history": vars(self.history),
            "unlogged": self.unlogged,
            "optimizers": optimizers,
            "rates": self.learner.schedule.digest(step),
        }
        self._save_time = time.monotonic()
        self.writer.save(step, tensors, record, self._spared())

    def finish(self) -> None:
        """Leave the model with the weights to keep, and only the checkpoints that still serve."""
        history = self.history
        kept_step = history.best_step if self.settings.keep == "best" else history.steps
        history.kept_step = self.ranks.share(kept_step)
        if history.kept_step != history.steps:
            file = self.checkpoints.at(history.kept_step) if self.is_main else Path()
            if file is None:
                raise KilnlineError("the best checkpoint was damaged. Run again to train afresh.")
            self.learner.restore(Stored(file, self.ranks), None)
            self.say(f"keeping the weights of step {history.kept_step}, which validated best")
        if self.is_main:
            self._state_speed()
            self.checkpoints.finish(self._spared())
        self.learner.finish()

    def _state_speed(self) -> None:
        if not self.laps:
            return
        learner = self.learner
        steady_laps = self.laps[1:] or self.laps  # the first one compiles
        steps = sum(lap.steps for lap in steady_laps)
        seconds = sum(lap.seconds for lap in steady_laps)
        flops = steps * self.settings.batch_size * learner.cost.row_flops / self.ranks.size
        peak, source = peak_flops(self.ranks.device, learner.dtype)
        self.history.share_of_peak = round(flops / seconds / peak, 3)
        self.history.steady_tokens_per_second = round(steps * learner.tokens_per_step / seconds)
        self.say(
            f"{self.history.steady_tokens_per_second:,} tokens/s, "
            f"{self.history.share_of_peak:.0%} of the {source} peak of {peak / 1e12:.3g} TFLOP/s"
        )


def require_finite(values: list[float], name: str, step: int) -> None:
    if not all(map(math.isfinite, values)):
        raise KilnlineError(
            f"the {name} is not finite at step {step}. Lower train.lr, raise train.warmup, or set "
            "train.precision to float32. The last good checkpoint is kept."
        )
