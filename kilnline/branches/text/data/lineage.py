"""What a text model has been trained on, whether or not its run has exported it."""

from pathlib import Path

from kilnline.branches.text.data.corpus import CORPUS
from kilnline.branches.text.data.unseen import record_corpus
from kilnline.core.locations import outputs_around
from kilnline.engine.history import TRAINING, TRAINING_FILE
from kilnline.scoring.lineage import Lineage, read_lineage


def lineage_of_run(data: Path) -> Lineage:
    """Add the run's own corpus to the lineage that it started from. `data` is data/BRANCH."""
    params = TRAINING.read(data / "model" / TRAINING_FILE)["params"]
    inherited = read_lineage(data / "tokenizer", params["model"].get("checkpoint"))
    return inherited.then(record_corpus(data / "dataset", params.get("mixture", {})))


def lineage_of_model(folder: Path, name: str) -> Lineage:
    """Return a local model's lineage. A saved step counts as having seen its run's whole corpus."""
    data = outputs_around(folder, CORPUS)
    return lineage_of_run(data) if data else read_lineage(folder, name)
