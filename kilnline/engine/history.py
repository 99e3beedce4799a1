"""What a training run leaves beside its weights."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kilnline.core.files import write_csv, write_json
from kilnline.core.formats import Format
from kilnline.core.locations import SAVED_STEPS

TRAINING = Format("kilnline-training", 1)
TRAINING_FILE = "training.json"
_LOSS_COLUMNS = ("step", "loss", "learning_rate", "gradient_norm")
OWN_LOSS = "own_loss"  # what a `train.loss` plug-in gave, while `loss` stays cross-entropy


@dataclass
class History:
    # Each entry has `step`. A training entry holds that step's `learning_rate`, and the means since
    # the entry before of `loss`, `gradient_norm` (before clipping) and what the objective logs.
    train: list[dict[str, float]] = field(default_factory=list)
    validation: list[dict[str, float]] = field(default_factory=list)
    steps: int = 0
    tokens: int = 0
    seconds: float = 0.0
    flops: int = 0
    kept_step: int | None = None  # whose weights the model was left with
    device: str | None = None
    precision: str | None = None
    # Of the last process to train, without its first steps, which compile.
    steady_tokens_per_second: int | None = None
    share_of_peak: float | None = None
    # Of each library, the versions that trained. There are several if it changed between steps.
    versions: dict[str, list[str]] = field(default_factory=dict)

    def note_versions(self, used: Mapping[str, str]) -> None:
        for library, version in used.items():
            known = self.versions.setdefault(library, [])
            if version not in known:
                known.append(version)

    def follow(self, earlier: "History") -> None:
        """Note the versions of an earlier phase, from whose weights this one started."""
        for library, used in earlier.versions.items():
            self.versions[library] = list(dict.fromkeys([*used, *self.versions.get(library, [])]))

    @property
    def best_step(self) -> int | None:
        """The step that validated with the lowest first score; of equals, the latest."""
        best = min(self.validation[::-1], key=first_score, default=None)
        return int(best["step"]) if best else None


def first_score(entry: Mapping[str, float]) -> float:
    """The score by which validations are compared, whatever its objective calls it."""
    return next(value for name, value in entry.items() if name != "step")


def write_curves(history: History, reports: Path) -> None:
    """Write loss.csv and validation.csv."""
    columns = list(_LOSS_COLUMNS)
    if history.train and OWN_LOSS in history.train[0]:
        columns.append(OWN_LOSS)
    rows = [[entry[name] for name in columns] for entry in history.train]
    write_csv(reports / "loss.csv", columns, rows)
    scores = [(entry["step"], first_score(entry)) for entry in history.validation]
    write_csv(reports / "validation.csv", ("step", "loss"), scores)


def write_history(
    history: History, params: Mapping[str, Any], weights: int, model: Path, reports: Path
) -> None:
    """Write training.json into the folder `model`, and the curves and the speed into `reports`.

    The folder of each saved step gets the same record, with that step as its `kept_step`.
    Times go to `reports` only, so that the model's folder has the same bytes in every run.
    """
    record = {
        "versions": {library: " and ".join(used) for library, used in history.versions.items()},
        "params": params,
        "weights": weights,
        "steps": history.steps,
        "tokens": history.tokens,
        "flops": history.flops,
        "kept_step": history.kept_step,
        "train": history.train,
        "validation": history.validation,
    }
    TRAINING.write(model / TRAINING_FILE, record)
    for folder in model.glob(f"{SAVED_STEPS}/*"):
        TRAINING.write(folder / TRAINING_FILE, record | {"kept_step": int(folder.name)})
    write_curves(history, reports)
    speed = {
        "seconds": round(history.seconds, 1),
        "tokens_per_second": round(history.tokens / max(history.seconds, 1e-9)),
        "steady_tokens_per_second": history.steady_tokens_per_second,
        "share_of_peak": history.share_of_peak,
        "device": history.device,
        "precision": history.precision,
    }
    write_json(reports / "speed.json", speed)
