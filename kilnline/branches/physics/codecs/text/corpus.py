"""A BPE that is learnt from whole scenes, and training rows that hold windows of them."""

import gzip
import json
import tempfile
from collections import Counter
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from kilnline.branches.physics.codecs.registry import (
    load_codec,
    new_codec,
)
from kilnline.branches.physics.codecs.rows import place_in_rows
from kilnline.branches.physics.codecs.text.codec import TextCodec, Window
from kilnline.branches.physics.codecs.text.encoding import encode, header_tokens
from kilnline.branches.physics.data.settings import CODEC_FILE, TokenizerSettings
from kilnline.branches.physics.data.store import SPLITS, SceneStore
from kilnline.config.runtime import Runtime
from kilnline.core.errors import KilnlineError, Wording
from kilnline.core.hashes import file_hashes
from kilnline.core.processes import batches_by_size
from kilnline.shards.cache import Job, Shards
from kilnline.tokens.bpe import (
    TOKENIZER_FILE,
    begin_with_bos,
    length_statistics,
    load_tokenizer,
    save_tokenizer,
    special_ids,
    split_at_spaces,
    train_bpe,
)
from kilnline.tokens.packed import START, TARGET, Span, write_token_files

_SCENES_IN_A_SHARD = 64
_CHARACTERS_AT_ONCE = 2**21
_CUT_HEADER = Wording("windows keep only a part of their header, which may fill a quarter of a row")
_CUT_PROMPT = Wording("windows lose the start of their prompt, which is too long for a row")


def write_tokenizer(
    dataset: Path,
    settings: TokenizerSettings,
    _: Runtime,
    folder: Path,
    given: Tokenizer | None = None,
) -> dict[str, int]:
    """Train the BPE on whole scenes, or keep the given one. Return its statistics."""
    store = SceneStore(dataset, "train")
    codec: TextCodec = new_codec(settings)
    codec.save(folder)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        # The documents are read twice, are slow to build, and may not fit in memory.
        spool = Path(scratch, "documents.jsonl.gz")
        with gzip.open(spool, "wt", compresslevel=1) as file:
            for scene in store.read(store.first(settings.max_scenes)):
                file.write(json.dumps(codec.document(scene)) + "\n")
        tokenizer = given
        if tokenizer is None:
            tokenizer = train_bpe(_spooled(spool), settings.vocab_size, split_at_spaces())
            begin_with_bos(tokenizer)
        lengths = []
        for batch in batches_by_size(_spooled(spool), len, _CHARACTERS_AT_ONCE):
            lengths += [1 + len(tokens) for tokens in encode(tokenizer, batch)]  # with <bos>
    save_tokenizer(tokenizer, folder)
    return length_statistics(lengths, tokenizer.get_vocab_size(), "scene")


def _spooled(spool: Path) -> Iterator[str]:
    with gzip.open(spool, "rt") as file:
        yield from map(json.loads, file)


def write_tokens(
    dataset: Path, tokenizer_folder: Path, block_size: int, shards: Shards, folder: Path
) -> dict[str, int]:
    """Write both splits, and return the training split's counts."""
    tokenizer = load_tokenizer(tokenizer_folder)
    splits = {
        split: _rows(dataset, split, tokenizer_folder.absolute(), block_size, shards)
        for split in SPLITS
    }
    pad = special_ids(tokenizer)[0]
    counts = write_token_files(folder, splits, block_size, tokenizer.get_vocab_size(), pad)
    for split in SPLITS:
        if not counts[split]["targets"]:
            raise KilnlineError(
                f"physics.tokenizer.codec: it wrote no frames for the {split} scenes. Check it."
            )
    return counts["train"]


def _rows(
    dataset: Path, split: str, tokenizer_folder: Path, block_size: int, shards: Shards
) -> Iterator[Span]:
    store = SceneStore(dataset, split)
    scenes = [dataset / f"{split}.scenes", dataset / f"{split}.index"]
    text = [tokenizer_folder / TOKENIZER_FILE, tokenizer_folder / CODEC_FILE]
    inputs = file_hashes(scenes + text, linked=True)
    jobs = []
    for first in range(0, len(store), _SCENES_IN_A_SHARD):
        span = range(first, min(first + _SCENES_IN_A_SHARD, len(store)))
        key = [inputs, block_size, span.start, span.stop]
        jobs.append(Job((store, tokenizer_folder, block_size, span), key, len(span)))
    notes: Counter[str] = Counter()
    for shard in shards.map(store_rows, jobs, f"tokenize {split}", "scene"):
        notes.update(shard.result)
        yield Span(*np.fromfile(shard.folder / "rows", "<i4").reshape(2, -1))
    for note, count in notes.items():
        print(f"{count:,} {split} {note}. To keep it, raise physics.tokenize.block_size.")


def store_rows(order: tuple[SceneStore, Path, int, range], folder: Path) -> dict[str, int]:
    """Write a shard: its rows' tokens, then their flags. Return counts of what had to be cut."""
    store, tokenizer_folder, block_size, span = order
    codec: TextCodec = load_codec(tokenizer_folder)
    tokenizer = load_tokenizer(tokenizer_folder)
    windows: list[Window] = []
    for scene in store.read(span):
        rng = np.random.default_rng(int(scene.motion_id(), 16))
        windows += codec.windows(scene, block_size, rng)
    documents, notes = _fitted(tokenizer, windows, block_size)
    lengths = np.array([len(tokens) for tokens, _ in documents], int)
    starts, rows = place_in_rows(lengths, block_size, np.random.default_rng(span.start))
    pad = special_ids(tokenizer)[0]
    row_tokens = np.full(rows * block_size, pad, "<i4")
    flags = np.full(rows * block_size, START, "<i4")
    for start, (tokens, given) in zip(starts.tolist(), documents, strict=True):
        end = start + len(tokens)
        row_tokens[start:end] = tokens
        flags[start + 1 : start + given] = 0
        flags[start + given : end] = TARGET
    (folder / "rows").write_bytes(row_tokens.tobytes() + flags.tobytes())
    return notes


def _fitted(
    tokenizer: Tokenizer, windows: list[Window], block_size: int
) -> tuple[list[tuple[list[int], int]], Counter[str]]:
    """Return each window's tokens, cut to a row, with how many of them come before the answer.

    Also return counts of the windows that lost some of their header or prompt.
    """
    header_of = cache(partial(header_tokens, tokenizer, block_size=block_size))
    prompts = encode(tokenizer, (window.prompt for window in windows))
    answers = encode(tokenizer, (window.answer for window in windows))
    documents = []
    notes: Counter[str] = Counter()
    for window, prompt, answer in zip(windows, prompts, answers, strict=True):
        header, is_whole = header_of(window.header)
        answer = answer[: block_size - len(header)]
        excess = max(0, len(header) + len(prompt) + len(answer) - block_size)
        given = header + prompt[excess:]
        documents.append((given + answer, len(given)))
        if not is_whole:
            notes[_CUT_HEADER] += 1
        if excess:
            notes[_CUT_PROMPT] += 1
    return documents, notes
