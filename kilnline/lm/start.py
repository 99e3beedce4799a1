"""The key that starts a language model from trained weights.

It is apart from the other `model` keys since the tokenizer stage reads it too.
"""

from dataclasses import dataclass

from kilnline.config.schema import setting
from kilnline.core.locations import check_model_name


@dataclass(frozen=True, kw_only=True)
class StartSettings:
    checkpoint: str | None = setting(
        None,
        "start from an export, a run's name or the Hub's OWNER/NAME[@REVISION], which sets the "
        "shape and the tokenizer",
        path="model",
    )

    def __post_init__(self) -> None:
        check_model_name(self.checkpoint, "checkpoint")
