"""Where a branch's outputs lie in a project. dvc.yaml declares the same paths."""

from dataclasses import dataclass
from pathlib import Path

STATE = Path(".kilnline")  # untracked: checkpoints, locks and snapshots


@dataclass(frozen=True)
class Layout:
    root: Path
    branch: str

    @property
    def data(self) -> Path:
        return self.root / "data" / self.branch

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
