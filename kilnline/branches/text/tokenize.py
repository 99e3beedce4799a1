"""The tokenizer and tokenize stages. A document's tokens are <bos>, its text and <eos>.

A conversation's are what the chat template writes.
"""

import functools
import hashlib
import itertools
import json
import sys
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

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
from kilnline.branches.text.data.settings import TokenizerSettings
from kilnline.branches.text.data.unseen import unseen_in
from kilnline.branches.text.given_tokenizer import encode_losslessly, read_given
from kilnline.branches.text.packing import Packer, document_lengths
from kilnline.core.errors import KilnlineError
from kilnline.core.hashes import file_hashes
from kilnline.core.locations import local_path
from kilnline.core.processes import batches_by_size
from kilnline.lm.locate import find_model
from kilnline.scoring.lineage import Lineage, inherit_lineage, read_lineage
from kilnline.shards.cache import Job, Shards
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
from kilnline.tokens.chat import PLAIN_TEMPLATE, ChatFormat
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
_SAMPLED_FILES = 32  # at least
_LIGHT_BYTES = 2**23


class _Order(NamedTuple):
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

    def evenly(size: float) -> list[str]:
        """As much from each corpus of a mixture, whatever their weights."""
        sources = by_source(files).values()
        return [text for own in sources for text in sample(own, size / len(sources), settings.seed)]

    if checkpoint:
        tokenizer, measured = _of_checkpoint(checkpoint, folder), evenly(_MEASURED_BYTES)
    elif path := local_path(settings.file):
        tokenizer, measured = read_given(path), evenly(_MEASURED_BYTES)
        begin_with_bos(tokenizer)
    else:
        size = max(_LEAST_SAMPLE_BYTES, _SAMPLE_BYTES_A_TOKEN * settings.vocab_size)
        texts = evenly(settings.sample_megabytes * 1e6 if settings.sample_megabytes else size)
        tokenizer = train_bpe(texts, settings.vocab_size)
        measured = texts[:: int(sum(map(len, texts)) // _MEASURED_BYTES) + 1]
        begin_with_bos(tokenizer)
    if has_conversations(corpus) and not options_of(tokenizer).get("chat_template"):
        set_options(tokenizer, chat_template=PLAIN_TEMPLATE)
    spans = encode_documents(tokenizer, measured)
    lengths = [int(size) for span in spans for size in document_lengths(span.flags)]
    save_tokenizer(tokenizer, folder)
    statistics = length_statistics(lengths, tokenizer.get_vocab_size(), "document")
    total = sum(file.documents for file in files)
    return statistics | {"n_train_documents": total, "n_measured_documents": len(lengths)}


def _of_checkpoint(name: str, output: Path) -> Tokenizer:
    folder, commit = find_model(name, "text", _CHECKPOINT, weights=())
    if (folder / "codec.json").exists():
        raise KilnlineError(f"{_CHECKPOINT}: {name} is a physics model. Give one that reads text.")
    inherit_lineage(folder, commit, output)
    print(f"the tokenizer is that of {name}, whatever text.tokenizer says", file=sys.stderr)
    return open_tokenizer(folder, f"{_CHECKPOINT}: {name}")


def sample(files: list[CorpusFile], most_bytes: float, seed: int) -> Iterator[str]:
    """About so many bytes of documents. Of a very large corpus, only some files are opened."""
    rng = np.random.default_rng(seed)
    order = rng.permutation(len(files))
    sizes = np.cumsum([files[at].size for at in order])
    count = min(len(files), max(_SAMPLED_FILES, int(sizes.searchsorted(8 * most_bytes)) + 1))
    share = most_bytes / sizes[count - 1]
    for number, at in enumerate(sorted(order[:count])):
        chosen = rng.random(files[at].documents) < share
        chosen[0] |= number == 0 and not chosen.any()
        yield from files[at].read(chosen)


def write_tokens(
    corpus: Path, tokenizer_folder: Path, block_size: int, shards: Shards, folder: Path
) -> int:
    """Write both splits, and return the number of training tokens."""
    tokenizer = load_tokenizer(tokenizer_folder)
    pad, size = special_ids(tokenizer)[0], tokenizer.get_vocab_size()
    stored = (tokenizer_folder / name for name in (TOKENIZER_FILE, CONFIG_FILE, TEMPLATE_FILE))
    own = " ".join(file_hashes([file for file in stored if file.exists()], linked=True))
    packers = {split: Packer(block_size, pad) for split in SPLITS}
    sources: dict[str, Source] = {}
    kept = _kept_for_validation(corpus, read_lineage(tokenizer_folder))

    def spans(split: str) -> Iterator[Span]:
        files, packer = corpus_files(corpus, split), packers[split]
        hashes = file_hashes([file.path for file in files], linked=True)
        jobs = [
            Job(
                _Order(
                    file._replace(path=file.path.absolute()),
                    tokenizer_folder.absolute(),
                    own,
                    split == "val",
                    kept.get(file),
                ),
                [digest, file.documents, own, split, tokenizers.__version__, _hash(kept.get(file))],
                -(-file.size // 10**6),
            )
            for file, digest in zip(files, hashes, strict=True)
        ]
        light = sum(file.size for file in files) < _LIGHT_BYTES
        made = shards.map(encode_file, jobs, f"tokenize {split}", "MB", light=light)
        for name, pairs in itertools.groupby(zip(files, made, strict=True), lambda p: p[0].source):
            first_row, before = packer.rows, packer.tokens
            for _, shard in pairs:
                tokens = np.fromfile(shard.folder / "tokens", token_type(size))
                flags = zlib.decompress((shard.folder / "flags").read_bytes())
                yield from packer.add(Span(tokens, np.frombuffer(flags, np.uint8)))
            if name:  # no row holds two corpora of a mixture
                yield packer.end_row()
            if name and split == "train":
                sources[name] = Source(first_row, packer.rows - first_row, packer.tokens - before)

    # Validation goes first, so that a tokenizer which cannot score it is refused at once.
    splits = {split: spans(split) for split in reversed(SPLITS)}
    write_token_files(folder, splits, block_size, size, pad)
    if sources:
        record_sources(folder, sources)
    if (tokens := packers["train"].tokens) <= block_size:
        raise KilnlineError(
            f"text.tokenize.block_size: the corpus has {tokens} training tokens, less than one "
            f"block of {block_size}. Give more text, or lower the block size."
        )
    if too_long := [length for packer in packers.values() for length in packer.too_long]:
        print(
            f"warning: {len(too_long):,} conversations are longer than a row, so their responses "
            f"see only part of what comes before. The longest needs a text.tokenize.block_size of "
            f"{max(too_long):,}.",
            file=sys.stderr,
        )
    return tokens


def _kept_for_validation(corpus: Path, lineage: Lineage) -> dict[CorpusFile, bytes]:
    """For each file that loses documents, a byte for each of them, which is 1 if it stays."""
    kept = {}
    for file in corpus_files(corpus, "val") if lineage.records else ():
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


def _nothing_held_out(file: CorpusFile) -> str:
    place, key = "", "text.data.validation"
    if file.source:
        place, key = f" of {file.source}", "`data: {validation: PATH}` in that entry of text.source"
    return (
        f"{_CHECKPOINT}: this model, or one that it started from, was trained on all "
        f"{file.documents:,} validation documents{place}, so they are dropped and none is left to "
        f"score on. Set {key} to text that none of those runs trained on, such as their own "
        "validation file."
    )


def _hash(content: bytes | None) -> str | None:
    return None if content is None else hashlib.sha256(content).hexdigest()


def encode_file(order: _Order, folder: Path) -> None:
    tokenizer, flags = _loaded(order.tokenizer, order.tokenizer_hash), []
    documents = order.file.read(None if order.kept is None else map(bool, order.kept))
    with (folder / "tokens").open("wb") as file:
        for span in encode_documents(tokenizer, documents, is_scored=order.is_scored):
            file.write(span.tokens.tobytes())
            flags.append(span.flags)
    (folder / "flags").write_bytes(zlib.compress(b"".join(one.tobytes() for one in flags), 1))


def encode_documents(
    tokenizer: Tokenizer, documents: Iterable[str], *, is_scored: bool = False
) -> Iterator[Span]:
    """Whole documents. All but <bos> is predicted, or of a conversation its responses."""
    (_, bos, eos), dtype = special_ids(tokenizer), token_type(tokenizer.get_vocab_size())
    for is_chat, alike in itertools.groupby(documents, lambda one: isinstance(one, Conversation)):
        for batch in batches_by_size(alike, len, _BATCH_CHARACTERS):
            if is_chat:
                if _needs_check(tokenizer):
                    encode_losslessly(tokenizer, batch, is_scored=is_scored)
                chats = (one.turns for one in batch if isinstance(one, Conversation))
                rows, marks = zip(*map(_chat(tokenizer).encode, chats), strict=True)
                flags = np.concatenate(marks).astype(np.uint8) * np.uint8(TARGET)
            else:
                rows = tuple([bos, *ids, eos] for ids in _encoded(tokenizer, batch, is_scored))
                flags = np.full(sum(map(len, rows)), TARGET, np.uint8)
            flags[np.cumsum([0, *map(len, rows[:-1])])] = START
            yield Span(np.fromiter(itertools.chain.from_iterable(rows), dtype), flags)


def _encoded(tokenizer: Tokenizer, texts: list[str], is_scored: bool) -> list[list[int]]:
    if _needs_check(tokenizer):
        return encode_losslessly(tokenizer, texts, is_scored=is_scored)
    return [one.ids for one in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]


@functools.lru_cache(maxsize=1)
def _needs_check(tokenizer: Tokenizer) -> bool:
    """One that `train_bpe` built cannot lose text, and a checkpoint's cannot be refused."""
    if options_of(tokenizer).get(FOREIGN):
        return False
    stored, plain = (json.loads(one.to_str()) for one in (tokenizer, train_bpe([], 0)))
    vocab, alphabet = (one["model"].pop("vocab") for one in (stored, plain))
    for one in (stored, plain):
        one["model"].pop("merges", None)
    parts = ("model", "normalizer", "pre_tokenizer", "decoder", "added_tokens")
    return any(stored[part] != plain[part] for part in parts) or not set(alphabet) <= set(vocab)


_chat = functools.lru_cache(maxsize=1)(ChatFormat)


@functools.lru_cache(maxsize=1)
def _loaded(folder: Path, _digest: str) -> Tokenizer:
    return load_tokenizer(folder)
