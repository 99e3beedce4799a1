"""The `agent` section of params.yaml."""

from dataclasses import dataclass, field
from typing import Any

from kilnline.branches.agent.data.settings import DataStages
from kilnline.config.schema import setting
from kilnline.core.errors import SettingError
from kilnline.core.locations import check_model_name
from kilnline.engine.settings import TrainSettings
from kilnline.export.settings import ExportSettings
from kilnline.lm.settings import LmSettings, LmTrainSettings

SMALL_CONTEXT = 2048


@dataclass(frozen=True)
class ModelSettings:
    chat_model: str | None = setting(
        None,
        "a folder, a text run's name or the Hub's OWNER/NAME[@REVISION]; auto: the small policy",
        path="model",
    )
    lora_rank: int = setting(0, "rank of a chat model's LoRA; 0: train every weight", at_least=0)
    hidden: int = setting(64, "the small policy's width", at_least=8)
    mlp: int = setting(192, "its MLP width", at_least=8)
    layers: int = setting(2, "its depth", at_least=1)
    heads: int = setting(4, "its attention heads", at_least=1)
    options: dict[str, Any] = setting({}, "further keys of its transformers config")

    def small_policy(self) -> LmSettings:
        return LmSettings(
            hidden=self.hidden,
            mlp=self.mlp,
            layers=self.layers,
            heads=self.heads,
            options=self.options,
        )

    def __post_init__(self) -> None:
        self.small_policy()  # which checks the shape
        check_model_name(self.chat_model, "chat_model")
        if self.chat_model is None and self.lora_rank:
            raise SettingError("lora_rank", "LoRA adapts a chat model. Set chat_model, or 0.")


@dataclass(frozen=True)
class ReinforceSettings(TrainSettings):
    """A row of the batch is a case, or seed, that the policy plays `samples` times."""

    samples: int = setting(
        16, "episodes for each case, which are each other's baseline", at_least=2
    )
    entropy: float = setting(
        0.0, "weight of the entropy bonus on listed actions; falls linearly to 0", at_least=0
    )
    free_entropy: float | None = setting(
        None,
        "its weight where the policy writes freely; auto: 0 for a chat model, or else `entropy`",
        at_least=0,
    )
    kl: float = setting(0.0, "weight of the KL from the policy before REINFORCE", at_least=0)
    constrained: bool = setting(True, "sample among well-formed actions only")
    format_weight: float = setting(0.1, "weight of the loss on forbidden tokens", at_least=0)
    max_action_tokens: int = setting(64, "where an unconstrained action is cut off", at_least=1)
    validation_cases: int = setting(300, "cases in each validation", at_least=1, at_most=10**6)
    warm_steps: int = setting(250, "the small policy's warm start; 0: none", at_least=0)
    warm_batch_size: int = setting(16, "examples in a step of the warm start", at_least=1)
    warm_lr: float = setting(0.01, "the warm start's peak learning rate, with Muon", above=0)
    warm_drill_steps: int = setting(
        0, "further steps of it on the varied audit, for drills in comparing", at_least=0
    )

    def free_entropy_for(self, model: ModelSettings) -> float:
        """Return what `free_entropy` is, or what `auto` becomes for this policy.

        A choice among listed actions has a few nats of entropy at most. A chat model's text can
        have ten for each token, so a bonus that suits a choice pays more for noise than any reward.
        """
        if self.free_entropy is not None:
            return self.free_entropy
        return 0.0 if model.chat_model else self.entropy

    def warm_start(self, drill_steps: int = 0) -> LmTrainSettings:
        return LmTrainSettings(
            lr=self.warm_lr,
            steps=self.warm_steps + drill_steps,
            schedule="wsd" if drill_steps else "linear",
            decay=0.4,
            batch_size=self.warm_batch_size,
            precision=self.precision,
            validations=6 if drill_steps else 2,
            seed=self.seed,
        )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("epochs", "tokens"):
            if getattr(self, name) is not None:
                raise SettingError(name, "every step draws new cases. Set steps instead.")
        if self.compile:
            raise SettingError("compile", "a step that calls an environment cannot be. Remove it.")


@dataclass(frozen=True)
class EvaluateSettings:
    unconstrained_cases: int = setting(300, "cases also decoded without constraints", at_least=0)
    batch_size: int = setting(64, "cases in a forward pass", at_least=1)
    transcripts: int = setting(6, "cases to show in full", at_least=0)
    metrics: tuple[str, ...] = setting((), "functions that give extra scores", plugin_or=())


@dataclass(frozen=True)
class Settings(DataStages):
    model: ModelSettings = field(default_factory=ModelSettings)
    train: ReinforceSettings = field(default_factory=ReinforceSettings)
    evaluate: EvaluateSettings = field(default_factory=EvaluateSettings)
    export: ExportSettings = field(default_factory=ExportSettings)

    def modules(self) -> dict[str, list[str]]:
        early = super().modules()
        source = early.get("ingest", [])
        policy = self.model.small_policy()
        small = [] if self.model.chat_model else policy.modules("text")
        train = [*source, *small, *self.train.modules()]
        if small and self.train.warm_steps:
            train += TrainSettings().modules()  # the warm start has the default optimizer
        return early | {
            "train": train,
            "evaluate": [*source, *self.evaluate.metrics],
            "export": self.export.modules(policy.modules("text")),
        }

    def __post_init__(self) -> None:
        super().__post_init__()
        self.export.require_support("chat" if self.model.chat_model else self.model.small_policy())
