"""The training loop: steps, validation, checkpoints and resuming."""

import math
import time
from contextlib import nullcontext, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from kilnline.config.runtime import Runtime
from kilnline.core.errors import KilnlineError, listed
from kilnline.core.packages import versions
from kilnline.core.progress import Progress, say
from kilnline.engine.checkpoints import Checkpoints, is_sound, step_of
from kilnline.engine.cost import GIB
from kilnline.engine.curves import Curves
from kilnline.engine.devices import device_name, pick_device
from kilnline.engine.history import History
from kilnline.engine.learner import Learner
from kilnline.engine.objective import Objective
from kilnline.engine.optimizers import peak_lr
from kilnline.engine.peak import peak_flops
from kilnline.engine.precision import type_name
from kilnline.engine.ranks import Ranks, join_ranks
from kilnline.engine.schedules import Schedule, total_steps
from kilnline.engine.settings import TrainSettings
from kilnline.engine.snapshots import Stored, Writer
from kilnline.engine.state import Tensors

_LOG_ENTRIES = 200


def train(
    objective: Objective,
    settings: TrainSettings,
    runtime: Runtime,
    checkpoints: Checkpoints | Path,
    label: str = "train",
) -> History:
    """Train to the end, resuming if possible. The model is left with the weights to keep."""
    checkpoints = Checkpoints(checkpoints) if isinstance(checkpoints, Path) else checkpoints
    ranks = join_ranks(pick_device(runtime.device), runtime.timeout_seconds)
    learner = Learner(objective, settings, ranks, runtime)
    with checkpoints.locked() if ranks.rank == 0 else nullcontext():
        loop = _Loop(learner, runtime, checkpoints, label)
        loop.resume()
        loop.run()
        loop.finish()
    return loop.history


def params_record(shape: Any, settings: TrainSettings) -> dict[str, dict[str, Any]]:
    return {"model": asdict(shape), "train": asdict(settings) | {"lr": peak_lr(settings)}}


def validation_steps(settings: TrainSettings, steps: int) -> set[int]:
    count = min(settings.validations, steps)
    return {math.ceil(steps * (part + 1) / count) for part in range(count)}


def log_interval(steps: int) -> int:
    return min(math.ceil(steps / _LOG_ENTRIES), 50)


def epochs_warning(objective: Objective, settings: TrainSettings) -> str | None:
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


def describe_validation(step: int, scores: dict[str, float]) -> str:
    return f"step {step}, validation " + ", ".join(f"{n} {v:.4f}" for n, v in scores.items())


