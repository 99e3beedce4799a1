"""Which files of a source are read, for which split, and in which pieces."""

import codecs
import glob
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from kilnline.branches.text.data.settings import DataSettings
from kilnline.branches.text.sources.documents import JSON, KINDS, PLAIN, TABLES, Extent, read_extent
from kilnline.core.errors import KilnlineError
from kilnline.core.files import list_files
from kilnline.core.locations import local_path
from kilnline.core.splits import MOST_UNREAD, named_split
from kilnline.core.text_files import (
    COMPRESSIONS,
    Corrupt,
    compression,
    file_kind,
    is_json_lines,
    marked_encoding,
)
from kilnline.shards.cache import stable_batches

PIECE_BYTES = 2**24
# What a download holds beside its data.
_NO_CONTENT = re.compile(
    r"^(readme|licen[cs]e|copying)(\.md)?$|(^|/)(dataset_(infos?|dict)|config|state)\.json$"
    r"|(^|/)(md5|sha\d+)sums$|\.(dvc|lock|metadata|md5|sha\d+)$",
    re.IGNORECASE,
)
_LFS_POINTER = b"version https://git-lfs."
_SMALL_BYTES, _MANY_FILES = 2**16, 256
_BREAKS = {"line": rb"\n", "paragraph": rb"\n[ \t\r]*\n"}


def source_files(
    location: str, key: str, settings: DataSettings, notes: Counter[str], but: list[Extent]
) -> list[Extent]:
    """The files to read. A folder whose real content is not among them is an error."""
    source = local_path(location)
    assert source is not None
    if not source.is_dir():
        if file_kind(source) not in (*KINDS, "", *settings.read_as_text):
            raise _unread(key, [Extent(source, location)], settings, in_folder=False)
        return _downloaded([Extent(source, location)])
    taken, files = {extent.path.resolve() for extent in but}, []
    for path in list_files(source):
        relative = path.relative_to(source).as_posix()
        if _NO_CONTENT.search(relative) or _is_excluded(relative, settings.exclude):
            notes["files that are excluded, or only describe the data"] += 1
        elif not taken or path.resolve() not in taken:
            files.append(Extent(path, str(PurePosixPath(location, relative))))
    sizes = Counter[str]()
    for extent in files:
        sizes[file_kind(extent.path)] += extent.path.stat().st_size
    most = MOST_UNREAD * sizes.total()
    unread = {
        one for one in files if not _is_readable(one, settings, sizes[file_kind(one.path)] <= most)
    }
    by_size = sorted(unread, key=lambda one: (-one.path.stat().st_size, one.name))
    if len(unread) == len(files) or sum(one.path.stat().st_size for one in unread) > most:
        raise _unread(f"{key}: {location}", by_size, settings, in_folder=True)
    if unread:
        notes[f"small files of other kinds, not read (such as {by_size[0].name})"] += len(unread)
    return _downloaded([extent for extent in files if extent not in unread])


def split_of(extent: Extent, location: str) -> str:
    return named_split(PurePosixPath(extent.name).relative_to(location).parts) or "train"


