"""Any corpus gives the right documents, on the right side, or an error whose advice works."""

import csv
import email.utils
import gzip
import itertools
import json
import random
import re
import sys
import time
from collections import Counter
from types import SimpleNamespace

import pyarrow
import pytest
from huggingface_hub import HfApi

from kilnline.branches.text.data.corpus import read_documents
from kilnline.branches.text.data.settings import DataSettings
from kilnline.branches.text.sources import documents, listing, parts, pieces, plain_text, selection
from kilnline.core import retries
from kilnline.core.errors import KilnlineError
from kilnline.core.hub import ask_hub
from kilnline.core.table_files import TableHeader, table_records
from kilnline.core.yaml_files import parse_yaml
from tests.corpora import (
    COMPRESSED,
    DOCUMENTS,
    PARAGRAPHS,
    ROWS,
    arrow,
    ingested,
    json_lines,
    parquet,
    table,
    write_files,
)
from tests.hub_server import COMMIT, NAME, serve_dataset
from tests.project import SHARED, Project, needs_shared

EXPECTED = sorted(DOCUMENTS)
LINES = json_lines(ROWS)
NESTED = [{"doc": {"text": text}} for text in DOCUMENTS]
FILES = {
    "plain.txt": PARAGRAPHS,
    "windows é.TXT": PARAGRAPHS.replace("\n", "\r\n").encode("utf-8-sig"),
    "wide.txt": PARAGRAPHS.encode("utf-16"),
    "a.md": f"\n \n{PARAGRAPHS}\n\t\n",
    "wiki.train.raw": PARAGRAPHS,
    "unpacked.txt.gz": PARAGRAPHS,
    "a.jsonl": LINES,
    "a.ndjson": LINES,
    "lines.json": LINES,
    "joined.jsonl": b"".join(b"\xef\xbb\xbf" + json_lines(part) for part in (ROWS[:9], ROWS[9:])),
    "strings.jsonl": json_lines(DOCUMENTS),
    "array.json": json.dumps(ROWS, indent=1),
    "array.jsonl": json.dumps(ROWS),
    "spread.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "a.csv": table(ROWS),
    "titled.csv": b"Our texts\n\n" + table(ROWS, delimiter=";").replace(b"text", b"Text", 1),
    "a.tsv": table(ROWS, delimiter="\t"),
    "a.parquet": parquet(ROWS),
    "bytes.parquet": parquet([{"text": text.encode()} for text in DOCUMENTS]),
    "stream.arrow": arrow(ROWS, pyarrow.ipc.new_stream),
    "file.arrow": arrow(ROWS, pyarrow.ipc.new_file),
    "a.parquet.zst": COMPRESSED["zst"](parquet(ROWS)),
    **{f"a.jsonl.{ending}": pack(LINES) for ending, pack in COMPRESSED.items()},
}
BROKEN = {
    "cut.txt.gz": (gzip.compress(PARAGRAPHS.encode())[:-30], "cut short or corrupt"),
    **{f"cut.jsonl.{end}": (pack(LINES)[:-30], "cut short") for end, pack in COMPRESSED.items()},
    "bad.jsonl": (b'{"text": "a"}\n{"text": ', "line 2: not JSON"),
    "cut.json": (json.dumps(ROWS, indent=0)[:99], r"line \d+: not JSON"),
    "open.json": (json.dumps(ROWS)[:-1], "line 1: not JSON"),
    "quote.csv": (b'text\nfine\n"open', "line 3: unexpected end"),
    "cut.parquet": (FILES["a.parquet"][:-30], "not readable as Parquet"),
    "cut.arrow": (FILES["stream.arrow"][:-300], "not readable as Arrow"),
    "long.jsonl": (b'"' + b"a" * 2**24 + b'"', "line 1: longer than the limit"),
    "lfs.txt": (b"version https://git-lfs.example/spec/v1\noid sha256:0\n", "git lfs pull"),
    "empty.txt": (b"", "0 training and 0 validation"),
}


@pytest.fixture(autouse=True)
def _work_here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def source(tmp_path):
    return lambda files: write_files(tmp_path / "source", files)


@pytest.mark.parametrize("name", FILES)
def test_every_kind_of_file_gives_the_same_documents(source, name):
    folder = source({name: FILES[name], "._junk.txt": b"\xff", "README.md": "About it."})
    assert ingested(folder).all == ingested(folder / name).all == EXPECTED


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_named(source, name):
    with pytest.raises(KilnlineError, match=f"{name}.*{BROKEN[name][1]}"):
        ingested(source({name: BROKEN[name][0]}) / name)


