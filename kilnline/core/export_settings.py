"""Which extra files an export holds."""

from dataclasses import dataclass
from typing import Literal

from kilnline.core.schema import SettingError, setting


@dataclass(frozen=True)
class ExportSettings:
    formats: tuple[Literal["onnx", "gguf"], ...] = setting((), "files to write beside the weights")

    def require_support(self, model: str) -> None:
        """Refuse, before training, a format that cannot hold this model."""
        for name in self.formats:
            if model not in EXPORTABLE[name]:
                raise SettingError(
                    "export.formats",
                    f"{name} cannot hold a {model} model, only {', '.join(EXPORTABLE[name])}. "
                    "Remove it from the list.",
                )


EXPORTABLE = {"onnx": ("llama", "moe", "mamba", "gru", "mae"), "gguf": ("llama", "moe")}
