"""The scenes that a model was trained on, in its own run and in every run that it started from.

No score may call these held out, and no type among them is unseen.
"""

from pathlib import Path
from typing import NamedTuple

from kilnline.branches.physics.data.store import SCENES, SceneStore
from kilnline.core.files import read_json
from kilnline.core.formats import EXPORT_FILE, Format
from kilnline.core.locations import outputs_around
from kilnline.lm.locate import find_model

TRAINED_SCENES = Format("kilnline-trained-scenes", 1)
TRAINED_FILE = "trained_scenes.json"  # in an export; in a data set, for the earlier runs alone


class Trained(NamedTuple):
    types: frozenset[str] = frozenset()
    motion_ids: frozenset[str] = frozenset()
    is_complete: bool = True  # false once a model of the chain kept no such record

    def save(self, folder: Path) -> None:
        fields = {
            "types": sorted(self.types),
            "motion_ids": sorted(self.motion_ids),
            "is_complete": self.is_complete,
        }
        TRAINED_SCENES.write(folder / TRAINED_FILE, fields)

    def caveats(self) -> list[str]:
        if self.is_complete:
            return []
        return [
            "The record of this model's training data is incomplete. It may have seen these "
            "scenes, or types that count as unseen here, which would flatter the scores."
        ]


def trained_by_model(folder: Path) -> Trained:
    """Read what a model of ours was trained on. Of anyone else's, nothing is known."""
    outputs = outputs_around(folder, SCENES)
    if outputs:  # it has not been exported, and counts as having seen all of its run's scenes
        return trained_by_run(outputs / "dataset")
    if (folder / TRAINED_FILE).is_file():
        return _read(folder)
    return Trained(_types_in_manifest(folder), is_complete=False)


def _types_in_manifest(folder: Path) -> frozenset[str]:
    """An export without TRAINED_FILE still counts its training scenes by type."""
    if not (folder / EXPORT_FILE).is_file():
        return frozenset()
    manifest = read_json(folder / EXPORT_FILE)
    if manifest["branch"] != "physics":
        return frozenset()
    return frozenset(manifest["dataset"]["counts"]["train"])


def trained_by_checkpoint(name: str | None) -> Trained:
    if name is None:
        return Trained()
    found = find_model(name, "physics", "physics.model.checkpoint", weights=())
    return trained_by_model(found.folder)


def trained_earlier(dataset: Path) -> Trained:
    """Read what the checkpoint that this data set's run starts from was trained on, if any."""
    return _read(dataset) if (dataset / TRAINED_FILE).is_file() else Trained()


def trained_by_run(dataset: Path) -> Trained:
    """Add the run's own training scenes to those of the runs before it."""
    earlier = trained_earlier(dataset)
    store = SceneStore(dataset, "train")
    motion_ids = earlier.motion_ids.union(scene.motion_id() for scene in store.read())
    return Trained(earlier.types.union(store.counts), motion_ids, earlier.is_complete)


def _read(folder: Path) -> Trained:
    stored = TRAINED_SCENES.read(folder / TRAINED_FILE)
    motion_ids = frozenset(stored["motion_ids"])
    return Trained(frozenset(stored["types"]), motion_ids, stored["is_complete"])