def follow(advice, choice=0):
    """The values that an error tells us to set. `choice` picks among several pieces of advice."""
    pattern = (
        r"[Ss]et text\.data\.(\w+) to (?:one of |the one that it has, such as )?(\[.*?\]|[^ ,]+)"
    )
    key, value = re.findall(pattern, advice)[choice]
    return {key: parse_yaml(value.rstrip("."), "")}


BODY = [{"id": row["id"], "body": row["text"]} for row in ROWS]
LATIN = [text.replace("№", "") for text in DOCUMENTS]


@pytest.mark.parametrize(
    ("files", "said", "choice", "expected"),
    [
        ({"a.jsonl": json_lines(BODY)}, "line 1: no text under 'text'", 0, EXPECTED),
        ({"a.jsonl": json_lines(NESTED)}, "one of doc.text", 0, EXPECTED),
        ({"a.parquet": parquet(NESTED)}, "row 1: no text", 0, EXPECTED),
        ({"a.json": json.dumps({"data": ROWS})}, "one of data.text", 0, EXPECTED),
        ({"a.csv": table([{"body": one} for one in DOCUMENTS])}, "no header names", 0, EXPECTED),
        ({"a.txt": "\n\n".join(LATIN).encode("cp1252")}, "a.txt, line 1: not", 0, sorted(LATIN)),
        ({"a.jsonl": LINES + b'{"text": "\\ud83d"}'}, "line 401.*surrogate", 0, EXPECTED),
        ({"a.jsonl": LINES + b'{"other": 1}\n{'}, "line 401: no text", 0, EXPECTED),
        ({"a.txt": PARAGRAPHS.encode() + b"\n\ncaf\xe9"}, "line 801: not", 1, EXPECTED),
        (
            {"a.txt": "A note.", "b.rtx": PARAGRAPHS},
            "b.rtx would go unread",
            0,
            sorted([*DOCUMENTS, "A note."]),
        ),
        ({"a.txt": PARAGRAPHS, "b.zip": LINES, "c": LINES}, "1 more would go unread", 1, EXPECTED),
        ({"a.jsonl": b"{x}\n" + LINES}, "line 1: not JSON", 0, EXPECTED),
        ({"a.txt": PARAGRAPHS, "b.txt": b"caf\xe9"}, "b.txt, line 1: not", 1, EXPECTED),
        ({"valid.txt": PARAGRAPHS}, "named as validation or test", 0, EXPECTED),
    ],
)
def test_following_an_errors_advice_works(source, files, said, choice, expected):
    with pytest.raises(KilnlineError, match=said) as raised:
        ingested(source(files))
    assert ingested(source(files), **follow(str(raised.value), choice)).all == expected


@pytest.mark.parametrize("encoding", ["gbk", "utf-16-le"])
def test_no_encoding_is_guessed_and_a_wrong_one_is_not_skipped(source, encoding):
    texts = [f"第{number}号" if encoding == "gbk" else f"number {number}" for number in range(99)]
    folder = source({"a.txt": "\n\n".join(texts).encode(encoding)})
    for values in ({}, {"skip_corrupt": True}):
        with pytest.raises(KilnlineError, match=r"a\.txt, line 1.*text\.data\.encoding"):
            ingested(folder, **values)
    assert ingested(folder, encoding=encoding).all == sorted(texts)


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_nulls_are_dropped_and_counted(source, name):
    rows = [*ROWS, {"id": 0, "text": None}, {"id": 0, "text": " "}]
    found = ingested(source({name: (parquet if "parquet" in name else json_lines)(rows)}))
    assert (found.all, found.noted("null"), found.noted("blank")) == (EXPECTED, 1, 1)


@pytest.mark.parametrize(
    "keys", [("messages", "role", "content"), ("conversations", "from", "value")]
)
def test_a_chat_row_is_one_document(source, keys):
    field, role, content = keys
    turns = [[{role: "user", content: "Say."}, {role: "bot", content: one}] for one in DOCUMENTS]
    folder = source({"a.jsonl": json_lines({field: one} for one in turns)})
    expected = [f"user: Say.\nassistant: {text}" for text in EXPECTED]
    assert ingested(folder).all == ingested(folder, field=field).all == expected


