"""The rows of a JSON, CSV, TSV, Parquet or Arrow file, or of a Hub data set's split."""

from collections.abc import Iterator, Sequence
from typing import IO, Any

from kilnline.core.columnar_files import columnar_records
from kilnline.core.errors import KilnlineError
from kilnline.core.hub_datasets import find_split, stream_rows
from kilnline.core.json_files import json_records
from kilnline.core.locations import HubDataset
from kilnline.core.table_files import column_name, find_header, table_records
from kilnline.core.text_files import (
    DataFile,
    Records,
    as_text,
    file_kind,
    naming_damage,
    numbered_lines,
    open_unpacked,
)

JSON = (".jsonl", ".ndjson", ".json")
TABLES = (".csv", ".tsv")
COLUMNAR = (".parquet", ".arrow", ".feather")
ROW_KINDS = (*JSON, *TABLES, *COLUMNAR)

Rows = Iterator[tuple[str, Any]]  # each row or `Corrupt`, after its place for a message


def file_rows(file: DataFile, name: str, needed: Sequence[str]) -> Rows:
    """A table's header is the first line that names the `needed` columns, in any case."""
    kind = file_kind(file)
    if kind not in ROW_KINDS:
        raise KilnlineError(f"{name} is no .jsonl or .csv file, nor Parquet or Arrow. Give one.")
    with naming_damage(name):
        if kind in COLUMNAR:
            for number, row in columnar_records(file, name):
                yield f"{name}, row {number}", row
            return
        with open_unpacked(file) as stream:
            text = as_text(stream)
            records = json_records(text, name) if kind in JSON else _table(text, name, needed, kind)
            for number, row in records:
                yield f"{name}, line {number}", row


def hub_rows(
    dataset: HubDataset,
    split: str,
    config: str | None,
    keys: tuple[str, str],
    needed: Sequence[str],
) -> Rows:
    """`dataset` is pinned, and `keys` are the params that name the configuration and the split."""
    found = find_split(dataset, split, config, keys)
    if not found.is_plain_files:
        for number, row in enumerate(stream_rows(dataset, split, name=config), 1):
            yield f"hf://{dataset.name}, row {number}", row
        return
    files = list(found.files().values())
    with_rows = [file for file in files if file_kind(file) in ROW_KINDS]
    for file in with_rows or files:  # without any, the first file gets the error
        yield from file_rows(file, file.place, needed)


def _table(text: IO[str], name: str, needed: Sequence[str], kind: str) -> Records:
    lines = numbered_lines(text, name)
    header = find_header(lines, column_name, needed, "\t" if kind == ".tsv" else ",")
    if header is None or any(header.columns.count(column) > 1 for column in needed):
        columns = " and ".join(needed)
        raise KilnlineError(
            f"{name}: no line names the columns {columns} once each. Add such a header."
        )
    return table_records(lines, header)
