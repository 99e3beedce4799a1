"""From packed shards to token files, beside the obvious way of doing it."""

import itertools
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import datasets
import numpy as np
from tokenizers import Tokenizer

from kilnline.bench.inputs import QUIET, SCENE_BLOCK, Inputs
from kilnline.bench.rows import Row, rate_row
from kilnline.bench.timing import alternate, burst
from kilnline.branches.physics.codecs.words.corpus import write_tokens
from kilnline.branches.physics.data.scene import HELD_OUT
from kilnline.branches.physics.data.settings import IMPULSES, DataSettings
from kilnline.branches.physics.simulation.recipes import RECIPES
from kilnline.branches.physics.simulation.simulator import Order, simulate
from kilnline.branches.physics.sources.ingest import ingest
from kilnline.branches.physics.sources.packing import scene_text, write_archive
from kilnline.shards.cache import open_shards
from kilnline.tokens.bpe import train_bpe

_TYPES = [name for name in RECIPES if name not in HELD_OUT]
_PER_TYPE = 4
# Each side gets one worker, and so one core.
_ALONE = replace(QUIET, workers=1)
_ONE_THREAD = {"TOKENIZERS_PARALLELISM": "false"}


def write_shards(folder: Path, copies: int, frames: int = 200) -> None:
    for split, name in [("val", "pinball"), *(("train", name) for name in _TYPES)]:
        orders = [Order(split, name, number, 0, frames) for number in range(_PER_TYPE)]
        members = (
            (f"{name}/0/{order.number}.jsonl", scene_text(simulate(order))) for order in orders
        )
        write_archive(folder / split / f"{name}.tar.gz", members)
    for name, copy in itertools.product(_TYPES, range(1, copies)):
        shutil.copyfile(
            folder / "train" / f"{name}.tar.gz", folder / "train" / f"{name}-{copy}.tar.gz"
        )


def scenes_per_second(inputs: Inputs) -> Iterator[Row]:
    shards = inputs.made("archives", lambda at: write_shards(at, 1))
    tokenizer_folder = inputs.scene_tokens(IMPULSES)
    archives = [str(shards / "train" / f"{name}.tar.gz") for name in _TYPES]
    tokenizer = train_bpe(itertools.islice(_decimal_texts(archives), 8), 512)
    count = _PER_TYPE * len(_TYPES)
    with tempfile.TemporaryDirectory() as scratch, patch.dict(os.environ, _ONE_THREAD):

        def ours() -> None:
            folder = Path(tempfile.mkdtemp(dir=scratch))
            with open_shards(_ALONE) as fresh:
                ingest(str(shards), DataSettings(train_per_type=_PER_TYPE), fresh, folder)
                write_tokens(folder, tokenizer_folder, SCENE_BLOCK, fresh, folder)

        bursts = {
            "ours": burst(ours, count, inputs.device),
            "peer": burst(
                lambda: _peer(archives, tokenizer, Path(scratch, "peer")), count, inputs.device
            ),
        }
        rates = alternate(bursts, rounds=2)
    note = (
        "one worker each, on the same archives; the texts differ: ours parses every frame and "
        "writes a sample of the impulses, and the peer writes every frame in decimals"
    )
    yield rate_row("ingest", "scenes/s", rates["ours"], rates["peer"], note)


def _peer(archives: list[str], tokenizer: Tokenizer, output: Path) -> None:
    texts = _decimal_texts(archives)
    with output.open("wb") as file:
        while batch := list(itertools.islice(texts, 16)):
            for encoding in tokenizer.encode_batch_fast(batch):
                file.write(np.array(encoding.ids, np.uint16).tobytes())


def _decimal_texts(archives: list[str]) -> Iterator[str]:
    for row in datasets.load_dataset(
        "webdataset", data_files=archives, split="train", streaming=True
    ):
        frames = map(json.loads, row["jsonl"].splitlines()[1:])
        yield "\n".join(
            f"{body['id']}: pos=({body['position']['x']:.4f}, {body['position']['y']:.4f}) "
            f"vel=({body['velocity']['x']:.4f}, {body['velocity']['y']:.4f})"
            for frame in frames
            for body in frame["objects"]
        )