def test_a_separator_ends_documents_and_the_usual_one_is_pointed_out(source, capsys):
    stories = [f"{text}\n\nThe end." for text in DOCUMENTS]
    folder = source({"a.txt": "\n<|endoftext|>\n".join(stories)})
    assert ingested(folder).noted("<|endoftext|>") == 399
    assert ingested(folder, **follow(capsys.readouterr().err)).all == sorted(stories)


@pytest.mark.parametrize("document", ["line", "paragraph", "file"])
def test_one_long_document_is_cut_so_that_some_is_held_out(source, document):
    found = ingested(source({"a.txt": " ".join(DOCUMENTS)}), document=document)
    assert found.train and found.val
    assert sorted(" ".join(found.all).split()) == sorted(" ".join(DOCUMENTS).split())


@pytest.mark.parametrize("name", ["a.txt", "a.parquet"])
def test_a_huge_document_is_cut_to_the_limit(source, name):
    text = " ".join(map(str, range(2_500_000)))
    found = ingested(source({name: parquet([{"text": text}]) if "parquet" in name else text}))
    assert len(text) > 2**24 and max(map(len, found.all)) <= 100_000
    assert " ".join(sorted(found.all, key=lambda one: int(one.partition(" ")[0]))) == text


def test_plain_text_is_split_alike_wherever_a_block_ends(tmp_path, monkeypatch):
    rng, file = random.Random(0), tmp_path / "a.txt"

    def read(block, **values):
        monkeypatch.setattr(plain_text, "_BLOCK", block)
        found = documents.read_extent(
            documents.Extent(file, "a"), DataSettings(**values), Counter()
        )
        return [text for _, text in found if text.strip()]

    for _ in range(300):
        text = "".join(
            rng.choices(
                ["a", "bc", " ", "\n", "\n\n", "\n \n", "@@"], [9, 9, 4, 1, 1, 0.3, 0.3], k=90
            )
        )
        file.write_text(text)
        lines = text.split("\n")
        runs = itertools.groupby(lines, lambda line: bool(line.strip()))
        assert read(7) == ["\n".join(run) for has_text, run in runs if has_text]
        assert read(7, document="line") == [line for line in lines if line.strip()]
        for values in ({}, {"separator": "@@"}, {"document": "file"}):
            cut = read(5, max_characters=16, **values)
            assert cut == read(999, max_characters=16, **values) and max(map(len, cut)) <= 16
            kept = text.replace(values.get("separator", " "), "")
            assert "".join("".join(cut).split()) == "".join(kept.split())


@pytest.mark.parametrize("name", ["plain.txt", "a.jsonl", "a.parquet"])
def test_a_large_file_is_read_in_parts_with_the_same_documents(source, monkeypatch, name):
    content = parquet(ROWS, row_group_size=20) if "parquet" in name else FILES[name]
    folder = source({name: content})
    whole = ingested(folder)
    monkeypatch.setattr(pieces, "PIECE_BYTES", 2000)
    monkeypatch.setattr(parts, "PART_BYTES", 1000)
    divided = ingested(folder)
    assert len(list(pieces.pieces([documents.Extent(folder / name, name)], DataSettings()))) > 4
    assert (divided.train, divided.val) == (whole.train, whole.val)
    assert ingested(folder, max_documents=333).all == sorted(DOCUMENTS[:333])
    if name == "a.jsonl":
        with pytest.raises(KilnlineError, match="line 401: not JSON"):
            ingested(source({name: LINES + b"{x\n"}))


def test_very_many_small_files_share_shards_and_a_new_one_changes_one(source):
    def pieces_of(folder):
        files = listing.source_files(str(folder), "", DataSettings(), Counter(), [])
        return {tuple(piece) for piece in pieces.pieces(files, DataSettings())}

    folder = source({f"{at}.md": text for at, text in enumerate(DOCUMENTS * 3)})
    before = pieces_of(folder)
    assert 2 < len(before) < 40 and ingested(folder, drop_duplicates=True).all == EXPECTED
    assert 1 <= len(pieces_of(source({"500a.md": "New."})) - before) <= 2


