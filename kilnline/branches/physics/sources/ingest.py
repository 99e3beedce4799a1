"""From any source to the scene store."""

import sys
from collections import Counter
from collections.abc import Collection
from dataclasses import asdict
from pathlib import Path

from kilnline.branches.physics.data.scene import HELD_OUT
from kilnline.branches.physics.data.settings import DataSettings
from kilnline.branches.physics.data.store import SCENES, SPLITS, PackedScene, SplitWriter
from kilnline.branches.physics.sources.jobs import (
    LEFT_OUT,
    Fault,
    builtin_jobs,
    file_jobs,
    hub_jobs,
    limit_of,
    store_batch,
    stored_scenes,
)
from kilnline.branches.physics.sources.remote import hub_files
from kilnline.core.errors import KilnlineError, Wording
from kilnline.core.formats import write_manifest
from kilnline.core.hub import pin
from kilnline.core.locations import BUILTIN, hub_dataset, local_path
from kilnline.core.unread import shortened
from kilnline.shards.cache import Job, Shards

_ONE_IN = 10  # the validation share of a source without splits


def ingest(
    source: str,
    settings: DataSettings,
    shards: Shards,
    folder: Path,
    trained_earlier: Collection[str] = (),
) -> None:
    """Fill the store in `folder`. `trained_earlier` has the motion ids that a checkpoint saw."""
    notes: Counter[str] = Counter()
    jobs, description = _jobs(source, settings, notes)
    sorter = _Sorter(folder, settings, notes, trained_earlier)
    taken = Counter[object]()  # over all files, which no single worker sees
    unit = "scene" if source == BUILTIN else "file"
    for job, shard in zip(jobs, shards.map(store_batch, jobs, "scenes", unit), strict=True):
        split = job.argument.split
        notes.update(shard.result)
        for counted_as, result in stored_scenes(shard):
            taken[split, counted_as] += 1
            if counted_as is None or taken[split, counted_as] <= limit_of(settings, split):
                sorter.take(split, result)
            else:
                notes[LEFT_OUT] += 1
    _require_usable(source, settings, sorter)

    for writer in sorter.writers.values():
        writer.write_index(settings.seed)
    write_manifest(
        folder,
        SCENES,
        source=source,
        description=description,
        params=asdict(settings),
        counts={split: writer.counts() for split, writer in sorter.writers.items()},
        duplicates_dropped=dict(sorted(sorter.duplicates.items())),
        trained_on_earlier=sorter.trained_on_earlier,
        skipped=sorter.skipped,
        notes=shortened(notes),
    )
    repeats = sorter.duplicates.total()
    print(f"{sorter.summary()}; dropped {repeats} more that repeat a training scene")
    if sorter.trained_on_earlier:
        print(f"dropped {sorter.trained_on_earlier:,} that the checkpoint was trained on")
    for note, count in shortened(notes).items():
        print(f"{count:,} {note}")


def _require_usable(source: str, settings: DataSettings, sorter: "_Sorter") -> None:
    train_types = sorter.writers["train"].counts()
    val_types = sorter.writers["val"].counts()
    if sorter.trained_on_earlier and not val_types:
        raise KilnlineError(
            f"physics.source: the checkpoint was trained on all {sorter.trained_on_earlier:,} "
            f"validation scenes of {source}. Put scenes that are new to it in val/ below it."
        )
    if not train_types or not val_types:
        raise KilnlineError(
            f"physics.source: {source} gave {sorter.summary()}. Put different scenes in train/ and "
            f"val/ below it; the types {', '.join(HELD_OUT)} are never trained on."
        )
    unknown = sorted(set(settings.set_aside) - set(val_types) - set(sorter.duplicates))
    if unknown:
        raise KilnlineError(
            f"physics.data.set_aside: no validation scene has the type {unknown[0]!r}. "
            f"Choose from {', '.join(val_types)}."
        )


def _jobs(source: str, settings: DataSettings, notes: Counter[str]) -> tuple[list[Job], str]:
    """Return the source's jobs, and a sentence on where its scenes come from."""
    if dataset := hub_dataset(source):
        dataset = pin(dataset)
        description = f"Scenes from the Hub data set {dataset.name} at commit {dataset.revision}."
        return list(hub_jobs(dataset, hub_files(dataset), settings)), description
    if path := local_path(source):
        return list(file_jobs(path, source, settings, notes)), f"Scenes read from {source}."
    return list(builtin_jobs(settings)), "Synthetic scenes from kilnline's own pymunk simulator."


class _Sorter:
    """Decides each scene's split, and keeps training and validation apart."""

    def __init__(
        self, folder: Path, settings: DataSettings, notes: Counter[str], earlier: Collection[str]
    ) -> None:
        self._earlier = earlier
        self.trained_on_earlier = 0
        self.writers = {split: SplitWriter(folder, split) for split in SPLITS}
        self.duplicates: Counter[str] = Counter()
        self.skipped: list[str] = []
        self._settings = settings
        self._notes = notes
        self._trained_motions: set[str] = set()

    def summary(self) -> Wording:
        train, val = (sum(self.writers[split].counts().values()) for split in SPLITS)
        return f"{train:,} training and {val:,} validation scenes"

    def take(self, split: str | None, result: PackedScene | Fault) -> None:
        if isinstance(result, Fault):
            if not self._settings.skip_corrupt:
                raise KilnlineError(
                    f"{result.message} To go on without it, set physics.data.skip_corrupt to true."
                )
            self.skipped.append(result.place)
            print(f"skipped {result.message}", file=sys.stderr)
            return
        is_held_out = result.type in (*HELD_OUT, *self._settings.set_aside)
        if split is None:
            # By motion, so that repeats of a scene land on one side.
            split = "val" if is_held_out or int(result.motion_id, 16) % _ONE_IN == 0 else "train"
        if split == "train" and is_held_out:
            self._notes["training scenes of held-out types were left out"] += 1
        elif split == "val" and result.motion_id in self._trained_motions:
            self.duplicates[result.type] += 1
        elif split == "val" and result.motion_id in self._earlier:
            self.trained_on_earlier += 1
        else:
            self.writers[split].add(result)
            if split == "train":
                self._trained_motions.add(result.motion_id)
