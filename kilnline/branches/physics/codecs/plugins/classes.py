"""A user's codec as a class, which brings its own examples and its own rollout."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from kilnline.branches.physics.codecs.plugins.code import CODEC_KEY, needed_by, warn_if_changed
from kilnline.branches.physics.data.scene import Scene
from kilnline.branches.physics.data.settings import CODEC_FILE, TokenizerSettings
from kilnline.branches.physics.data.store import SPLITS, SceneStore
from kilnline.config.runtime import Runtime
from kilnline.core.errors import KilnlineError
from kilnline.core.formats import Format
from kilnline.core.plugins import load_plugin, pointing_into_plugins
from kilnline.tokens.bpe import (
    begin_with_bos,
    length_statistics,
    load_tokenizer,
    save_tokenizer,
    special_ids,
    train_bpe,
)
from kilnline.tokens.packed import START, TARGET, Span, write_token_files

CLASS_CODEC = Format("kilnline-plugin-codec", 1)


class ClassCodec:
    def __init__(self, name: str, key: str = CODEC_KEY) -> None:
        self._plugin = load_plugin(name, key)
        self._codec = self._plugin()
        for method in ("documents", "predict"):
            if not callable(getattr(self._codec, method, None)):
                raise self._plugin.error(f"has no method `{method}`. A codec needs it.")

    @classmethod
    def of(cls, settings: TokenizerSettings) -> "ClassCodec":
        return cls(settings.codec)

    def save(self, folder: Path) -> None:
        CLASS_CODEC.write(folder / CODEC_FILE, {"name": self._plugin.name})

    @classmethod
    def load(cls, folder: Path) -> "ClassCodec":
        stored = CLASS_CODEC.read(folder / CODEC_FILE)
        codec = cls(stored["name"], needed_by(folder))
        warn_if_changed(stored, folder)
        return codec

    def documents(self, scene: Scene) -> list[tuple[str, str]]:
        """Return the scene's (prompt, answer) pairs. Only the answers are trained on."""
        with pointing_into_plugins():
            pairs = list(self._codec.documents(scene) or ())
        for pair in pairs:
            match pair:
                case (str(), str()):
                    continue
            raise self._plugin.error(
                f"gave {pair!r:.60} from `documents`. Give (prompt, answer) pairs of text."
            )
        return pairs

    def predict(
        self, complete: Callable[[Sequence[str]], list[str]], scenes: Sequence[Scene], frames: int
    ) -> list[np.ndarray]:
        with pointing_into_plugins():
            returned = self._codec.predict(complete, scenes, frames)
            predictions = [np.asarray(states, float) for states in returned]
        expected = [(frames, len(scene.bodies), 6) for scene in scenes]
        if [states.shape for states in predictions] != expected:
            raise self._plugin.error(
                "gave other shapes from `predict`. Give one (frames, bodies, 6) array a scene."
            )
        return predictions


def write_tokenizer(
    dataset: Path,
    settings: TokenizerSettings,
    _: Runtime,
    folder: Path,
    given: Tokenizer | None = None,
) -> dict[str, int]:
    """Train the BPE on the codec's text, or keep the given one. Return its statistics."""
    store = SceneStore(dataset, "train")
    codec = ClassCodec.of(settings)
    span = store.first(settings.max_scenes)
    tokenizer = given
    if tokenizer is None:
        pairs = (pair for scene in store.read(span) for pair in codec.documents(scene))
        tokenizer = train_bpe((text for pair in pairs for text in pair), settings.vocab_size)
        begin_with_bos(tokenizer)
    save_tokenizer(tokenizer, folder)
    codec.save(folder)
    lengths = []
    for scene in store.read(span):
        documents = _encoded(tokenizer, codec.documents(scene))
        lengths.append(sum(len(document.tokens) for document in documents))
    return length_statistics(lengths, tokenizer.get_vocab_size(), "scene")


def write_tokens(
    dataset: Path, tokenizer_folder: Path, block_size: int, _: object, folder: Path
) -> dict[str, int]:
    """Write both splits, and return the training split's counts."""
    tokenizer = load_tokenizer(tokenizer_folder)
    codec = ClassCodec.load(tokenizer_folder)
    pad = special_ids(tokenizer)[0]

    def rows(split: str) -> Iterator[Span]:
        """Yield the documents, with padding wherever one would cross into the next row."""
        used = 0
        for scene in SceneStore(dataset, split).read():
            for document in _encoded(tokenizer, codec.documents(scene)):
                size = len(document.tokens)
                if size > block_size:
                    raise KilnlineError(
                        f"physics.tokenize.block_size: the codec wrote a document of {size} "
                        f"tokens for a {scene.type} scene. Set it to {size} or more."
                    )
                if used + size > block_size:
                    yield Span(np.full(block_size - used, pad), np.full(block_size - used, START))
                    used = 0
                used += size
                yield document
        if not used:
            raise KilnlineError(
                f"physics.tokenizer.codec: it wrote no document for the {split} scenes. Check it."
            )

    splits = {split: rows(split) for split in SPLITS}
    return write_token_files(folder, splits, block_size, tokenizer.get_vocab_size(), pad)["train"]


def _encoded(tokenizer: Tokenizer, pairs: list[tuple[str, str]]) -> Iterator[Span]:
    """Yield each pair as <bos>, prompt, answer and <eos>, with a loss on the last two."""
    _, bos, eos = special_ids(tokenizer)
    texts = [text for pair in pairs for text in pair]
    ids = [
        encoding.ids for encoding in tokenizer.encode_batch_fast(texts, add_special_tokens=False)
    ]
    for prompt, answer in zip(ids[::2], ids[1::2], strict=True):
        flags = [START] + [0] * len(prompt) + [TARGET] * (len(answer) + 1)
        yield Span(np.array([bos, *prompt, *answer, eos]), np.array(flags))