@pytest.mark.parametrize(
    "names",
    [
        ("data/train-00000-of-00001", "data/validation-00000-of-00001", "data/test-00000-of-00001"),
        ("train/test_cases", "dev/a", "eval/a"),
        ("wiki.train", "wiki.valid", "wiki.test"),
        ("contest", "VAL2", "x/Testing/a"),
    ],
)
def test_names_of_splits_are_honoured(source, names):
    splits = (ROWS[:300], ROWS[300:350], ROWS[350:])
    folder = source(
        {f"{name}.jsonl": json_lines(rows) for name, rows in zip(names, splits, strict=True)}
    )
    found = ingested(folder)
    assert (found.train, found.val) == (DOCUMENTS[:300], DOCUMENTS[300:350])
    assert found.noted("held-out data and not read") == 1
    other = write_files(folder.with_name("other"), {"a.txt": "Mine."})
    assert (found := ingested(folder, validation=str(other))).all == sorted(
        [*DOCUMENTS[:300], "Mine."]
    )
    assert ingested(folder, split_names=False).all == EXPECTED


def test_validation_that_repeats_training_is_dropped_and_counted(source):
    repeats = [f"{text}\n" for text in DOCUMENTS[290:300]]
    folder = source(
        {"a.jsonl": json_lines(ROWS[:300]), "b.jsonl": json_lines(repeats + DOCUMENTS[300:])}
    )
    found = ingested(folder, validation=str(folder / "b.jsonl"))
    assert (found.train, found.val) == (DOCUMENTS[:300], DOCUMENTS[300:])
    assert found.noted("repeat training text") == 10
    with pytest.raises(KilnlineError, match="All validation documents repeat training text"):
        ingested(source({"b.jsonl": json_lines(repeats)}), validation=str(folder / "b.jsonl"))


def test_duplicates_stay_on_one_side_and_can_be_dropped(source, monkeypatch):
    monkeypatch.setattr(selection, "_SORTED_AT_ONCE", 64)
    folder = source({"a.txt": PARAGRAPHS, "b.jsonl": json_lines(ROWS[:150] * 2)})
    kept, dropped = ingested(folder), ingested(folder, drop_duplicates=True)
    assert len(kept.all) == 700 and not set(kept.train) & set(kept.val)
    assert kept.noted("repeat an earlier one") == dropped.noted("repeat an earlier one") == 300
    assert (dropped.train, dropped.val) == tuple(
        [*dict.fromkeys(one)] for one in (kept.train, kept.val)
    )


def test_validation_has_a_cap_and_more_text_moves_nothing_into_it(source):
    small = ingested(source({"a.txt": PARAGRAPHS}), validation_megabytes=0.0003)
    assert 150 < len(json_lines(small.val)) <= 300 and small.all == EXPECTED
    more = {"b.txt": PARAGRAPHS.replace("warm", "cold")}
    large = ingested(source(more), validation_megabytes=0.0003)
    assert len(large.all) == 800 and not set(small.train) & set(large.val)
    given = ingested(
        source({"valid.txt": PARAGRAPHS.replace("warm", "wet")}), validation_megabytes=0.001
    )
    assert len(given.train) == 800 and len(given.val) + given.noted("beyond validation_mega") == 400
    assert 800 < len(json_lines(given.val)) <= 1000


def test_small_files_beside_a_corpus_are_named_but_do_not_stop_it(source):
    beside = {"stats.json": '{"rows": 400}', "sizes.csv": "a,b\n1,2\n", "get.sh": "ls"}
    found = ingested(source({"a.txt": PARAGRAPHS, "dataset_info.json": "{}", **beside}))
    assert found.all == EXPECTED and found.noted("other kinds, not read") == 3


def test_the_stored_corpus_is_compressed(source):
    stored = ingested(source({"a.txt": PARAGRAPHS})).folder
    assert sum(file.stat().st_size for file in stored.glob("*.gz")) < len(PARAGRAPHS) / 2


