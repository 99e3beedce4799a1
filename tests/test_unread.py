"""The one rule for rows: keys that hold text and go unread are named once, with their counts."""

import json
from collections import Counter

from kilnline.core.unread import print_notes, shortened, unread_notes

FIX = "to read it, set field"


def test_only_keys_with_unread_words_are_named():
    row = {"Text": "read", "title": "Tides", "notes": [{"by": "Ann"}], "blank": " ", "n": "1.5"}
    row |= {"score": 3, "id": "a7", "doc_url": "a.example", "licence": "MIT", "tags": []}
    assert unread_notes(row, ["text"], FIX) == [
        "rows with text under 'title', which is not read (to read it, set field)",
        "rows with text under 'notes', which is not read (to read it, set field)",
    ]
    assert "'body.colour'" in unread_notes({"colour": "red"}, [], FIX, inside="body")[0]


def test_counts_add_up_across_stored_shards(capsys):
    total = Counter()
    for rows in (700, 500):
        shard = Counter(note for _ in range(rows) for note in unread_notes({"a": "b"}, [], FIX))
        total.update(json.loads(json.dumps(shard)))
    print_notes(total)
    assert (
        capsys.readouterr().err == f"rows with text under 'a', which is not read ({FIX}): 1,200\n"
    )


def test_rows_with_keys_of_their_own_do_not_flood_the_output():
    notes = Counter({"blank documents dropped": 1})
    for number in range(50):
        notes.update(unread_notes({f"key{number}": "words", "title": "words"}, [], FIX))
    shown = shortened(notes)
    assert len(shown) == 22
    assert shown["more keys that hold text and are not read"] == 31
    assert shown["blank documents dropped"] == 1
    assert max(shown.values()) == 50
