"""The tokenizer and tokenize stages.

A document's tokens are <bos>, its text and <eos>. A conversation's are what the chat template
writes.
"""

import functools
import hashlib
import itertools
import json
import math
import sys
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tokenizers
from tokenizers import Tokenizer

from kilnline.branches.text.data.corpus import (
    SPLITS,
    Conversation,
    CorpusFile,
    by_source,
    corpus_files,
    has_conversations,
)
from kilnline.branches.text.data.lineage import lineage_of_model
from kilnline.branches.text.data.settings import TokenizerSettings
from kilnline.branches.text.data.unseen import unseen_in
from kilnline.branches.text.given_tokenizer import encode_losslessly, read_given
from kilnline.branches.text.packing import Packer, document_lengths
from kilnline.core.errors import KilnlineError, Wording
from kilnline.core.hashes import file_hashes
from kilnline.core.locations import local_path
from kilnline.core.processes import batches_by_size
from kilnline.core.unread import print_notes
from kilnline.lm.locate import find_model
from kilnline.scoring.lineage import Lineage, read_lineage
from kilnline.shards.cache import Job, Shard, Shards
from kilnline.tokens.bpe import (
    CONFIG_FILE,
    FOREIGN,
    TEMPLATE_FILE,
    TOKENIZER_FILE,
    begin_with_bos,
    length_statistics,
    load_tokenizer,
    options_of,
    save_tokenizer,
    set_options,
    special_ids,
    train_bpe,
)
from kilnline.tokens.chat import chat_format
from kilnline.tokens.chat_template import PLAIN_TEMPLATE
from kilnline.tokens.landmarks import has_inline_reasoning
from kilnline.tokens.packed import (
    START,
    TARGET,
    Source,
    Span,
    record_sources,
    token_type,
    write_token_files,
)
from kilnline.tokens.pretrained import open_tokenizer

_CHECKPOINT = "text.model.checkpoint"
_BATCH_CHARACTERS = 2**20
_SAMPLE_BYTES_A_TOKEN = 2000
_LEAST_SAMPLE_BYTES = 4e6
_MEASURED_BYTES = 3e6  # for the statistics
_LEAST_SAMPLED_FILES = 32
_OPENED_PER_SAMPLED_BYTE = 8
_LIGHT_BYTES = 2**23  # less is encoded without starting workers


class _EncodingJob(NamedTuple):
    file: CorpusFile
    tokenizer: Path
    tokenizer_hash: str
    is_scored: bool
    kept: bytes | None  # a byte for each document, if some are dropped