@needs_shared
@pytest.mark.parametrize(
    ("case", "values", "count"),
    [
        *(
            (f"other_endings/files/{name}", {}, 200)
            for name in (
                *(
                    "array.json",
                    "array.jsonl",
                    "c.csv",
                    "c.jsonl.zst",
                    "c.md",
                    "c.ndjson",
                    "c.txt.bz2",
                ),
                *("c.txt.xz", "c4-train.00000-of-00001.json.gz", "lines.json", "wiki.train.raw"),
            )
        ),
        ("split_folder/hub", {}, 160),
        ("tsv_quotes/rows200.tsv", {}, 200),
        ("null_text/c.jsonl", {}, 199),
        ("null_text/c.parquet", {}, 199),
        ("nested_or_chat/nested.jsonl", {"field": "doc.text"}, 200),
        ("nested_or_chat/struct.parquet", {"field": "doc.text"}, 200),
        ("nested_or_chat/binary.parquet", {}, 200),
        ("nested_or_chat/chat.jsonl", {}, 200),
        ("endoftext_separator/c.txt", {"separator": "<|endoftext|>"}, 100),
        ("endoftext_separator/para.txt", {"separator": "<|endoftext|>"}, 100),
        ("stray_characters/cp1252.txt", {"encoding": "cp1252"}, 200),
        ("stray_characters/gbk.txt", {"encoding": "gbk"}, 200),
        ("stray_characters/joined_boms.jsonl", {}, 200),
        ("stray_characters/surrogate.jsonl", {"skip_corrupt": True}, 200),
    ],
)
def test_the_sample_cases(case, values, count):
    found = ingested(SHARED / "cases" / case, **values)
    assert len(found.all) == count
    assert not any(text.startswith(("[validation]", "[test]")) for text in found.train)


@pytest.mark.slow
def test_a_hub_data_set_is_read_by_file_and_names_its_choices(tmp_path):
    files = {"one/train-0": ROWS[:20], "one/train-1": ROWS[20:30], "one/validation-0": ROWS[29:35]}
    folder = write_files(
        tmp_path / "hub", {f"{name}.parquet": parquet(rows) for name, rows in files.items()}
    )
    splits = [{"split": split, "path": f"one/{split}-*"} for split in ("train", "validation")]
    card = json.dumps([{"config_name": name, "data_files": splits} for name in ("raw", "clean")])
    (folder / "README.md").write_text(f"---\nconfigs: {card}\n---\n")
    data = "text.data.hub_validation_split=dev"
    project = Project(tmp_path / "project", "branches=[text]", f"text.source=hf://{NAME}", data)
    command = (sys.executable, "-m", "tasks", "text", "ingest")
    with serve_dataset(folder) as hub:
        for choices, fix in [
            ("hub_config to one of raw, clean", "hub_config=raw"),
            ("hub_validation_split to one of train, validation", "hub_validation_split=validation"),
        ]:
            assert (
                f"Set text.data.{choices}."
                in project.run(*command, env=hub.environment, check=False).stdout
            )
            project.set(f"text.data.{fix}")
        project.run(*command, env=hub.environment)
    corpus = project.root / "data/text/dataset"
    assert [*read_documents(corpus, "train"), *read_documents(corpus, "val")] == DOCUMENTS[:35]
    assert len(project.json("data/text/dataset/dataset.json")["files"]["train"]) == 2


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        (lambda: {"Retry-After": "240"}, 240),
        (lambda: {"Retry-After": email.utils.formatdate(time.time() + 100, usegmt=True)}, 100),
        (lambda: {"RateLimit": '"api";r=0;t=55'}, 55),
    ],
)
def test_the_hub_is_asked_again_when_it_says(tmp_path, monkeypatch, headers, seconds):
    waits = []
    monkeypatch.setattr(retries, "time", SimpleNamespace(sleep=waits.append, time=time.time))
    with serve_dataset(write_files(tmp_path / "hub", {"a": ""})) as hub:
        hub.refusals.append(headers())
        api = HfApi(hub.environment["HF_ENDPOINT"])
        assert ask_hub(lambda: api.dataset_info(NAME), "").sha == COMMIT
    assert waits == [pytest.approx(seconds, abs=30 * (seconds == 100))]


def tsv(texts, header="id\ttext"):
    return "".join([f"{header}\n", *(f"{at}\t{text}\n" for at, text in enumerate(texts))])


@pytest.mark.parametrize(
    "odd",
    [
        ['"She began, and went on', "for a row", 'until she was done."'],
        ['"Opened and never closed'],
        ['"Yes," he said.', '"A whole row, quoted."', 'a 5" nail'],
        ['"Hello."'],
        ['"Quoted, whole."', '"Then one opens', 'and closes."'],
    ],
)
def test_quotation_marks_are_text_in_a_tsv_whose_lines_are_all_rows(source, odd):
    texts = [*DOCUMENTS[:50], *odd, *DOCUMENTS[50:99]]
    assert ingested(source({"a.tsv": tsv(texts) + "\n"})).all == sorted(texts)


