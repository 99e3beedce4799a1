"""Reading one source in shards, into parts that are ready to be split."""

from collections import Counter
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace

from kilnline.branches.text.data.corpus import ENDING
from kilnline.branches.text.data.settings import DataSettings
from kilnline.branches.text.sources import notes as noted
from kilnline.branches.text.sources.inputs import (
    Input,
    Inputs,
    file_inputs,
    find_inputs,
    validation_files,
)
from kilnline.branches.text.sources.parts import Part
from kilnline.branches.text.sources.reading import Piece, Role, store_piece
from kilnline.core.errors import KilnlineError
from kilnline.core.splits import MOST_UNREAD
from kilnline.shards.cache import Job, Shard, Shards

LIGHT_MEGABYTES = 8  # of work, for which starting processes would take longer
_ONE_IN = 20  # documents is held out
_ONE_IN_OF_FEW = (11, 7, 3, 2)  # tried in turn, if that leaves a side empty
_SHORTEST_CUT = 128  # characters
_CUT_INTO = 40  # documents, of which about two are then held out
# Reading a piece does not depend on these, so after a change to one its shards are still done.
_LATER_KEYS = (
    *("validation", "hub_validation_split", "split_names", "exclude", "read_as_text"),
    *("max_documents", "drop_duplicates", "validation_megabytes", "transform", "options"),
)


@dataclass
class Corpus:
    """One source, once it is read."""

    source: str
    settings: DataSettings
    description: str
    notes: Counter[str]
    has_validation: bool  # of its own, so that none of its training text is held out
    is_trained: bool = True  # not so the validation text of a whole mixture
    parts: list[Part] = field(default_factory=list)
    skipped: list[tuple[str, str]] = field(default_factory=list)  # places, with their problems


def read_corpus(source: str, settings: DataSettings, shards: Shards) -> Corpus:
    """Read a source. If its few documents all fall on one side, cut them or hold out more."""
    listing_notes = Counter[str]()
    inputs = find_inputs(source, settings, listing_notes)
    longest = settings.max_characters
    one_in = _ONE_IN
    larger_shares = list(_ONE_IN_OF_FEW)
    while True:
        corpus = _read_inputs(source, inputs, settings, shards, longest, one_in)
        is_one_sided = len({part.is_held for part in corpus.parts}) == 1
        if inputs.val or not is_one_sided:
            break
        if longest > _SHORTEST_CUT and not corpus.notes[noted.CONVERSATIONS]:
            size = sum(int(part.read_index()["bytes"].sum()) for part in corpus.parts)
            longest = max(_SHORTEST_CUT, min(size // _CUT_INTO, longest // 2))
        elif larger_shares:
            one_in = larger_shares.pop(0)
        else:
            break
    if longest != settings.max_characters:
        listing_notes[noted.CUT_LENGTH] = longest
    corpus.notes = listing_notes + corpus.notes
    return corpus


def read_shared_validation(settings: DataSettings, shards: Shards) -> Corpus:
    """Read the text.data.validation of a whole mixture, as a corpus that is only scored."""
    assert settings.validation
    notes = Counter[str]()
    inputs = file_inputs(validation_files(settings, notes), settings)
    description = f"Scored on {settings.validation}."
    corpus = Corpus(
        settings.validation, settings, description, notes, has_validation=True, is_trained=False
    )
    _Reading(inputs, "val", settings, shards).add_to(corpus)
    return corpus


def _read_inputs(
    source: str, inputs: Inputs, settings: DataSettings, shards: Shards, longest: int, one_in: int
) -> Corpus:
    corpus = Corpus(source, settings, inputs.description, Counter(), bool(inputs.val))
    cut = replace(settings, max_characters=longest)
    role: Role = "train" if inputs.val else "both"
    _Reading(inputs.train, role, cut, shards, one_in).add_to(corpus)
    _Reading(inputs.val, "val", cut, shards).add_to(corpus)
    return corpus


@dataclass(frozen=True)
class _Reading:
    """Inputs that are all read for the same role."""

    inputs: Sequence[Input]
    role: Role
    settings: DataSettings
    shards: Shards
    one_in: int = _ONE_IN

    def add_to(self, corpus: Corpus) -> None:
        good = 0
        bad = 0
        suspect = None  # the first fault of a piece that is mostly corrupt
        for shard in self._within_limit():
            corpus.notes.update(shard.result["notes"])
            corpus.skipped += shard.result["skipped"]
            corpus.parts += [self._part(shard, name) for name in shard.result["parts"]]
            good += shard.result["read"]
            bad += shard.result["notes"].get(noted.CORRUPT, 0)
            suspect = suspect or shard.result["suspect"]
        # Where most of a file is corrupt a setting is wrong, and skipping would leave other text.
        if suspect and bad > MOST_UNREAD * (good + bad):
            raise KilnlineError(
                f"{suspect} {bad:,} of {good + bad:,} documents are too many to skip."
            )

    def _within_limit(self) -> list[Shard]:
        """Read until `max_documents`. The piece in which that falls is read again, up to there."""
        left = None if self.role == "val" else self.settings.max_documents
        if left is None:
            return list(self._shards_of(self.inputs, None))
        taken = []
        with closing(self._shards_of(self.inputs, left)) as made:
            for piece, shard in zip(self.inputs, made, strict=False):
                if shard.result["read"] > left:
                    (shard,) = self._shards_of([piece], left)
                taken.append(shard)
                left -= shard.result["read"]
                if left == 0:
                    break
        return taken

    def _shards_of(
        self, inputs: Sequence[Input], limit: int | None
    ) -> Generator[Shard, None, None]:
        values = asdict(self.settings)
        reading_values = {key: value for key, value in values.items() if key not in _LATER_KEYS}
        method = [reading_values, self.role, self.one_in, limit]
        is_alone = self._is_one_file()
        jobs = []
        for source, key, megabytes in inputs:
            piece = Piece(source, self.settings, self.role, self.one_in, limit, is_alone)
            jobs.append(Job(piece, [key, method], megabytes))
        light = sum(job.size for job in jobs) <= LIGHT_MEGABYTES
        label = "read validation" if self.role == "val" else "read"
        yield from self.shards.map(store_piece, jobs, label, "MB", light=light)

    def _is_one_file(self) -> bool:
        if len(self.inputs) != 1:
            return False
        source = self.inputs[0].source
        return not isinstance(source, list) or len(source) == 1

    def _part(self, shard: Shard, name: str) -> Part:
        return Part(
            shard.folder / name,
            shard.hashes[name + ENDING],
            is_held=name.startswith("held"),
            is_trainable=self.role != "val",
        )
