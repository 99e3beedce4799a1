"""The data that benchmarks run on. It is made once, and can be copied to a barer machine."""

import hashlib
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from kilnline.bench.projects import Project
from kilnline.bench.rows import describe_hardware
from kilnline.branches.physics.codecs.corpora import corpus_of
from kilnline.branches.physics.data import settings as physics
from kilnline.branches.text.data import settings as text
from kilnline.branches.text.sources.ingest import ingest as ingest_text
from kilnline.branches.text.tokenize import write_tokenizer, write_tokens
from kilnline.config.runtime import Runtime
from kilnline.core.files import atomic_folder, read_json, write_json
from kilnline.shards.cache import open_shards

QUIET = Runtime(progress=False)
TEXT_BLOCK = 256
SCENE_BLOCK = 64
_CHOICE = "choice.json"
_TEXT = text.DataSettings(validation_megabytes=0.5)
_SCENES = physics.DataSettings(train_per_type=40, val_per_type=2, random_scenes=700)


def laptop_settings(branch: str) -> Any:
    """Return a branch's settings as a new project has them."""
    with tempfile.TemporaryDirectory() as folder:
        return Project.created(Path(folder), branch, "preset=laptop").settings


def _digest(values: tuple[object, ...]) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:8]


@dataclass(frozen=True)
class Inputs:
    folder: Path
    device: torch.device
    peer_seconds: float = 300.0
    text_source: str = "builtin"
    gpu_parts: tuple[str, ...] = ()

    def rows(self, on_a_cpu: int) -> int:
        """Return a batch size that keeps the device busy."""
        return on_a_cpu if self.device.type == "cpu" else 16 * on_a_cpu

    def made(self, name: str, make: Callable[[Path], object]) -> Path:
        """Return the folder of this name, which `make` fills the first time."""
        if not (self.folder / name).exists():
            with atomic_folder(self.folder / name) as folder:
                make(folder)
        return self.folder / name

    def peer_choice(self, name: str, search: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """A peer's settings are searched for once, so a later race runs only the winner."""
        case = (name, describe_hardware(self.device), self.text_source, self.peer_seconds)
        kept = self.made(f"peer-{_digest(case)}", lambda new: write_json(new / _CHOICE, search()))
        return read_json(kept / _CHOICE)

    def corpus(self) -> Path:
        def read(folder: Path) -> None:
            with open_shards(QUIET) as shards:
                ingest_text(self.text_source, _TEXT, shards, folder)

        return self.made(f"corpus-{_digest((self.text_source, _TEXT))}", read)

    def text_tokens(self, vocab_size: int, block: int = TEXT_BLOCK) -> Path:
        """Return a folder of token files with their tokenizer."""
        corpus = self.corpus()

        def tokens(folder: Path) -> None:
            write_tokenizer(corpus, text.TokenizerSettings(vocab_size), folder)
            with open_shards(QUIET) as shards:
                write_tokens(corpus, folder, block, shards, folder)

        return self.made(f"{corpus.name}-tokens-{vocab_size}-{block}", tokens)

    def scenes(self) -> Path:
        def simulate(folder: Path) -> None:
            from kilnline.branches.physics.sources.ingest import ingest

            with open_shards(QUIET) as shards:
                ingest("builtin", _SCENES, shards, folder)

        return self.made("scenes", simulate)

    def scene_tokens(self, codec: str = physics.KICKS) -> Path:
        """Return a folder of token files with their tokenizer and their codec."""

        def tokens(folder: Path) -> None:
            settings = physics.TokenizerSettings(max_scenes=50, codec=codec)
            scene_corpus = corpus_of(codec)
            scene_corpus.write_tokenizer(self.scenes(), settings, QUIET, folder)
            with open_shards(QUIET) as shards:
                scene_corpus.write_tokens(self.scenes(), folder, SCENE_BLOCK, shards, folder)

        return self.made(f"scene-tokens-{codec}", tokens)
