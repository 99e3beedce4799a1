"""Unparsed scenes from folders, archives and the Hub."""

import tarfile
from collections import Counter
from collections.abc import Iterator
from lzma import LZMAError
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple, cast

from isal import igzip, isal_zlib  # unpacks more than twice as fast as zlib

from kilnline.branches.physics.data.scene import Scene
from kilnline.branches.physics.sources.jsonl import parse_scene
from kilnline.core.errors import KilnlineError, Wording
from kilnline.core.files import is_clutter, list_files
from kilnline.core.hub_datasets import stream_rows
from kilnline.core.locations import HubDataset
from kilnline.core.splits import MOST_UNREAD
from kilnline.core.text_files import COMPRESSIONS, file_kind, open_unpacked, split_lines

MAX_SCENE_BYTES = 2**29
_BLOCK = 2**22
SCENE_ENDINGS = (".jsonl", ".jsonl.gz")
_LOOSE_ENDINGS = (".jsonl", *(f".jsonl{ending}" for ending in COMPRESSIONS))
ARCHIVE_ENDINGS = (".tar.gz", ".tgz", ".tar", ".tar.xz", ".tar.bz2")
# These may well hold scenes, in a form that is not read.
_DATA_KINDS = (".json", ".ndjson", ".parquet", ".arrow", ".zip", ".7z", ".tar")
_UNPACKING_ERRORS: tuple[Any, ...] = (
    tarfile.TarError,
    EOFError,
    OSError,
    isal_zlib.error,
    LZMAError,
)


class Raw(NamedTuple):
    """A scene file's bytes, and where they came from."""

    place: str
    content: bytes

    def parse(
        self,
        frames: int | None = None,
        fewest: int | None = None,
        notes: Counter[str] | None = None,
    ) -> Scene:
        """Read it as `parse_scene` does. Users' scenes need `notes`, to count unread keys in."""
        lines = split_lines(self.content, self.place)
        notes = Counter() if notes is None else notes
        return parse_scene(lines, self.place, notes, frames, fewest=fewest).scene


class _SmallReads:
    """tarfile reads a member's long name whole, however long its header says that it is."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self.seek = stream.seek
        self.tell = stream.tell

    def read(self, size: int) -> bytes:
        if not 0 <= size <= _BLOCK:
            raise tarfile.ReadError("a member's header is too long")
        return self._stream.read(size)


def scene_files(source: Path) -> list[Path]:
    endings = _LOOSE_ENDINGS + ARCHIVE_ENDINGS
    listed = list_files(source)
    files = [path for path in listed if path.name.lower().endswith(endings)]
    if not files:
        raise KilnlineError(f"{source} holds no {', '.join(endings)} file. Check the path.")
    others = [path for path in set(listed) - set(files) if file_kind(path) in _DATA_KINDS]
    require_little_unread(others, files, Wording("Convert them to .jsonl or .tar.gz"))
    return files


def require_little_unread(unread: list[Path], read: list[Path], fix: str) -> None:
    unread_bytes = sum(path.stat().st_size for path in unread)
    read_bytes = sum(path.stat().st_size for path in read)
    if unread_bytes > MOST_UNREAD * (unread_bytes + read_bytes):
        raise KilnlineError(
            f"{len(unread):,} file(s) would go unread, such as {min(unread)}. {fix}, or move them "
            "out of the folder."
        )


def read_file(path: Path, place: str) -> Iterator[Raw]:
    """Yield a loose scene, or an archive's scenes. Nothing is unpacked to disk."""
    where = place
    try:
        with open_unpacked(path, igzip.open) as stream:
            if not is_archive(path):
                yield Raw(place, _limited(stream, place))
                return
            with tarfile.open(fileobj=cast(Any, _SmallReads(stream)), mode="r:") as archive:
                while member := archive.next():
                    archive.members.clear()  # type: ignore[attr-defined]  # else it grows
                    where = f"{place}, member {member.name}"
                    if _is_scene(member):
                        yield Raw(where, _member_content(archive, member, where))
                    where = f"{place}, after member {member.name}"
                _require_end_marker(stream, archive.offset)
    except _UNPACKING_ERRORS as error:
        if getattr(error, "errno", None):  # the disk's fault, not the file's
            raise
        raise KilnlineError(
            f"{where}: the file is cut short or corrupt ({error}). Copy it again."
        ) from None


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(ARCHIVE_ENDINGS)


def _require_end_marker(stream: IO[bytes], offset: int) -> None:
    """Check that only zeros follow the last member, which ends at `offset`.

    tarfile takes a missing or damaged header for the end, and only reading to the last byte makes
    gzip verify its checksum.
    """
    stream.seek(max(offset, stream.tell()))
    padding = 0
    while block := stream.read(_BLOCK):
        padding += len(block)
        if block.strip(b"\0") or padding > MAX_SCENE_BYTES:
            raise tarfile.ReadError("a member's header is damaged")
    if not padding:
        raise tarfile.ReadError("the end marker is missing")


def _is_scene(member: tarfile.TarInfo) -> bool:
    name = PurePosixPath(member.name)
    return member.isfile() and name.name.lower().endswith(SCENE_ENDINGS) and not is_clutter(name)


def _member_content(archive: tarfile.TarFile, member: tarfile.TarInfo, place: str) -> bytes:
    stream = archive.extractfile(member)
    assert stream is not None  # only regular files get here
    if member.name.lower().endswith(".gz"):
        stream = igzip.open(stream, "rb")
    return _limited(stream, place)  # type: ignore[arg-type]


def _limited(stream: IO[bytes], place: str) -> bytes:
    blocks: list[bytes] = []
    while block := stream.read(_BLOCK):
        blocks.append(block)
        if len(blocks) * _BLOCK > MAX_SCENE_BYTES:
            raise KilnlineError(
                f"{place}: unpacks to more than the limit of {MAX_SCENE_BYTES >> 20} MiB. "
                "Split the scene."
            )
    return b"".join(blocks)


def read_hub_archive(dataset: HubDataset, name: str) -> Iterator[Raw]:
    for row in stream_rows(dataset, "train", data_files=name):
        place = f"hf://{dataset.name}/{name}, member {row.get('__key__')}.jsonl"
        content = row.get("jsonl")
        if not isinstance(content, bytes | str):
            raise KilnlineError(f"{place}: the row has no `jsonl` column. Check physics.source.")
        yield Raw(place, content.encode() if isinstance(content, str) else content)
