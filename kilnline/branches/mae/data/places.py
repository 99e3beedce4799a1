"""The ground in a model's lineage: what a data set adds, and which held-out chips are unseen.

A place is a row of four: its centre's latitude and longitude, and half its height and width in
degrees. Ground counts as seen whatever the dates, the bands or the size of the chips were.
"""

from pathlib import Path

import numpy as np

from kilnline.branches.mae.data.chips import DATASET, Chips
from kilnline.branches.mae.data.settings import DataSettings
from kilnline.branches.mae.sources.split import METRES_A_DEGREE
from kilnline.core.formats import MANIFEST_FILE
from kilnline.core.locations import outputs_around
from kilnline.engine.history import TRAINING, TRAINING_FILE
from kilnline.scoring.lineage import Lineage, Record, read_lineage

# Of a side. Chips that only border each other overlap this little, as grids are not quite north-up.
_TOUCHING = 0.05


def inherited_lineage(data: Path) -> Lineage:
    """Return the ground that the model had been trained on before this run."""
    file = data / "model" / TRAINING_FILE
    start = None
    if file.exists():  # `kilnline score` has no model folder
        start = TRAINING.read(file)["params"]["model"].get("checkpoint")
    return read_lineage(data / "tokenizer", start)


def lineage_of_run(data: Path) -> Lineage:
    """Add the run's own ground to the lineage that it started from. `data` is data/BRANCH."""
    return inherited_lineage(data).then(record_places(data / "dataset"))


def lineage_of_model(folder: Path, name: str) -> Lineage:
    """Return a local model's lineage. A saved step counts as having seen all its run's ground."""
    data = outputs_around(folder, DATASET)
    return lineage_of_run(data) if data else read_lineage(folder, name)


def record_places(dataset: Path) -> Record:
    return {"places": _places(dataset, "train"), "held_out": _places(dataset, "val")}


def unseen_places(dataset: Path, lineage: Lineage) -> np.ndarray:
    """For each validation chip, whether it shares no ground with an earlier run's training."""
    places = _places(dataset, "val")
    is_seen = [any(_is_seen(place, record) for record in lineage.records) for place in places]
    return ~np.array(is_seen, bool)


def _is_seen(place: np.ndarray, record: Record) -> bool:
    # What a run held out itself stays held out, so that it can be compared with the next.
    if (record["held_out"] == place).all(1).any():
        return False
    centres = record["places"][:, :2]
    reaches = record["places"][:, 2:]
    apart = np.abs((centres - place[:2] + 180) % 360 - 180)
    overlap = reaches + place[2:] - apart
    smaller_side = 2 * np.minimum(reaches, place[2:])
    return bool((overlap > _TOUCHING * smaller_side).all(1).any())


def _places(dataset: Path, split: str) -> np.ndarray:
    manifest = DATASET.read(dataset / MANIFEST_FILE)
    by_site = manifest.get("pixel_degrees", {})  # only GeoTIFFs tell
    assumed = manifest["params"].get("pixel_metres", DataSettings.pixel_metres) / METRES_A_DEGREE
    rows = []
    for chip in Chips(dataset, split):
        latitude, longitude = chip.location.tolist()
        assumed_across = assumed / np.cos(np.radians(latitude))
        down, across = by_site.get(chip.site, (assumed, assumed_across))
        height, width = chip.usable.shape[1:]
        rows.append([latitude, longitude, height * down / 2, width * across / 2])
    return np.array(rows)
