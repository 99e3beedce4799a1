"""Atomic outputs, folder listings and content hashes."""

import csv
import hashlib
import io
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import Any

from kilnline.core.errors import RESTORE, KilnlineError


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield a scratch folder that replaces `path` only if the block succeeds."""
    # Fixed names, so that the next run clears what a killed one left.
    scratch = path.with_name(f".{path.name}.partial")
    replaced = path.with_name(f".{path.name}.old.partial")
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(parents=True)
    try:
        yield scratch
        shutil.rmtree(replaced, ignore_errors=True)
        if path.exists():
            path.rename(replaced)
        scratch.rename(path)
        shutil.rmtree(replaced, ignore_errors=True)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as scratch:
        scratch.write_bytes(text.encode())


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        raise KilnlineError(
            f"{path} is missing. Check the path, or make it with `dvc repro` or `dvc pull`."
        ) from None
    except (ValueError, RecursionError) as error:
        raise KilnlineError(f"{path} is damaged ({error}). {RESTORE}") from None


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    write_text(path, csv_text(columns, rows))


def csv_text(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for row in (columns, *rows):
        writer.writerow(_as_plain_cell(cell) for cell in row)
    return text.getvalue()


def _as_plain_cell(cell: object) -> object:
    """Keep a spreadsheet from reading text as a formula."""
    is_formula = isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{cell}" if is_formula else cell


def is_clutter(relative: PurePath) -> bool:
    """Whether a file manager, an editor or Python made this entry rather than the user."""
    return any(
        (part.startswith(".") and part != "..") or part in ("__MACOSX", "__pycache__", "Thumbs.db")
        for part in relative.parts
    )


def list_files(path: Path) -> list[Path]:
    """Return a file itself, or the files below a folder in a fixed order, without clutter."""
    return sorted(walk_files(path))


def walk_files(path: Path) -> Iterator[Path]:
    if not os.path.isdir(path):
        if os.path.exists(path):
            yield path
        return
    for folder, subfolders, names in os.walk(path, followlinks=True, onerror=_raise):
        subfolders[:] = [name for name in subfolders if not is_clutter(PurePath(name))]
        for name in subfolders:
            if Path(folder).resolve().is_relative_to(Path(folder, name).resolve()):
                raise KilnlineError(f"{Path(folder, name)} links to a folder above it. Remove it.")
        yield from (Path(folder, name) for name in names if not is_clutter(PurePath(name)))


def _raise(error: OSError) -> None:
    """Fail on a folder that may not be read, which `os.walk` would silently pass over."""
    if Path(error.filename).name != "lost+found":
        raise error


def content_hash(path: Path) -> str:
    """Return the SHA-256 of a file, or of the names and contents of a folder's files."""
    if not path.is_dir():
        with path.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    return hash_of_listing(path, ((file, content_hash(file)) for file in list_files(path)))


def hash_of_listing(folder: Path, hashes: Iterable[tuple[Path, str]]) -> str:
    listing = [(file.relative_to(folder).as_posix(), digest) for file, digest in hashes]
    return hashlib.sha256(json.dumps(listing).encode()).hexdigest()