def pieces(files: list[Extent], settings: DataSettings) -> Iterator[list[Extent]]:
    """A shard's worth each: a file, a part of a large one, or many small ones."""
    is_small = {one: one.path.stat().st_size < _SMALL_BYTES for one in files}
    if sum(is_small.values()) < _MANY_FILES:
        is_small = dict.fromkeys(files, False)
    for small, group in itertools.groupby(files, is_small.__getitem__):
        if small:
            yield from stable_batches(group, lambda one: one.name, _MANY_FILES // 2)
        else:
            yield from ([part] for extent in group for part in _parts(extent, settings))


def piece_bytes(piece: list[Extent]) -> int:
    """About, for a part of a Parquet file."""
    return sum(one.path.stat().st_size if one.end is None else PIECE_BYTES for one in piece)


def _downloaded(files: list[Extent]) -> list[Extent]:
    for one in files:
        if one.path.stat().st_size < 200 and one.path.read_bytes().startswith(_LFS_POINTER):
            raise KilnlineError(f"{one.name} only points to its content. Run `git lfs pull` there.")
    return files


def _is_excluded(relative: str, patterns: tuple[str, ...]) -> bool:
    path = PurePosixPath(relative)
    names = (path.name, relative, *map(str, path.parents))
    return any(
        fnmatchcase(name.lower(), one.lower().rstrip("/"))
        for one in patterns
        for name in names
        if name != "."
    )


def _is_readable(extent: Extent, settings: DataSettings, is_minor: bool) -> bool:
    kind = file_kind(extent.path)
    if kind in (".json", *TABLES) and is_minor:  # beside a corpus, these mostly hold statistics
        with suppress(KilnlineError), closing(read_extent(extent, settings)) as texts:  # type: ignore[type-var]
            return not isinstance(next(texts, (0, None))[1], Corrupt)
        return False
    return kind in KINDS or kind in settings.read_as_text


def _unread(
    place: str, files: list[Extent], settings: DataSettings, *, in_folder: bool
) -> KilnlineError:
    read = f"It reads {', '.join(KINDS)}, also as {', '.join(COMPRESSIONS)}."
    if not files:
        return KilnlineError(f"{place} holds no file to read. {read} Check the path.")
    kinds = list(dict.fromkeys(file_kind(one.path) for one in files))[:10]
    others = f" and {len(files) - 1:,} more" if len(files) > 1 else ""
    endings = json.dumps([*settings.read_as_text, *kinds])
    fixes = [f"set text.data.read_as_text to {endings} if that is plain text"]
    fixes += ["unpack the archive"] * bool({".zip", ".tar", ".tgz", ".7z"} & set(kinds))
    if in_folder:
        bare = [glob.escape(one.path.name) for one in files if not file_kind(one.path)][:10]
        names = json.dumps([*settings.exclude, *(f"*{kind}*" for kind in kinds if kind), *bare])
        fixes.append(f"set text.data.exclude to {names} to leave it out")
    unread = f"{place}: {files[0].name}{others} would go unread"
    return KilnlineError(f"{unread}. {read} Convert it, or {', or '.join(fixes)}.")


def _parts(extent: Extent, settings: DataSettings) -> Iterator[Extent]:
    """A compressed file, an array or a table can only be read from its start."""
    size, kind, starts = extent.path.stat().st_size, file_kind(extent.path), [0]
    if size > 2 * PIECE_BYTES and not compression(extent.path):
        if kind == ".parquet":
            starts, size = _row_groups(extent.path)
        elif kind in (*JSON, *PLAIN) or kind not in KINDS:
            starts = _byte_offsets(extent.path, size, kind in JSON, settings)
    if len(starts) == 1:
        yield extent
    else:
        yield from (extent._replace(start=a, end=b) for a, b in itertools.pairwise([*starts, size]))


def _row_groups(path: Path) -> tuple[list[int], int]:
    import pyarrow.parquet

    try:
        metadata = pyarrow.parquet.read_metadata(path)
    except (pyarrow.ArrowException, OSError):  # reading it says what is wrong
        return [0], 0
    starts, filled = [0], 0
    for at in range(metadata.num_row_groups):
        if filled >= PIECE_BYTES:
            starts.append(at)
            filled = 0
        filled += metadata.row_group(at).total_byte_size
    return starts, metadata.num_row_groups


def _byte_offsets(path: Path, size: int, is_json: bool, settings: DataSettings) -> list[int]:
    """The first break between documents after each multiple of PIECE_BYTES."""
    ending = (
        re.escape(settings.separator.encode())
        if settings.separator
        else _BREAKS.get(settings.document)
    )
    starts = [0]
    with path.open("rb") as file:
        start = file.read(2**20)
        is_utf8 = codecs.lookup(settings.encoding or marked_encoding(start)).name.startswith(
            "utf-8"
        )
        if is_json:
            ending = rb"\n(?=[{\"])" if is_json_lines(start.decode(errors="replace")) else None
        for offset in range(PIECE_BYTES, size - PIECE_BYTES // 2, PIECE_BYTES) if is_utf8 else ():
            file.seek(offset)
            if ending and (found := re.search(ending, file.read(PIECE_BYTES // 16))):
                starts.append(offset + found.end())
    return starts
