"""What every branch's `train` section holds."""

from dataclasses import dataclass
from typing import Literal

from kilnline.config.schema import setting
from kilnline.core.errors import SettingError
from kilnline.core.plugins import is_plugin

SCHEDULES = ("linear", "cosine", "constant", "wsd")
OPTIMIZERS = ("muon", "adamw", "lion")  # modules of engine/optimizers
# These leave each step's result as it is, so a checkpoint outlives them.
RESUMABLE_KEYS = ("accumulation", "activation_checkpointing", "compile", "keep")
# Runs that differ only in these take the same steps for as long as their learning rates agree.
SCHEDULE_KEYS = (
    "steps",
    "epochs",
    "tokens",
    "max_epochs",
    "validations",
    "schedule",
    "warmup",
    "wsd_warmup",
    "decay",
)
_WARMUP = 0.03


@dataclass(frozen=True)
class TrainSettings:
    optimizer: str = setting("muon", "a plug-in gets (model, lr)", plugin_or=OPTIMIZERS)
    lr: float | None = setting(None, "peak learning rate; auto: by optimiser and width", above=0)
    steps: int = setting(
        1000, "length in optimiser steps", replaces=("epochs", "tokens", "max_epochs"), at_least=1
    )
    epochs: float | None = setting(
        None, "length in passes over the data, instead of steps", replaces=("tokens",), above=0
    )
    tokens: int | None = setting(
        None, "length in tokens, instead of steps", replaces=("epochs",), at_least=1
    )
    max_epochs: float | None = setting(
        None, "the most passes over the data, if `steps` would make more; auto: no limit", above=0
    )
    batch_size: int = setting(16, "rows in a step, over all processes", at_least=1)
    accumulation: int = setting(
        1, "the fewest micro-batches in a process's step; more if memory needs", at_least=1
    )
    schedule: str = setting(
        "linear",
        "after warm-up; a plug-in gets (step, steps), and warms up itself",
        plugin_or=SCHEDULES,
    )
    warmup: float | None = setting(
        None, "share of the steps spent warming up; auto: 0.03, or wsd_warmup", at_least=0, below=1
    )
    wsd_warmup: int | None = setting(
        None, "wsd's and constant's warm-up in steps, so that a run can be extended", at_least=0
    )
    decay: float = setting(0.3, "share of the steps over which wsd decays", above=0, at_most=1)
    weight_decay: float = setting(
        0.01,
        "never applied to norms or biases",
        replaces=("max_timescale",),
        at_least=0,
        at_most=10,
    )
    max_timescale: float = setting(
        0.0, "raises weight_decay until weights fade within so many epochs; 0: off", at_least=0
    )
    momentum: float = setting(0.95, "Muon's momentum", at_least=0, below=1)
    beta1: float = setting(0.9, "AdamW's and Lion's first beta", at_least=0, below=1)
    beta2: float | None = setting(None, "auto: 0.95, or 0.99 for Lion", at_least=0, below=1)
    epsilon: float = setting(1e-8, "AdamW's epsilon", above=0, below=1)
    clip: float = setting(1.0, "largest gradient norm; 0: no clipping", at_least=0)
    ema: float = setting(0.0, "decay of the exported weight average; 0: off", at_least=0, below=1)
    activation_checkpointing: bool = setting(False, "recompute activations to save memory")
    precision: Literal["float32", "bfloat16", "float16"] | None = setting(
        None, "auto: bfloat16 where native, and float16 on older GPUs"
    )
    compile: bool | None = setting(None, "use torch.compile; auto: when the run is long enough")
    validations: int = setting(8, "validations spread over the run", at_least=1)
    keep: Literal["last", "best"] = setting("last", "best: the weights that validated best")
    save_every: int = setting(
        0, "keep the weights every so many steps, as RUN@STEP; 0: never", at_least=0
    )
    seed: int = setting(0, "seeds the weights and the order of the data", at_least=0)

    def __post_init__(self) -> None:
        if self.epochs is not None and self.tokens is not None:
            raise SettingError("epochs", "tokens is set too. Keep one of the two.")
        if self.accumulation > self.batch_size:
            raise SettingError(
                "accumulation", f"is more than batch_size ({self.batch_size}). Lower it."
            )

    @property
    def second_beta(self) -> float:
        if self.beta2 is not None:
            return self.beta2
        return 0.99 if self.optimizer == "lion" else 0.95

    @property
    def has_fixed_warmup(self) -> bool:
        """Whether the warm-up is a number of steps, whatever the run's length."""
        is_steady = self.schedule in ("wsd", "constant")
        return is_steady and self.warmup is None and self.wsd_warmup is not None

    def warmup_length(self, steps: int) -> int:
        if self.has_fixed_warmup:
            return self.wsd_warmup or 0
        share = _WARMUP if self.warmup is None else self.warmup
        return int(share * steps)

    def modules(self) -> list[str]:
        """List the modules and plug-ins that training loads by name."""
        names = [self.optimizer]
        if not is_plugin(self.optimizer):
            names = [f"kilnline.engine.optimizers.{self.optimizer}"]
        if is_plugin(self.schedule):
            names.append(self.schedule)
        return names