def test_the_manifest_says_where_a_document_was_skipped_and_only_the_screen_says_why(
    source, capsys
):
    """The reason's wording is in no fingerprint, so a stored copy could go out of date."""
    found = ingested(source({"a.tsv": tsv(DOCUMENTS[:99]) + "7\n"}), skip_corrupt=True)
    (place,) = json.loads((found.folder / "dataset.json").read_text())["skipped"]
    assert place.endswith("a.tsv, line 101")
    assert f"skipped {place}: fewer cells" in capsys.readouterr().err


def test_doubled_marks_elsewhere_do_not_make_a_quotation_swallow_rows():
    cells = ['"It opens', "and goes on", 'and closes."', '""', 'A ""word"" here']
    lines = enumerate((f"{at}\t{cell}" for at, cell in enumerate(cells)), 2)
    rows = table_records(lines, TableHeader(1, "\t", ["id", "text"]))
    assert [row["text"] for _, row in rows] == cells


def test_a_short_row_elsewhere_does_not_make_a_quotation_join_rows(source):
    texts = ['"It opens', *DOCUMENTS[:99], 'and closes."']
    found = ingested(source({"a.tsv": tsv(texts) + "7\n"}), skip_corrupt=True)
    assert found.all == sorted(texts) and found.noted("corrupt") == 1


@pytest.mark.parametrize("columns", [["id", "text"], ["text", "id"], ["text"]])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize(
    "odd",
    [
        'He said "no".',
        '"Whole."',
        "Two\nlines",
        "A\ttab",
        'if a == "b":\n\treturn',
        "if a:\n\treturn",
    ],
)
def test_a_tsv_that_a_csv_writer_quoted_is_unquoted(tmp_path, columns, quoting, odd):
    texts = ["Before, plain.", odd, "After."]
    rows = [{column: text if column == "text" else 1 for column in columns} for text in texts]
    (tmp_path / "a.tsv").write_bytes(table(rows, delimiter="\t", quoting=quoting))
    notes = Counter()
    found = documents.read_extent(documents.Extent(tmp_path / "a.tsv", "a"), DataSettings(), notes)
    assert [text for _, text in found] == texts
    # Where a quotation over several rows would look the same, that is counted.
    assert sum(notes.values()) == ("\n" in odd and (len(columns) == 1 or "\t" in odd))


def test_excel_quotes_a_tsvs_cells_for_their_commas(source):
    found = ingested(source({"a.tsv": tsv(f'"{text}"' for text in DOCUMENTS)}))
    assert found.all == EXPECTED


def test_a_cell_that_reads_text_is_no_header(source):
    rows = [{"prompt": f"Say {at}.", "response": f"{at}!", "kind": "text"} for at in range(99)]
    assert len(ingested(source({"a.csv": table(rows)})).all) == 99


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet", "a.arrow"])
def test_other_keys_that_hold_text_are_named_once_with_their_count(source, name, capsys):
    rows = [
        row | {"title": None if row["id"] % 4 else "A title", "url": "http://a", "score": 0.5}
        for row in ROWS
    ]
    writers = {"a.jsonl": json_lines, "a.csv": table, "a.parquet": parquet}
    content = writers[name](rows) if name in writers else arrow(rows, pyarrow.ipc.new_file)
    found = ingested(source({name: content}))
    (line,) = capsys.readouterr().err.splitlines()[:1]
    assert "'title'" in line and "text.data.field" in line and line.endswith(": 100")
    assert found.all == EXPECTED and found.noted("is not read") == 100


def test_an_unread_key_beside_a_nested_field_is_named_by_its_path(source):
    rows = [{"doc": {"text": text, "summary": "In short."}} for text in DOCUMENTS]
    assert (
        ingested(source({"a.jsonl": json_lines(rows)}), field="doc.text").noted("'doc.summ") == 400
    )


def test_parquet_values_that_are_stored_as_json_are_parsed(source):
    column = pyarrow.array([json.dumps({"text": text}) for text in DOCUMENTS], pyarrow.json_())
    folder = source({"README.md": ""})
    pyarrow.parquet.write_table(pyarrow.table({"doc": column}), folder / "a.parquet")
    assert ingested(folder, field="doc.text").all == EXPECTED
