"""Which of a source's files are read. A file that is left out is counted, or stops the stage."""

import glob
import json
import re
from collections import Counter
from contextlib import closing
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from kilnline.branches.text.data.settings import DataSettings
from kilnline.branches.text.sources.documents import KINDS, TABLES, Extent, read_extent
from kilnline.core.errors import KilnlineError, Wording
from kilnline.core.files import list_files
from kilnline.core.hub import Unreachable
from kilnline.core.locations import local_path
from kilnline.core.splits import MOST_UNREAD
from kilnline.core.text_files import COMPRESSIONS, Corrupt, file_kind

# What a download holds beside its data.
_NO_CONTENT = re.compile(
    r"^(readme|licen[cs]e|copying)(\.md)?$|(^|/)(dataset_(infos?|dict)|config|state)\.json$"
    r"|(^|/)(md5|sha\d+)sums$|\.(dvc|lock|metadata|md5|sha\d+)$",
    re.IGNORECASE,
)
_MEDIA = (
    ".wav",
    ".flac",
    ".mp3",
    ".ogg",
    ".opus",
    ".jpg",
    ".jpeg",
    ".png",
    ".gif",
    ".webp",
    ".mp4",
)
_ARCHIVES = (".zip", ".tar", ".tgz", ".7z")
_LFS_POINTER = b"version https://git-lfs."
_LFS_POINTER_BYTES = 200  # at most
_MOST_NAMED = 10


def source_files(
    location: str, key: str, settings: DataSettings, notes: Counter[str], but: list[Extent]
) -> list[Extent]:
    """Return the files to read at a path on disk, which the param `key` gave, except for `but`."""
    source = local_path(location)
    assert source is not None
    if source.is_dir():
        taken = {extent.path.resolve() for extent in but if isinstance(extent.path, Path)}
        found = {}
        for path in list_files(source):
            relative = path.relative_to(source).as_posix()
            if not taken or path.resolve() not in taken:
                found[relative] = Extent(path, str(PurePosixPath(location, relative)))
        files = readable_files(found, f"{key}: {location}", settings, notes)
    else:
        files = [Extent(source, location)]
        if file_kind(source) not in (*KINDS, "", *settings.read_as_text):
            raise _unread_error(key, files, settings, in_folder=False)
    for extent in files:
        _require_content(extent)
    return files


def readable_files(
    found: dict[str, Extent], place: str, settings: DataSettings, notes: Counter[str]
) -> list[Extent]:
    """Choose among the files of a folder or a Hub data set, which are given by their paths in it.

    If more than a small share of their bytes cannot be read, the real content is among those.
    """
    files = []
    for relative, extent in found.items():
        if _NO_CONTENT.search(relative) or _is_excluded(relative, settings.exclude):
            notes["files that are excluded, or only describe the data"] += 1
        elif file_kind(extent.path) in _MEDIA:
            notes["files of audio, images or video, not read"] += 1
        else:
            files.append(extent)
    bytes_by_kind = Counter[str]()
    for extent in files:
        bytes_by_kind[file_kind(extent.path)] += size_of(extent)
    small_share = MOST_UNREAD * bytes_by_kind.total()
    readable = []
    unread = []
    for extent in files:
        is_minor = bytes_by_kind[file_kind(extent.path)] <= small_share
        if _is_readable(extent, settings, is_minor):
            readable.append(extent)
        else:
            unread.append(extent)
    unread.sort(key=lambda extent: (-size_of(extent), extent.name))
    if not readable or sum(map(size_of, unread)) > small_share:
        raise _unread_error(place, unread, settings, in_folder=True)
    if unread:
        notes[f"small files of other kinds, not read (such as {unread[0].name})"] += len(unread)
    return readable


def size_of(extent: Extent) -> int:
    """Return the bytes of the whole file."""
    return extent.path.stat().st_size


def _require_content(extent: Extent) -> None:
    if size_of(extent) >= _LFS_POINTER_BYTES:
        return
    with extent.path.open("rb") as file:
        content = file.read()
    if content.startswith(_LFS_POINTER):
        raise KilnlineError(f"{extent.name} only points to its content. Run `git lfs pull` there.")


def _is_excluded(relative: str, patterns: tuple[str, ...]) -> bool:
    """Whether a pattern matches the file's name, its path, or a folder above it."""
    path = PurePosixPath(relative.lower())
    names = [path.name, str(path), *map(str, path.parents[:-1])]
    return any(
        fnmatchcase(name, pattern.lower().rstrip("/")) for pattern in patterns for name in names
    )


def _is_readable(extent: Extent, settings: DataSettings, is_minor: bool) -> bool:
    kind = file_kind(extent.path)
    if is_minor and kind in (".json", *TABLES):  # beside a corpus, these mostly hold statistics
        return _starts_with_a_document(extent, settings)
    return kind in KINDS or kind in settings.read_as_text


def _starts_with_a_document(extent: Extent, settings: DataSettings) -> bool:
    try:
        with closing(read_extent(extent, settings, Counter())) as records:  # type: ignore[type-var]
            _, first = next(records, (0, None))
    except Unreachable:
        raise
    except KilnlineError:
        return False
    return not isinstance(first, Corrupt)


def _unread_error(
    place: str, files: list[Extent], settings: DataSettings, *, in_folder: bool
) -> KilnlineError:
    formats = f"It reads {', '.join(KINDS)}, also as {', '.join(COMPRESSIONS)}."
    if not files:
        return KilnlineError(f"{place} holds no file to read. {formats} Check the path.")
    kinds = list(dict.fromkeys(file_kind(extent.path) for extent in files))[:_MOST_NAMED]
    endings = json.dumps([*settings.read_as_text, *kinds])
    fixes = [
        Wording("Convert it"),
        Wording(f"set text.data.read_as_text to {endings} if that is plain text"),
    ]
    if set(kinds) & set(_ARCHIVES):
        fixes.append(Wording("unpack the archive"))
    if in_folder:
        by_ending = [f"*{kind}*" for kind in kinds if kind]
        by_name = [glob.escape(extent.path.name) for extent in files if not file_kind(extent.path)]
        patterns = json.dumps([*settings.exclude, *by_ending, *by_name[:_MOST_NAMED]])
        fixes.append(Wording(f"set text.data.exclude to {patterns} to leave it out"))
    others = f" and {len(files) - 1:,} more" if len(files) > 1 else ""
    return KilnlineError(
        f"{place}: {files[0].name}{others} would go unread. {formats} {', or '.join(fixes)}."
    )
