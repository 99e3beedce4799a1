"""The rows of a Parquet or Arrow file, with only the columns that the caller needs."""

import json
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any

from kilnline.core.errors import KilnlineError
from kilnline.core.text_files import (
    DataFile,
    Records,
    compression,
    damage_fix,
    file_kind,
    open_unpacked,
)

_ROWS_AT_ONCE = 256
_BUFFER_BYTES = 2**20
_ARROW_FILE_MARK = b"ARROW1"  # Arrow's other form, the stream, has none
_JSON_TYPE = "extension<arrow.json>"

ChooseColumns = Callable[[Any], list[str]]  # from a pyarrow schema


def readable_columns(schema: Any) -> list[str]:
    """Name all columns but those of audio, images and times, which are costly or hold no text."""
    return [field.name for field in schema if not _is_media_or_time(field.type)]


def columnar_records(
    file: DataFile,
    name: str,
    choose: ChooseColumns = readable_columns,
    row_groups: slice = slice(None),
    unread: Counter[str] | None = None,
) -> Records:
    """Yield each row as a dict of the chosen columns. Of Parquet, no other column is even fetched.

    `unread` counts the values of each other column that holds text, by the file's own statistics.
    """
    import pyarrow

    is_parquet = file_kind(file) == ".parquet"
    unread = Counter() if unread is None else unread
    with _open_seekable(file) as stream:
        try:
            if is_parquet:
                yield from _parquet_records(stream, choose, row_groups, unread)
            else:
                yield from _arrow_records(stream, choose, unread)
        except (pyarrow.ArrowException, OSError, ValueError) as error:
            kind = "Parquet" if is_parquet else "Arrow"
            raise KilnlineError(
                f"{name}: not readable as {kind} ({error}). {damage_fix(name)}"
            ) from None


@contextmanager
def _open_seekable(file: DataFile) -> Iterator[IO[bytes]]:
    """Both formats are read from their end, so a compressed file is unpacked to disk first."""
    if compression(file) is None:
        # Reading ahead in Parquet would fetch the columns that are not needed.
        buffering = 0 if file_kind(file) == ".parquet" else -1
        with file.open("rb", buffering=buffering) as stream:
            yield stream
        return
    with open_unpacked(file) as packed, tempfile.TemporaryFile() as unpacked:
        shutil.copyfileobj(packed, unpacked)
        unpacked.seek(0)
        yield unpacked


def _parquet_records(
    stream: IO[bytes], choose: ChooseColumns, row_groups: slice, unread: Counter[str]
) -> Records:
    import pyarrow.parquet

    file = pyarrow.parquet.ParquetFile(stream, pre_buffer=False, buffer_size=_BUFFER_BYTES)
    columns = choose(file.schema_arrow)
    others = _other_text_columns(file.schema_arrow, columns)
    groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
    first_row = 1 + sum(group.num_rows for group in groups[: row_groups.start or 0])
    for index in range(len(groups))[row_groups]:
        unread.update({name: _count_values(groups[index], name) for name in others})
        for batch in file.iter_batches(_ROWS_AT_ONCE, [index], columns, use_threads=False):
            yield from enumerate(_python_rows(batch), first_row)
            first_row += len(batch)


def _count_values(row_group: Any, name: str) -> int:
    """Count a column's rows that are not null. Without statistics, all of them count."""
    for index in range(row_group.num_columns):
        column = row_group.column(index)
        if column.path_in_schema == name and column.is_stats_set:
            return row_group.num_rows - (column.statistics.null_count or 0)
    return row_group.num_rows


def _arrow_records(stream: IO[bytes], choose: ChooseColumns, unread: Counter[str]) -> Records:
    import pyarrow

    mark = stream.read(len(_ARROW_FILE_MARK))
    stream.seek(0)
    if mark == _ARROW_FILE_MARK:
        reader = pyarrow.ipc.open_file(stream)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        reader = pyarrow.ipc.open_stream(stream)
        batches = reader
    columns = choose(reader.schema)
    others = _other_text_columns(reader.schema, columns)
    first_row = 1
    for batch in batches:
        unread.update({name: len(batch) - batch[name].null_count for name in others})
        for start in range(0, len(batch), _ROWS_AT_ONCE):
            rows = _python_rows(batch.slice(start, _ROWS_AT_ONCE).select(columns))
            yield from enumerate(rows, first_row + start)
        first_row += len(batch)


def _python_rows(batch: Any) -> list[dict[str, Any]]:
    rows = batch.to_pylist()
    for field in batch.schema:
        if _JSON_TYPE in str(field.type):
            for row in rows:
                row[field.name] = _with_json_parsed(row[field.name], field.type)
    return rows


def _with_json_parsed(value: Any, arrow_type: Any) -> Any:
    """`datasets` stores values whose shape varies, such as messages with tool calls, as JSON."""
    if isinstance(value, list) and hasattr(arrow_type, "value_type"):
        return [_with_json_parsed(item, arrow_type.value_type) for item in value]
    if isinstance(value, dict):
        return {key: _with_json_parsed(item, arrow_type[key].type) for key, item in value.items()}
    if isinstance(value, str) and str(arrow_type) == _JSON_TYPE:
        return json.loads(value)
    return value


def _other_text_columns(schema: Any, chosen: list[str]) -> list[str]:
    return [field.name for field in schema if field.name not in chosen and _holds_text(field.type)]


def _holds_text(arrow_type: Any) -> bool:
    import pyarrow

    if _is_media_or_time(arrow_type):
        return False
    if pyarrow.types.is_struct(arrow_type):
        return any(_holds_text(field.type) for field in arrow_type)
    if hasattr(arrow_type, "value_type"):  # any kind of list, or a dictionary
        return _holds_text(arrow_type.value_type)
    return arrow_type in (pyarrow.string(), pyarrow.large_string(), pyarrow.string_view())


def _is_media_or_time(arrow_type: Any) -> bool:
    """`datasets` stores audio, images and video as a struct of `bytes` and `path`."""
    import pyarrow

    if pyarrow.types.is_struct(arrow_type):
        return {field.name for field in arrow_type} == {"bytes", "path"}
    if hasattr(arrow_type, "value_type"):
        return _is_media_or_time(arrow_type.value_type)
    return pyarrow.types.is_temporal(arrow_type)