class _Loop:
    def __init__(
        self, learner: Learner, runtime: Runtime, checkpoints: Checkpoints, label: str
    ) -> None:
        self.learner, self.runtime, self.checkpoints = learner, runtime, checkpoints
        self.ranks, self.settings, self.label = learner.ranks, learner.settings, label
        self.is_main = self.ranks.rank == 0
        self.schedule = Schedule(self.settings, learner.steps)
        self.fork = self.schedule.fork if learner.objective.ignores_length else None
        self.writer = Writer(checkpoints, self.ranks)
        self.history = History()
        self.on_device: list[Tensors] = []  # the figures of steps that the host has not seen
        self.unlogged: list[dict[str, float]] = []  # and those since the last log entry
        self.laps: list[tuple[int, float]] = []  # this process's steps, with their seconds

    def say(self, line: str) -> None:
        if self.is_main:
            say(f"{self.label}: {line}")

    def resume(self) -> None:
        found = self._starting_point() if self.is_main else None
        if name := self.ranks.share(found and str(found)):
            stored = Stored(Path(name), self.ranks)
            self.learner.restore(stored, stored.record["optimizers"])
            self.history = History(**stored.record["history"])
            self.unlogged = stored.record["unlogged"]
            is_own = Path(name).parent == self.checkpoints.folder
            source = "" if is_own else ", the last checkpoint that it shares with an earlier run"
            self.say(f"resuming at step {self.history.steps}{source}")

    def _starting_point(self) -> Path | None:
        own = self.checkpoints.newest()
        can_extend = self.learner.objective.ignores_length and not self._needed_to_extend()
        if self.checkpoints.missing and not own and (can_extend or self.settings.keep == "best"):
            self.say(
                f"the checkpoints of run {listed([*self.checkpoints.missing])} are missing, so "
                "this run cannot go on from them"
            )
        if self.settings.keep == "best":
            return own and self._if_best_is_known(own)
        if not self.learner.objective.ignores_length:
            return own
        others = [file for one in self.checkpoints.relatives for file in Checkpoints(one).files()]
        for file in sorted(others, key=step_of, reverse=True):
            # Its run may be pruning it, and nothing here may depend on a stranger's damage.
            with suppress(OSError, SafetensorError, ValueError, KilnlineError):
                is_ahead = (step_of(own) if own else 0) < step_of(file) < self.learner.steps
                rates = self.schedule.digest(step_of(file)) if is_ahead else None
                if is_ahead and self._record(file)["rates"] == rates and is_sound(file):
                    return file
        if self.checkpoints.relatives and not own:
            needed = self._needed_to_extend()
            reason = (
                f"their learning rates differ. To extend runs, set {' and '.join(needed)}."
                if needed
                else "a checkpoint from the steps that they share is missing, or was never kept."
            )
            self.say(
                "starting afresh. An earlier run differs only in its train.steps or schedule, "
                f"but {reason}"
            )
        return own

    def _needed_to_extend(self) -> list[str]:
        """The changes after which the first steps' rates would not depend on the run's length."""
        settings, needed = self.settings, []
        if settings.schedule not in ("wsd", "constant"):
            needed.append("train.schedule to wsd or constant")
        if settings.warmup != 0 and settings.wsd_warmup is None:
            needed.append("train.wsd_warmup to a number of steps")
        if settings.warmup:
            needed.append("train.warmup to auto")
        return needed

    def _if_best_is_known(self, file: Path) -> Path | None:
        """A run that went on from another has not validated at all of its own steps."""
        history = History(**self._record(file)["history"])
        due = validation_steps(self.settings, self.learner.steps)
        measured = {entry["step"] for entry in history.validation}
        is_complete = measured == {step for step in due if step <= history.steps}
        if is_complete and (not history.best_step or self.checkpoints.at(history.best_step)):
            return file
        self.say("starting afresh, because the best weights are not among the checkpoints")
        self.checkpoints.set_aside()
        return None

    def _record(self, file: Path) -> dict[str, Any]:
        return Stored(file, Ranks(0, 1, self.ranks.device)).record

    def run(self) -> None:
        learner, history, steps = self.learner, self.history, self.learner.steps
        if history.steps < steps:
            self._introduce()
            history.note_versions(versions())
        validated, log_every = validation_steps(self.settings, steps), log_interval(steps)
        places = (self.checkpoints.events, self.checkpoints.reports)
        curves = Curves(history, *(places if self.is_main else (None, None)))
        shown, logged = self.runtime.progress and self.is_main, history.steps
        self._saved = self._lap = time.monotonic()
        try:
            with Progress(self.label, steps, "step", shown=shown, done=logged) as progress:
                for done in range(history.steps + 1, steps + 1):
                    self.on_device.append(learner.step(done - 1))
                    is_logged = done % log_every == 0 or done in validated
                    if is_logged:
                        progress.advance(done - logged, self._log())
                        logged = done
                    if done in validated:
                        self._validate()
                    if is_logged:
                        curves.update(now=done in validated)
                    if self._checkpoint_is_due(done, is_logged):
                        self._save()
        finally:
            self.writer.wait()  # so that Ctrl-C loses no checkpoint that was on its way

    def _introduce(self) -> None:
        learner, size = self.learner, self.ranks.size
        self.history.device = device_name(self.ranks.device)
        self.history.precision = type_name(learner.dtype)
        way = "FSDP" if learner.sharding else "DDP"
        together = f", {size} processes with {way}" if size > 1 else ""
        need = learner.cost.step_bytes(
            self.settings, learner.accumulation, size, bool(learner.sharding)
        )
        gibibytes = math.ceil(100 * need / GIB) / 100
        pieces = f" in {learner.accumulation} pieces" * (learner.accumulation > 1)
        self.say(
            f"{self.history.device}, {self.history.precision}{together}; "
            f"{self.settings.batch_size:,} rows a step{pieces}, in up to {gibibytes:.2f} GiB"
        )
        if warning := epochs_warning(learner.objective, self.settings):
            self.say(warning)

    def _fetch(self) -> None:
        """The host waits for the device only here: for a log entry, or for a checkpoint."""
        if not self.on_device:
            return
        history, names, count = self.history, list(self.on_device[0]), len(self.on_device)
        table = torch.stack([torch.stack(list(figures.values())) for figures in self.on_device])
        for step, row in enumerate(table.tolist(), history.steps + 1):
            require_finite(row, "loss or its gradient", step)  # so no checkpoint holds its weights
            self.unlogged.append(dict(zip(names, row, strict=True)))
        self.on_device.clear()
        seconds, self._lap = time.monotonic() - self._lap, time.monotonic()
        self.laps.append((count, seconds))
        history.steps += count
        history.tokens += count * self.learner.tokens_per_step
        history.flops += round(count * self.settings.batch_size * self.learner.cost.row_flops)
        history.seconds += seconds

    def _log(self) -> str:
        self._fetch()
        rows, self.unlogged = self.unlogged, []
        means = {name: math.fsum(row.get(name, 0) for row in rows) / len(rows) for name in rows[-1]}
        entry = {"step": self.history.steps} | {name: round(means[name], 6) for name in means}
        self.history.train.append(entry)
        count, seconds = self.laps[-1]
        speed = count * self.learner.tokens_per_step / seconds
        return f"loss {entry['loss']:.4f}, {speed:,.0f} tokens/s"

    def _validate(self) -> None:
        step, is_sharded = self.history.steps, bool(self.learner.sharding)
        if self.is_main or is_sharded:
            scores = self.learner.validate()
            scores = self.ranks.share(scores) if is_sharded else scores
            require_finite(list(scores.values()), "validation score", step)
            self.history.validation.append({"step": step, **scores})
            self.say(describe_validation(step, scores))
        self._lap = time.monotonic()

    def _checkpoint_is_due(self, done: int, is_logged: bool) -> bool:
        is_sharded, interval = bool(self.learner.sharding), self.runtime.checkpoint_seconds
        if not (self.is_main or is_sharded):
            return False
        if not interval or done == self.learner.steps or done in self._spared():
            return True
        if not self.writer.is_busy:
            self.writer.wait()
        is_due = time.monotonic() - self._saved >= interval and not self.writer.is_busy
        # Ranks that save together must agree, and that waits for the device as a log entry does.
        return is_logged and bool(self.ranks.share(is_due)) if is_sharded else is_due

    def _spared(self) -> set[int | None]:
        """The steps whose checkpoints outlive the two newest."""
        return {self.history.best_step, self.fork}

    def _save(self) -> None:
        self._fetch()
        step, (tensors, optimizers) = self.history.steps, self.learner.state()
        record = {
            "history": vars(self.history),
            "unlogged": self.unlogged,
            "optimizers": optimizers,
            "rates": self.schedule.digest(step),
        }
        self._saved = time.monotonic()
        self.writer.save(step, tensors, record, {one for one in self._spared() if one})

    def finish(self) -> None:
        history, learner = self.history, self.learner
        is_best = self.settings.keep == "best"
        history.kept_step = self.ranks.share(history.best_step if is_best else history.steps)
        if history.kept_step != history.steps:
            file = self.checkpoints.at(history.kept_step) if self.is_main else Path()
            if file is None:
                raise KilnlineError("the best checkpoint was damaged. Run again to train afresh.")
            learner.restore(Stored(file, self.ranks), None)
            self.say(f"keeping the weights of step {history.kept_step}, which validated best")
        if self.is_main:
            self._state_speed()
            self.checkpoints.finish({one for one in self._spared() if one})
        learner.finish()

    def _state_speed(self) -> None:
        if not self.laps:
            return
        steps, seconds = map(sum, zip(*(self.laps[1:] or self.laps), strict=True))  # one compiles
        work = steps * self.settings.batch_size * self.learner.cost.row_flops / self.ranks.size
        peak, source = peak_flops(self.ranks.device, self.learner.dtype)
        self.history.share_of_peak = round(work / seconds / peak, 3)
        self.history.steady_tokens_per_second = round(
            steps * self.learner.tokens_per_step / seconds
        )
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
