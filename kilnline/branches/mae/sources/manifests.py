"""Tables that list images with their dates, sites and masks."""

import csv
import unicodedata
from collections.abc import Iterator
from datetime import date
from pathlib import Path
from typing import NamedTuple

from kilnline.branches.mae.sources.dates import read_dates
from kilnline.branches.mae.sources.urls import RasterFile, Url, is_url, parse_url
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
    mask: RasterFile | None
    names_masks: bool  # whether the table has that column


def manifest_in(source: Path) -> Path | None:
    """Return the one table at the top of a folder, if it has one."""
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


def read_manifest(manifest: Path, source: Path) -> dict[RasterFile, Row]:
    """Return the rows by image. A relative path starts at `source`, or else beside the manifest."""
    rows = dict(_rows(manifest))
    for place, row in rows.items():
        for column in ("path", "date", "site"):
            if row.get(column) == "":
                raise KilnlineError(
                    f"{place}: the {column} is empty. Fill it in, or remove the row."
                )
    days = read_dates({place: row["date"] for place, row in rows.items()})

    folders = (source, manifest.parent)
    by_image: dict[RasterFile, Row] = {}
    names = set()  # a URL's name leaves out its signature
    for (place, row), day in zip(rows.items(), days, strict=True):
        file = _locate(row["path"], folders, place)
        if str(file) in names:
            raise KilnlineError(f"{place}: {file} is listed twice. Remove one row.")
        names.add(str(file))
        mask = _locate(row["mask"], folders, place) if row.get("mask") else None
        by_image[file] = Row(day, row.get("site"), mask, "mask" in row)
    return by_image


def listed_paths(manifest: Path) -> list[str]:
    """Return the images and masks on disk as the table gives them, whether or not they exist."""
    cells = [cell for _, cell in _file_cells(manifest)]
    return [cell.replace("\\", "/") for cell in cells if not is_url(cell) and "\0" not in cell]


def listed_urls(manifest: Path) -> list[Url]:
    return [parse_url(cell, place) for place, cell in _file_cells(manifest) if is_url(cell)]


def unsigned_rows(manifest: Path) -> list[dict[str, str]]:
    """Return the cells that are read, with each URL as its address alone."""
    return [
        {
            column: str(parse_url(cell, place)) if is_url(cell) else cell
            for column, cell in row.items()
        }
        for place, row in _rows(manifest)
    ]


def _file_cells(manifest: Path) -> Iterator[tuple[str, str]]:
    for place, row in _rows(manifest):
        for column in ("path", "mask"):
            if row.get(column):
                yield place, row[column]


def _locate(cell: str, folders: tuple[Path, ...], place: str) -> RasterFile:
    if is_url(cell):
        return parse_url(cell, place)
    # The table may come from Windows, and macOS stores accents in another Unicode form.
    name = cell.replace("\\", "/")
    forms = (name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name))
    for folder in folders:
        for form in forms:
            if "\0" not in form and (folder / form).is_file():
                return folder / form
    raise KilnlineError(f"{place}: {cell!r} is no file. Give its path from {folders[0]}.")


def _rows(manifest: Path) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield each row's place and its known columns, past titles, comments and blank rows."""
    lines = read_lines(manifest)
    number, delimiter, header, _ = _header(manifest, lines)
    reader = csv.reader((f"{line}\n" for _, line in lines), delimiter=delimiter)
    try:
        for cells in reader:
            place = f"{manifest}, line {number + reader.line_num}"
            cells = [cell.strip() for cell in cells]
            repeats_header = [_column_name(cell) for cell in cells] == header
            if not any(cells) or cells[0].startswith("#") or repeats_header:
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
    found = find_header(lines, _column_name, ("path", "date"))
    if found is None:
        raise KilnlineError(
            f"{manifest}: no line names the columns path and date. Add that header, or move the "
            "file away to take dates from the images' names."
        )
    twice = [name for name in found.columns if name and found.columns.count(name) > 1]
    if twice:
        raise KilnlineError(
            f"{manifest}, line {found.line}: two columns give the {twice[0]}. Keep one."
        )
    return found


def _column_name(cell: str) -> str:
    """Return our name for a column, or nothing for one that we do not read."""
    return _COLUMNS.get("".join(filter(str.isalnum, cell.lower())), "")
