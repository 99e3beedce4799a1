"""For the codecs with fixed words: a whole split as text or as packed rows, on all cores."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from kilnline.branches.physics.codecs.registry import (
    WordCodec,
    load_codec,
    new_codec,
)
from kilnline.branches.physics.codecs.rows import place_in_rows
from kilnline.branches.physics.codecs.words.vocabulary import NO_WORD, Documents
from kilnline.branches.physics.data.scene import Scene
from kilnline.branches.physics.data.settings import TokenizerSettings
from kilnline.branches.physics.data.store import SPLITS, SceneStore
from kilnline.config.runtime import Runtime
from kilnline.core.errors import KilnlineError
from kilnline.core.hashes import file_hashes
from kilnline.core.processes import batches_by_size, parallel_map
from kilnline.shards.cache import Job, Shards
from kilnline.tokens.bpe import (
    length_statistics,
    load_tokenizer,
    save_tokenizer,
    special_ids,
    train_bpe,
)
from kilnline.tokens.packed import START, TARGET, Span, write_token_files

_SCENES_IN_A_JOB = 16
_SPANS_IN_A_SHARD = 4
_BODY_FRAMES_AT_ONCE = 32_000
# As words. They index from the end, where their tokens follow the vocabulary's.
END = -2
_PADDING = -1


def in_groups(scenes: Iterable[Scene]) -> Iterator[list[Scene]]:
    """Group scenes to encode together, so that small ones share the cost of each call to numpy."""
    return batches_by_size(
        scenes, lambda scene: len(scene.states) * len(scene.bodies), _BODY_FRAMES_AT_ONCE
    )


def _spans(scenes: range) -> list[range]:
    return [scenes[at : at + _SCENES_IN_A_JOB] for at in range(0, len(scenes), _SCENES_IN_A_JOB)]


def write_tokenizer(
    dataset: Path,
    settings: TokenizerSettings,
    runtime: Runtime,
    folder: Path,
    given: Tokenizer | None = None,
) -> dict[str, int]:
    """Train the BPE on the training scenes as text, or keep the given one. Return statistics."""
    store = SceneStore(dataset, "train")
    codec: WordCodec = new_codec(settings)
    spans = _spans(store.first(settings.max_scenes))
    lengths = []  # filled as the texts are read

    def texts() -> Iterator[str]:
        yield "".join(codec.vocabulary.words)  # so that a value these scenes lack gets a token
        for batch in parallel_map(partial(_texts, store, codec), spans, runtime.workers):
            for text, length in batch:
                lengths.append(length)
                yield text

    tokenizer = given or train_bpe(texts(), settings.vocab_size)
    if given:
        deque(texts(), maxlen=0)  # for their lengths
    save_tokenizer(tokenizer, folder)
    codec.save(folder)
    return length_statistics(lengths, tokenizer.get_vocab_size(), "scene")


def _texts(store: SceneStore, codec: WordCodec, span: range) -> list[tuple[str, int]]:
    """Return each scene's text, and its length in tokens with an <eos> for each document."""
    texts = []
    for documents in map(codec.documents, store.read(span)):
        table = np.column_stack([documents.prompts, documents.answers])
        length = int((table != NO_WORD).sum()) + len(table)
        texts.append((codec.vocabulary.text(table), length))
    return texts


def write_tokens(
    dataset: Path, tokenizer_folder: Path, block_size: int, shards: Shards, folder: Path
) -> dict[str, int]:
    """Write both splits, and return the training split's counts."""
    tokenizer = load_tokenizer(tokenizer_folder)
    codec: WordCodec = load_codec(tokenizer_folder)
    splits = {
        split: _packed_rows(dataset, split, codec, tokenizer, block_size, shards)
        for split in SPLITS
    }
    pad = special_ids(tokenizer)[0]
    counts = write_token_files(folder, splits, block_size, tokenizer.get_vocab_size(), pad)
    for split in SPLITS:
        if not counts[split]["documents"]:
            raise KilnlineError(
                f"physics.source: too little happens in the {split} scenes to make one example. "
                "Give more scenes, with bodies that touch."
            )
    return counts["train"]


def _packed_rows(
    dataset: Path,
    split: str,
    codec: WordCodec,
    tokenizer: Tokenizer,
    block_size: int,
    shards: Shards,
) -> Iterator[Span]:
    store = SceneStore(dataset, split)
    pad, _, eos = special_ids(tokenizer)
    tokens = np.append(codec.vocabulary.tokens(tokenizer), [eos, pad])
    source = file_hashes([dataset / f"{split}.{kind}" for kind in ("scenes", "index")], linked=True)
    spans = _spans(range(len(store)))
    jobs = []
    for at in range(0, len(spans), _SPANS_IN_A_SHARD):
        shard_spans = spans[at : at + _SPANS_IN_A_SHARD]
        key = [source, asdict(codec), block_size, shard_spans[0].start, shard_spans[-1].stop]
        jobs.append(Job((store, codec, block_size, shard_spans), key, sum(map(len, shard_spans))))
    too_fast = 0
    for shard in shards.map(store_rows, jobs, f"tokenize {split}", "scene"):
        too_fast += shard.result
        words, flags = np.fromfile(shard.folder / "rows", "<i2").reshape(2, -1)
        yield Span(tokens[words], flags)
    if too_fast:
        print(f"{too_fast} {split} steps have a speed beyond the scale, written as its last word")


def store_rows(order: tuple[SceneStore, WordCodec, int, list[range]], folder: Path) -> int:
    """Write a shard: all its words, then all their flags. Return how many steps were too fast."""
    store, codec, block_size, spans = order
    words = []
    flags = []
    too_fast = 0
    for span in spans:
        documents = _documents(store, codec, span)
        span_words, span_flags = pack(documents, block_size, np.random.default_rng(span.start))
        words.append(span_words)
        flags.append(span_flags)
        too_fast += documents.too_fast
    (folder / "rows").write_bytes(np.concatenate([*words, *flags]).astype("<i2").tobytes())
    return too_fast


def _documents(store: SceneStore, codec: WordCodec, span: range) -> Documents:
    parts = [codec.documents(*group) for group in in_groups(store.read(span))]
    prompts = np.concatenate([part.prompts for part in parts])
    answers = np.concatenate([part.answers for part in parts])
    return Documents(prompts, answers, sum(part.too_fast for part in parts))


def pack(
    documents: Documents, block_size: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return flat words and flags in which no document crosses a multiple of `block_size`."""
    table = np.column_stack(
        [documents.prompts, documents.answers, np.full(len(documents.prompts), END)]
    )
    is_used = table != NO_WORD
    lengths = is_used.sum(1)
    starts, rows = place_in_rows(lengths, block_size, rng)
    places = (starts[:, None] + is_used.cumsum(1) - 1)[is_used]
    words = np.full(rows * block_size, _PADDING, np.int16)
    flags = np.full(rows * block_size, START, np.uint8)
    words[places] = table[is_used]
    is_answer = np.nonzero(is_used)[1] >= documents.prompts.shape[1]
    flags[places] = np.where(is_answer, TARGET, 0)
    flags[starts] = START
    return words, flags
