"""The text stages beside one bare pass of the tokenizer: `python -m benchmarks.text_stages SOURCE`.

The stages run as DVC runs them, each in a new process and with no shard or hash kept. The bare pass
has its documents in memory and keeps no ids.
"""

import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from kilnline.bench.projects import Project
from kilnline.branches.text.data.corpus import SPLITS, read_documents
from kilnline.core.processes import batches_by_size
from kilnline.tokens.bpe import load_tokenizer

_ROUNDS = 3


def timed(action: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - start


def run_stage(project: Project, stage: str) -> None:
    if project.start(stage).wait():
        sys.exit(f"{stage} failed")


def bare_seconds(data: Path) -> float:
    """The quicker of one call and many."""
    tokenizer = load_tokenizer(data / "tokenizer")
    texts = [text for split in SPLITS for text in read_documents(data / "dataset", split)]

    def encode(size: float) -> None:
        for batch in batches_by_size(texts, len, size):
            tokenizer.encode_batch_fast(batch, add_special_tokens=False)

    return min(timed(encode, size) for size in (2**20, float("inf")))


def main(source: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        settings = (f"text.source={Path(source).resolve()}", "text.tokenizer.vocab_size=4096")
        project = Project.created(Path(folder), "text", *settings)
        ratios = []
        for _ in range(_ROUNDS):
            shutil.rmtree(project.root / ".kilnline", ignore_errors=True)
            ours = {
                stage: timed(run_stage, project, stage)
                for stage in ("ingest", "tokenizer", "tokenize")
            }
            bare = bare_seconds(project.root / "data/text")
            ratios.append(sum(ours.values()) / bare)
            times = ", ".join(f"{stage} {seconds:.1f} s" for stage, seconds in ours.items())
            print(f"{times}; bare pass {bare:.1f} s; ratio {ratios[-1]:.2f}", flush=True)
    print(f"median ratio {statistics.median(ratios):.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
