"""Small corpora in many forms, and the text stages without a project."""

import bz2
import csv
import gzip
import io
import json
import lzma
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pyarrow
import pyarrow.parquet

from kilnline.branches.text.data.corpus import read_documents
from kilnline.branches.text.data.settings import DataSettings
from kilnline.branches.text.sources.ingest import ingest
from kilnline.config.runtime import Runtime
from kilnline.config.schema import build
from kilnline.shards.cache import open_shards
from tests.tiny import sentences

DOCUMENTS = [f"{text}, «№{number}»" for number, text in enumerate(sentences(400))]
PARAGRAPHS = "\n\n".join(DOCUMENTS)
ROWS = [{"id": number, "text": text} for number, text in enumerate(DOCUMENTS)]
COMPRESSED = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda content: pyarrow.compress(content, "zstd", asbytes=True),
    "lz4": lambda content: pyarrow.compress(content, "lz4", asbytes=True),
}


def json_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def table(rows, **options):
    writer = csv.DictWriter(text := io.StringIO(), rows[0], **options)
    writer.writeheader(), writer.writerows(rows)
    return text.getvalue().encode()


def parquet(rows, **options):
    stream = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), stream, **options)
    return stream.getvalue().to_pybytes()


def arrow(rows, opener):
    stream, content = pyarrow.BufferOutputStream(), pyarrow.Table.from_pylist(rows)
    with opener(stream, content.schema) as writer:
        writer.write_table(content, 150)
    return stream.getvalue().to_pybytes()


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def ingested(source, **values):
    """Run ingest with these `text.data` values, into a folder below the current one."""
    folder = Path(tempfile.mkdtemp(dir=Path.cwd(), prefix=".corpus"))
    with open_shards(Runtime(workers=1, progress=False)) as shards:
        ingest(str(source), build(DataSettings, values, "text.data"), shards, folder)
    train, val = (list(read_documents(folder, split)) for split in ("train", "val"))
    notes = json.loads((folder / "dataset.json").read_text())["notes"]

    def noted(words):
        return sum(count for note, count in notes.items() if words in note)

    return SimpleNamespace(
        folder=folder, train=train, val=val, all=sorted(train + val), noted=noted
    )
