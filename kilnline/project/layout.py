"""Where a branch's outputs lie in a project. dvc.yaml declares the same paths."""

from dataclasses import dataclass
from pathlib import Path

from kilnline.core.locations import STATE

PIN_FILE = "requirements.txt"
SHARDS = STATE / "shards"


@dataclass(frozen=True)
class Layout:
    root: Path
    branch: str

    @property
    def data(self) -> Path:
        return self.root / "data" / self.branch

    @property
    def fingerprints(self) -> Path:
        return self.data / "fingerprints"

    def fingerprint(self, stage: str) -> Path:
        return self.fingerprints / f"{stage}.json"

    @property
    def pins(self) -> Path:
        return self.fingerprints / "pins.json"

    @property
    def dataset(self) -> Path:
        return self.data / "dataset"

    @property
    def tokenizer(self) -> Path:
        return self.data / "tokenizer"

    @property
    def tokens(self) -> Path:
        return self.data / "tokens"

    @property
    def model(self) -> Path:
        return self.data / "model"

    @property
    def evaluation(self) -> Path:
        return self.data / "evaluation"

    @property
    def export(self) -> Path:
        return self.data / "export"

    @property
    def reports(self) -> Path:
        return self.root / "reports" / self.branch

    @property
    def tokenizer_statistics(self) -> Path:
        return self.reports / "TOKENIZER_STATS.json"

    @property
    def cached(self) -> list[Path]:
        """The outputs that DVC's cache holds."""
        folders = [self.dataset, self.tokenizer, self.tokens, self.model, self.evaluation]
        return [*folders, self.export, self.reports / "index.html"]
