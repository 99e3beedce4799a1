"""The `physics` section of params.yaml."""

from dataclasses import dataclass, field

from kilnline.branches.physics.data.settings import HORIZON, LONG_HORIZON, DataStages
from kilnline.config.schema import setting
from kilnline.core.errors import SettingError
from kilnline.export.settings import ExportSettings
from kilnline.lm.settings import LmSettings, LmTrainSettings


@dataclass(frozen=True)
class EvaluateSettings:
    scenes_per_type: int = setting(4, "the most validation scenes rolled out", at_least=1)
    long_horizon: int = setting(LONG_HORIZON, "frames in the long rollouts; 0: none", at_least=0)
    metrics: tuple[str, ...] = setting((), "functions that give extra scores", plugin_or=())


@dataclass(frozen=True)
class Settings(DataStages):
    model: LmSettings = field(default_factory=LmSettings)
    train: LmTrainSettings = field(default_factory=LmTrainSettings)
    evaluate: EvaluateSettings = field(default_factory=EvaluateSettings)
    export: ExportSettings = field(default_factory=ExportSettings)

    def modules(self) -> dict[str, list[str]]:
        early = super().modules()
        codec = early.get("tokenizer", [])
        model = self.model.modules("physics")
        return early | {
            "train": [*model, *self.train.modules()],
            "evaluate": [*model, *codec, *self.evaluate.metrics],
            "export": [*self.export.modules(model), *codec],
        }

    def __post_init__(self) -> None:
        super().__post_init__()
        if 0 < self.evaluate.long_horizon <= HORIZON:
            raise SettingError("evaluate.long_horizon", f"Set it to more than {HORIZON}, or to 0.")
        self.export.require_support(self.model)
