"""`text.data.transform`: the user's own step, which changes or drops each training document.

It runs last, on the finished training split. So what is held out, what is dropped from that as a
repeat, and where its cap falls are all decided without it, and runs with and without it compare.
"""

import json
import os
import pickle
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kilnline.branches.text.data.corpus import CorpusFile
from kilnline.branches.text.sources import transform_process
from kilnline.branches.text.sources.corpora import Corpus
from kilnline.branches.text.sources.parts import PART_BYTES
from kilnline.branches.text.sources.splitting import ShardFile
from kilnline.branches.text.sources.transform_process import KEY, RESULT_FILE, Order
from kilnline.core.errors import KilnlineError
from kilnline.core.files import content_hash
from kilnline.core.processes import batches_by_size
from kilnline.shards.cache import Job, Shards


def transformed(
    files: Sequence[ShardFile], corpus: Corpus, held_out: Sequence[CorpusFile], shards: Shards
) -> list[ShardFile]:
    """Return the training files after the corpus's transform, and count what it did in its notes.

    `held_out` is the validation text of every corpus in the mixture. The hash of the user's code
    is part of each shard's name through `shards.code`.
    """
    settings = corpus.settings
    assert settings.transform
    held_hashes = [content_hash(file.path) for file in held_out]
    method = [settings.transform, settings.options, settings.max_characters, held_hashes]
    # They tell a plug-in's process which files it may read. A cluster's workers lack them.
    variables = {name: value for name, value in os.environ.items() if name.startswith("KILNLINE_")}
    jobs = []
    for batch in batches_by_size(files, lambda stored: stored.file.size, PART_BYTES):
        order = Order(
            settings=settings,
            files=[_absolute(file) for file, _ in batch],
            held_out=[_absolute(file) for file in held_out],
            tracked_code=list(shards.code),
            seed=int(batch[0].hash[:8], 16),
        )
        key = [method, [stored.hash for stored in batch]]
        jobs.append(Job((order, Path.cwd(), variables), key, 1))
    kept = []
    for shard in shards.map(transform_shard, jobs, "transform", "shard"):
        corpus.notes.update(shard.result["notes"])
        for name, documents, size in shard.result["files"]:
            file = CorpusFile(shard.folder / name, documents, size)
            kept.append(ShardFile(file, shard.hashes[name]))
    return kept


def transform_shard(job: tuple[Order, Path, dict[str, str]], folder: Path) -> dict[str, Any]:
    """Run one shard's transform in a new process, in the project's folder.

    A Dask worker lives elsewhere and outlasts the run, so importing the plug-in into it would keep
    an earlier run's code. A new process also keeps one shard's state from reaching the next, which
    would make the result depend on the number of workers.
    """
    order, root, variables = job
    status = subprocess.run(
        [sys.executable, "-m", transform_process.__name__, str(folder.absolute())],
        input=pickle.dumps(order),
        cwd=root,
        env=os.environ | variables | {"PYTHONHASHSEED": "0"},
        check=False,
    ).returncode
    result_file = folder / RESULT_FILE
    if not result_file.is_file():
        raise KilnlineError(
            f"{KEY}: the process that ran {order.settings.transform} ended with status {status}. "
            "If it ran out of memory, lower runtime.workers and run again."
        )
    result = json.loads(result_file.read_bytes())
    result_file.unlink()
    if "error" in result:
        raise KilnlineError(result["error"])
    return result


def _absolute(file: CorpusFile) -> CorpusFile:
    return file._replace(path=file.path.absolute())
