"""Settings that several branches share. Each branch adds its own in its `settings.py`."""

import importlib.util
from dataclasses import dataclass
from typing import Literal, NamedTuple

from kilnline.core.schema import SettingError, setting


@dataclass(frozen=True)
class Runtime:
    """How work is run. No stage depends on these, so changing them reruns nothing."""

    device: Literal["cpu", "cuda", "mps"] | None = setting(None, "auto: CUDA, then MPS, then CPU")
    workers: int | None = setting(None, "processes that prepare data; auto: all cores", at_least=1)
    progress: bool = setting(True, "show progress")
    checkpoint_seconds: float = setting(30.0, "time between checkpoints; 0: every step", at_least=0)
    processes: int = setting(1, "training processes on each node", at_least=1)
    nodes: int = setting(1, "machines that train together", at_least=1)
    node_rank: int = setting(0, "this machine's number; node 0 writes the outputs", at_least=0)
    rendezvous: str | None = setting(None, "HOST:PORT of node 0, for several nodes")
    timeout_seconds: float = setting(600.0, "how long a rank waits for the others", above=0)
    server_seconds: float = setting(30.0, "how long to wait for an environment server", above=0)
    nightly_cron: str = setting("0 2 * * *", "schedule of the pipeline/nightly deployment")
    nightly_timezone: str = setting("UTC", "IANA time zone of that schedule")

    def __post_init__(self) -> None:
        if self.node_rank >= self.nodes:
            raise SettingError("node_rank", f"must be below nodes ({self.nodes}). Count from 0.")
        if self.nodes > 1 and not (self.rendezvous or "").rpartition(":")[2].isdigit():
            raise SettingError("rendezvous", "several nodes need it. Set it to node 0's HOST:PORT.")


@dataclass(frozen=True)
class NoSettings:
    """A section that has nothing to set in its branch."""


@dataclass(frozen=True)
class TrainSettings:
    optimizer: Literal["muon", "adamw", "lion"] = setting("muon", "Muon uses AdamW off matrices")
    lr: float | None = setting(None, "peak learning rate; auto: the optimiser's default", above=0)
    steps: int = setting(1000, "length in optimiser steps", at_least=1)
    epochs: float | None = setting(None, "length in passes over the data; replaces steps", above=0)
    tokens: int | None = setting(None, "length in tokens; replaces steps", at_least=1)
    batch_size: int = setting(16, "rows in a step, over all processes", at_least=1)
    accumulation: int = setting(1, "pieces that each process splits its rows into", at_least=1)
    schedule: Literal["linear", "cosine", "constant", "wsd"] = setting("linear", "after warm-up")
    warmup: float = setting(0.03, "share of the steps spent warming up", at_least=0, below=1)
    decay: float = setting(0.3, "share of the steps over which wsd decays", above=0, at_most=1)
    weight_decay: float = setting(0.01, "never applied to norms or biases", at_least=0, at_most=10)
    beta1: float = setting(0.9, "AdamW's and Lion's first beta", at_least=0, below=1)
    beta2: float | None = setting(None, "auto: 0.95, or 0.99 for Lion", at_least=0, below=1)
    epsilon: float = setting(1e-8, "AdamW's epsilon", above=0, below=1)
    clip: float = setting(1.0, "largest gradient norm; 0: no clipping", at_least=0)
    ema: float = setting(0.0, "decay of the exported weight average; 0: off", at_least=0, below=1)
    activation_checkpointing: bool = setting(False, "recompute activations to save memory")
    precision: Literal["float32", "bfloat16"] | None = setting(None, "auto: bfloat16 where native")
    compile: bool | None = setting(None, "use torch.compile; auto: when the run is long enough")
    validations: int = setting(8, "validations spread over the run", at_least=1)
    seed: int = setting(0, "seeds the weights and the order of the data", at_least=0)

    def __post_init__(self) -> None:
        if self.epochs is not None and self.tokens is not None:
            raise SettingError("epochs", "tokens is set too. Keep one of the two.")
        if self.accumulation > self.batch_size:
            raise SettingError(
                "accumulation", f"is more than batch_size ({self.batch_size}). Lower it."
            )


DEFAULT_LR = {"adamw": 6e-3, "muon": 1.2e-2, "lion": 2e-3}


def peak_lr(settings: TrainSettings) -> float:
    return settings.lr or DEFAULT_LR[settings.optimizer]


@dataclass(frozen=True)
class LmTrainSettings(TrainSettings):
    engine: Literal["ours", "hf"] = setting("ours", "hf: transformers.Trainer, same batches")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.engine == "hf" and importlib.util.find_spec("accelerate") is None:
            raise SettingError("engine", 'hf needs an extra. Run: pip install ".[hf]"')


class Shape(NamedTuple):
    hidden: int
    mlp: int
    layers: int
    heads: int


SIZES = {
    "tiny": Shape(128, 384, 3, 4),
    "small": Shape(256, 1024, 4, 4),
    "current": Shape(512, 2048, 8, 4),
    "medium": Shape(768, 3072, 12, 6),
}


@dataclass(frozen=True)
class LmSettings:
    architecture: Literal["llama", "mamba", "moe", "gru"] = setting("llama", "model family")
    size: Literal["tiny", "small", "current", "medium"] = setting("tiny", "the next four at once")
    hidden: int | None = setting(None, "width; auto: from size", at_least=8)
    mlp: int | None = setting(None, "MLP width, shared by a token's active experts", at_least=8)
    layers: int | None = setting(None, "depth; auto: from size", at_least=1)
    heads: int | None = setting(None, "attention heads; auto: from size", at_least=1)
    experts: int = setting(8, "experts in each MoE layer", at_least=2)
    active_experts: int = setting(2, "experts that each token is routed to", at_least=1)
    balance_weight: float = setting(0.01, "weight of each MoE layer's balance loss", at_least=0)
    init: Literal["default", "orthogonal"] = setting("default", "initialisation of matrices")

    @property
    def shape(self) -> Shape:
        named = SIZES[self.size]
        return Shape(*(getattr(self, field) or getattr(named, field) for field in Shape._fields))

    def __post_init__(self) -> None:
        shape = self.shape
        if shape.hidden % (2 * shape.heads):
            raise SettingError(
                "hidden",
                f"{shape.hidden} does not give each of {shape.heads} heads an even width. "
                f"Use a multiple of {2 * shape.heads}.",
            )
        if self.architecture == "moe" and shape.hidden % 8:
            raise SettingError("hidden", f"moe cannot use {shape.hidden}. Use a multiple of 8.")
        if self.active_experts > self.experts:
            raise SettingError(
                "active_experts", f"is more than experts ({self.experts}). Lower it."
            )