def write_tokenizer(
    corpus: Path, settings: TokenizerSettings, folder: Path, checkpoint: str | None = None
) -> dict[str, int]:
    """Take the checkpoint's tokenizer or the given one, or train a BPE. Return its statistics.

    The checkpoint's lineage comes with its tokenizer, which is how the later stages get it.
    """
    files = corpus_files(corpus, "train")
    given = local_path(settings.file)
    if checkpoint:
        tokenizer = _checkpoint_tokenizer(checkpoint, folder)
        measured = _even_sample(files, _MEASURED_BYTES, settings.seed)
    elif given:
        tokenizer = read_given(given)
        begin_with_bos(tokenizer)
        measured = _even_sample(files, _MEASURED_BYTES, settings.seed)
    else:
        texts = _even_sample(files, _sample_bytes(settings), settings.seed)
        tokenizer = train_bpe(texts, settings.vocab_size)
        begin_with_bos(tokenizer)
        stride = int(sum(map(len, texts)) // _MEASURED_BYTES) + 1
        measured = texts[::stride]
    if has_conversations(corpus) and not options_of(tokenizer).get("chat_template"):
        set_options(tokenizer, chat_template=PLAIN_TEMPLATE)
    spans = encode_documents(tokenizer, measured)
    lengths = [int(size) for span in spans for size in document_lengths(span.flags)]
    save_tokenizer(tokenizer, folder)
    statistics = length_statistics(lengths, tokenizer.get_vocab_size(), "document")
    total = sum(file.documents for file in files)
    return statistics | {"n_train_documents": total, "n_measured_documents": len(lengths)}


def _checkpoint_tokenizer(name: str, output: Path) -> Tokenizer:
    folder, commit = find_model(name, "text", _CHECKPOINT, weights=())
    if (folder / "codec.json").exists():
        raise KilnlineError(f"{_CHECKPOINT}: {name} is a physics model. Give one that reads text.")
    if commit is None:  # a model from the Hub has no lineage
        lineage = lineage_of_model(folder, name)
        if lineage.records:
            lineage.write(output)
    print(f"the tokenizer is that of {name}, whatever text.tokenizer says", file=sys.stderr)
    return open_tokenizer(folder, f"{_CHECKPOINT}: {name}")


def _sample_bytes(settings: TokenizerSettings) -> float:
    if settings.sample_megabytes:
        return settings.sample_megabytes * 1e6
    size = max(_LEAST_SAMPLE_BYTES, _SAMPLE_BYTES_A_TOKEN * settings.vocab_size)
    print(f"auto: text.tokenizer.sample_megabytes is {size / 1e6:g}", file=sys.stderr)
    return size


def _even_sample(files: list[CorpusFile], most_bytes: float, seed: int) -> list[str]:
    """Sample as much from each corpus of a mixture, whatever their weights."""
    sources = by_source(files).values()
    return [text for own in sources for text in sample(own, most_bytes / len(sources), seed)]


def sample(files: list[CorpusFile], most_bytes: float, seed: int) -> Iterator[str]:
    """Yield about so many bytes of documents. Of a very large corpus, only some files are read."""
    rng = np.random.default_rng(seed)
    order = rng.permutation(len(files))
    sizes = np.cumsum([files[at].size for at in order])
    enough = int(sizes.searchsorted(_OPENED_PER_SAMPLED_BYTE * most_bytes)) + 1
    count = min(len(files), max(_LEAST_SAMPLED_FILES, enough))
    share = most_bytes / sizes[count - 1]
    for number, at in enumerate(sorted(order[:count])):
        chosen = rng.random(files[at].documents) < share
        if number == 0 and not chosen.any():  # a sample is never empty
            chosen[0] = True
        yield from files[at].read(chosen)


def write_tokens(
    corpus: Path, tokenizer_folder: Path, block_size: int, shards: Shards, folder: Path
) -> int:
    """Write both splits, and return the number of training tokens."""
    tokenizer = load_tokenizer(tokenizer_folder)
    pad = special_ids(tokenizer)[0]
    vocab_size = tokenizer.get_vocab_size()
    kept = _kept_for_validation(corpus, read_lineage(tokenizer_folder))
    packers = {split: Packer(block_size, pad) for split in SPLITS}
    sources: dict[str, Source] = {}
    notes = Counter[str]()

    def spans(split: str) -> Iterator[Span]:
        packer = packers[split]
        files = corpus_files(corpus, split)
        encoded = zip(files, _encode(files, split, tokenizer_folder, kept, shards), strict=True)
        for source, of_source in itertools.groupby(encoded, lambda pair: pair[0].source):
            first_row = packer.rows
            tokens_before = packer.tokens
            for _, shard in of_source:
                notes.update(shard.result)
                yield from packer.add(_read_span(shard.folder, vocab_size))
            if source:  # no row holds two corpora of a mixture
                yield packer.end_row()
            if source and split == "train":
                rows = packer.rows - first_row
                sources[source] = Source(first_row, rows, packer.tokens - tokens_before)

    # Validation goes first, so that a tokenizer which cannot score it is refused at once.
    splits = {split: spans(split) for split in reversed(SPLITS)}
    write_token_files(folder, splits, block_size, vocab_size, pad)
    if sources:
        record_sources(folder, sources)
    tokens = packers["train"].tokens
    if tokens <= block_size:
        raise KilnlineError(
            f"text.tokenize.block_size: the corpus has {tokens} training tokens, less than one "
            f"block of {block_size}. Give more text, or lower the block size."
        )
    print_notes(notes)
    _warn_of_long_conversations(packers.values())
    return tokens


def _encode(
    files: list[CorpusFile],
    split: str,
    tokenizer_folder: Path,
    kept: dict[CorpusFile, bytes],
    shards: Shards,
) -> Iterable[Shard]:
    """Encode each file into a shard, or find that shard in the cache."""
    paths = (tokenizer_folder / name for name in (TOKENIZER_FILE, CONFIG_FILE, TEMPLATE_FILE))
    tokenizer_hash = " ".join(file_hashes([path for path in paths if path.exists()], linked=True))
    jobs = []
    hashes = file_hashes([file.path for file in files], linked=True)
    for file, file_hash in zip(files, hashes, strict=True):
        work = _EncodingJob(
            file=file._replace(path=file.path.absolute()),
            tokenizer=tokenizer_folder.absolute(),
            tokenizer_hash=tokenizer_hash,
            is_scored=split == "val",
            kept=kept.get(file),
        )
        kept_hash = hashlib.sha256(kept[file]).hexdigest() if file in kept else None
        key = [file_hash, file.documents, tokenizer_hash, split, tokenizers.__version__, kept_hash]
        jobs.append(Job(work, key, math.ceil(file.size / 1e6)))
    light = sum(file.size for file in files) < _LIGHT_BYTES
    return shards.map(encode_file, jobs, f"tokenize {split}", "MB", light=light)


def _warn_of_long_conversations(packers: Iterable[Packer]) -> None:
    lengths = [length for packer in packers for length in packer.too_long]
    if lengths:
        print(
            f"warning: {len(lengths):,} conversations are longer than a row, so their responses "
            f"see only part of what comes before. The longest needs a text.tokenize.block_size of "
            f"{max(lengths):,}.",
            file=sys.stderr,
        )


def _kept_for_validation(corpus: Path, lineage: Lineage) -> dict[CorpusFile, bytes]:
    """Return for each file that loses documents a byte for each of them, which is 1 if it stays."""
    if not lineage.records:
        return {}
    kept = {}
    for file in corpus_files(corpus, "val"):
        is_unseen = unseen_in(file, lineage)
        if not is_unseen.any():
            raise KilnlineError(_nothing_held_out(file))
        if not is_unseen.all():
            kept[file] = is_unseen.tobytes()
            prefix = f"{file.source}: " if file.source else ""
            print(
                f"{prefix}{np.count_nonzero(~is_unseen):,} of {file.documents:,} validation "
                "documents dropped, since an earlier run trained on them",
                file=sys.stderr,
            )
    return kept


def _nothing_held_out(file: CorpusFile) -> Wording:
    place = ""
    key = "text.data.validation"
    if file.source:
        place = f" of {file.source}"
        key = "`data: {validation: PATH}` in that entry of text.source"
    return (
        f"{_CHECKPOINT}: this model, or one that it started from, was trained on all "
        f"{file.documents:,} validation documents{place}, so they are dropped and none is left to "
        f"score on. Set {key} to text that none of those runs trained on, such as their own "
        "validation file."
    )


def encode_file(job: _EncodingJob, folder: Path) -> dict[str, int]:
    """Write a corpus file's tokens and flags. Return notes on what the template left out."""
    tokenizer = _cached_tokenizer(job.tokenizer, job.tokenizer_hash)
    documents = job.file.read(None if job.kept is None else map(bool, job.kept))
    flags = []
    notes = Counter[str]()
    with (folder / "tokens").open("wb") as file:
        for span in encode_documents(tokenizer, documents, is_scored=job.is_scored, notes=notes):
            file.write(span.tokens.tobytes())
            flags.append(span.flags.tobytes())
    (folder / "flags").write_bytes(zlib.compress(b"".join(flags), 1))
    return dict(notes)


def _read_span(folder: Path, vocab_size: int) -> Span:
    tokens = np.fromfile(folder / "tokens", token_type(vocab_size))
    flags = zlib.decompress((folder / "flags").read_bytes())
    return Span(tokens, np.frombuffer(flags, np.uint8))


def encode_documents(
    tokenizer: Tokenizer,
    documents: Iterable[str],
    *,
    is_scored: bool = False,
    notes: Counter[str] | None = None,
) -> Iterator[Span]:
    """Yield spans of whole documents. All but <bos> is predicted, or only a chat's responses."""
    dtype = token_type(tokenizer.get_vocab_size())
    groups = itertools.groupby(documents, lambda document: isinstance(document, Conversation))
    for is_chat, alike in groups:
        for batch in batches_by_size(alike, len, _BATCH_CHARACTERS):
            if is_chat:
                rows, flags = _encode_conversations(tokenizer, batch, is_scored, notes)
            else:
                rows, flags = _encode_texts(tokenizer, batch, is_scored)
            first_tokens = np.cumsum([0, *map(len, rows[:-1])])
            flags[first_tokens] = START
            yield Span(np.fromiter(itertools.chain.from_iterable(rows), dtype), flags)


def as_written(tokenizer: Tokenizer, document: str) -> str:
    """Return a document without what the chat template leaves out, so that it is not counted."""
    if not isinstance(document, Conversation):
        return document
    turns = document.turns
    if not any(turn.reasoning or turn.calls or has_inline_reasoning(turn) for turn in turns):
        return document
    written = chat_format(tokenizer).as_written(turns, document.variables)
    return Conversation(written, document.variables)


def _encode_conversations(
    tokenizer: Tokenizer, batch: list[Any], is_scored: bool, notes: Counter[str] | None
) -> tuple[list[list[int]], np.ndarray]:
    """`ChatFormat.encode` refuses any whose tokens would not be those of `apply_chat_template`."""
    if _may_lose_text(tokenizer):
        encode_losslessly(tokenizer, batch, is_scored=is_scored)
    chat = chat_format(tokenizer)
    encoded = [chat.encode(talk.turns, talk.variables, notes) for talk in batch]
    has_loss = np.concatenate([talk.is_scored for talk in encoded])
    return [talk.ids for talk in encoded], np.where(has_loss, TARGET, 0).astype(np.uint8)


def _encode_texts(
    tokenizer: Tokenizer, texts: list[str], is_scored: bool
) -> tuple[list[list[int]], np.ndarray]:
    if _may_lose_text(tokenizer):
        encoded = encode_losslessly(tokenizer, texts, is_scored=is_scored)
    else:
        encodings = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        encoded = [encoding.ids for encoding in encodings]
    _, bos, eos = special_ids(tokenizer)
    rows = [[bos, *ids, eos] for ids in encoded]
    return rows, np.full(sum(map(len, rows)), TARGET, np.uint8)


@functools.lru_cache(maxsize=1)
def _may_lose_text(tokenizer: Tokenizer) -> bool:
    """Whether each text must be shown to come back from its tokens.

    A tokenizer that is built as `train_bpe` builds them cannot lose text, and a checkpoint's cannot
    be refused.
    """
    if options_of(tokenizer).get(FOREIGN):
        return False
    given = json.loads(tokenizer.to_str())
    untrained = json.loads(train_bpe([], 0).to_str())
    vocabulary = given["model"].pop("vocab")
    alphabet = untrained["model"].pop("vocab")
    given["model"].pop("merges", None)
    untrained["model"].pop("merges", None)
    parts = ("model", "normalizer", "pre_tokenizer", "decoder", "added_tokens")
    is_alike = all(given[part] == untrained[part] for part in parts)
    return not (is_alike and set(alphabet) <= set(vocabulary))


@functools.lru_cache(maxsize=1)
def _cached_tokenizer(folder: Path, _hash: str) -> Tokenizer:
    """A worker loads the tokenizer once. The hash tells apart those that shared a folder."""
    return load_tokenizer(folder)
