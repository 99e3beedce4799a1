"""The `text` section of params.yaml."""

from dataclasses import dataclass, field

from kilnline.branches.text.data.settings import DataStages
from kilnline.config.schema import setting
from kilnline.core.errors import SettingError
from kilnline.core.locations import local_path
from kilnline.export.settings import ExportSettings
from kilnline.lm.settings import LmSettings, LmTrainSettings

CHOICE_KEYS = ("minimal_pairs", "multiple_choice")


@dataclass(frozen=True)
class QuestionSettings:
    """How tests are read. `kilnline score` takes these keys with --data."""

    answers_from: int | None = setting(
        None,
        "an answer's number for the first choice; auto: as each file shows",
        at_least=0,
        at_most=1,
    )
    rename: dict[str, str] = setting(
        {}, "usual names for a test's own keys, as in {task: question}"
    )


@dataclass(frozen=True)
class EvaluateSettings(QuestionSettings):
    samples: int = setting(4, "texts to generate", at_least=0)
    sample_tokens: int = setting(80, "the longest sample", at_least=1)
    ngram_tokens: int = setting(
        32_000_000, "the most training tokens that the 4-gram baseline counts", at_least=1
    )
    metrics: tuple[str, ...] = setting((), "functions that give extra scores", plugin_or=())
    minimal_pairs: str | tuple[str, ...] | None = setting(
        None, "files or folders of a good and a bad sentence a row, as in BLiMP", path=True
    )
    multiple_choice: str | tuple[str, ...] | None = setting(
        None, "files or folders of a question, its choices and the answer a row", path=True
    )

    def locations(self, key: str) -> tuple[str, ...]:
        value = getattr(self, key)
        return (value,) if isinstance(value, str) else value or ()

    def __post_init__(self) -> None:
        for key in CHOICE_KEYS:
            for location in self.locations(key):
                if local_path(location) is None or "\0" in location:
                    raise SettingError(key, f"cannot read {location!r}. Give a path.")


@dataclass(frozen=True)
class Settings(DataStages):
    model: LmSettings = field(default_factory=LmSettings)
    train: LmTrainSettings = field(default_factory=LmTrainSettings)
    evaluate: EvaluateSettings = field(default_factory=EvaluateSettings)
    export: ExportSettings = field(default_factory=ExportSettings)

    def modules(self) -> dict[str, list[str]]:
        model = self.model.modules("text")
        return super().modules() | {
            "train": [*model, *self.train.modules()],
            "evaluate": [*model, *self.evaluate.metrics],
            "export": self.export.modules(model),
        }

    def __post_init__(self) -> None:
        super().__post_init__()
        self.export.require_support(self.model, self.tokenizer.file)
