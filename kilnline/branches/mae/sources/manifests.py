"""Tables that list images with their dates, sites and masks."""

import csv
import unicodedata
from collections.abc import Iterator
from datetime import date
from pathlib import Path
from typing import NamedTuple

from kilnline.branches.mae.sources.dates import read_dates
from kilnline.core.errors import KilnlineError
from kilnline.core.files import list_files
from kilnline.core.table_files import TableHeader, find_header
from kilnline.core.text_files import read_lines

MANIFEST_SUFFIXES = (".csv", ".tsv")
_COLUMNS = {
    **dict.fromkeys(("path", "file", "filename", "image"), "path"),
    **dict.fromkeys(("mask", "cloudmask", "maskpath"), "mask"),
    "date": "date",
    "site": "site",
}


class Row(NamedTuple):
    day: date
    site: str | None
    mask: Path | None
    names_masks: bool  # whether the table has that column


def manifest_in(source: Path) -> Path | None:
    tables = [
        file
        for file in list_files(source)
        if file.parent == source and file.suffix.lower() in MANIFEST_SUFFIXES
    ]
    if len(tables) > 1:
        raise KilnlineError(
            f"{source} holds {len(tables)} tables. Name the manifest: in mae.data.manifest, or "
            "on a command line in place of the folder."
        )
    return tables[0] if tables else None


def read_manifest(manifest: Path, source: Path) -> dict[Path, Row]:
    rows = dict(_rows(manifest))
    for place, row in rows.items():
        if empty := [name for name in ("path", "date", "site") if row.get(name) == ""]:
            raise KilnlineError(f"{place}: the {empty[0]} is empty. Fill it in, or remove the row.")
    days = read_dates({place: row["date"] for place, row in rows.items()})
    listed: dict[Path, Row] = {}
    for (place, row), day in zip(rows.items(), days, strict=True):
        file = _existing(row["path"], manifest, source, place)
        if file in listed:
            raise KilnlineError(f"{place}: {row['path']} is listed twice. Remove one row.")
        mask = _existing(row["mask"], manifest, source, place) if row.get("mask") else None
        listed[file] = Row(day, row.get("site"), mask, "mask" in row)
    return listed


def listed_names(manifest: Path) -> list[str]:
    """The images and masks as the table spells them, whether or not they are there."""
    cells = (row.get(column) for _, row in _rows(manifest) for column in ("path", "mask"))
    return [cell.replace("\\", "/") for cell in cells if cell and "\0" not in cell]


def _existing(name: str, manifest: Path, source: Path, place: str) -> Path:
    spelt = name.replace("\\", "/")
    for folder in (source, manifest.parent):
        for text in (spelt, *(unicodedata.normalize(form, spelt) for form in ("NFC", "NFD"))):
            if "\0" not in text and (folder / text).is_file():
                return folder / text
    raise KilnlineError(f"{place}: {name!r} is no file. Give its path from {source}.")


def _rows(manifest: Path) -> Iterator[tuple[str, dict[str, str]]]:
    """Each row's place and its known columns. Titles above the header and blank rows are passed."""
    lines = read_lines(manifest)
    number, delimiter, header, _ = _header(manifest, lines)
    reader = csv.reader((f"{line}\n" for _, line in lines), delimiter=delimiter)
    try:
        for cells in reader:
            place = f"{manifest}, line {number + reader.line_num}"
            cells = [cell.strip() for cell in cells]
            if not any(cells) or cells[0].startswith("#") or [*map(_name, cells)] == header:
                continue
            if any(cells[len(header) :]):
                raise KilnlineError(
                    f"{place}: {len(cells)} cells under {len(header)} columns. Put quotes around "
                    f"a cell that holds {delimiter!r}."
                )
            padded = [cell.strip('"') for cell in cells] + [""] * len(header)
            yield place, {name: cell for name, cell in zip(header, padded, strict=False) if name}
    except csv.Error as error:
        raise KilnlineError(
            f"{manifest}, line {number + reader.line_num}: {error}. Check the quotes."
        ) from None


def _header(manifest: Path, lines: Iterator[tuple[int, str]]) -> TableHeader:
    found = find_header(lines, _name, ("path", "date"))
    if found is None:
        raise KilnlineError(
            f"{manifest}: no line names the columns path and date. Add that header, or move the "
            "file away to take dates from the images' names."
        )
    if twice := [name for name in found.columns if name and found.columns.count(name) > 1]:
        raise KilnlineError(
            f"{manifest}, line {found.line}: two columns give the {twice[0]}. Keep one."
        )
    return found


def _name(cell: str) -> str:
    """Our name for a column, or nothing for one that we do not read."""
    return _COLUMNS.get("".join(filter(str.isalnum, cell.lower())), "")
