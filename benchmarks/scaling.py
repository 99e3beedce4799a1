"""How time and memory grow with ten times the work: `python -m benchmarks.scaling [CASE...]`.

Memory is the peak of the resident sizes of a command's processes, added up.
"""

import contextlib
import itertools
import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil

from kilnline.bench.ingest import write_shards
from kilnline.bench.projects import Project
from kilnline.branches.physics.simulation.sketch import Sketch
from kilnline.branches.physics.sources.packing import scene_text, write_archive
from kilnline.branches.text.sources.standard_library import standard_library_prose
from kilnline.scoring.evaluation import Cell, Table
from kilnline.scoring.tables import markdown_table

Figures = tuple[float, float]  # seconds and megabytes
_FIRST_STAGES = ("ingest", "tokenizer", "tokenize")


def measure(project: Project) -> Iterator[Figures]:
    for stage in _FIRST_STAGES:
        start = time.perf_counter()
        peak = 0
        process = project.start(stage)
        watched = psutil.Process(process.pid)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = (watched, *watched.children(recursive=True))
                peak = max(peak, sum(member.memory_info().rss for member in family))
            time.sleep(0.1)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, process.args)
        yield time.perf_counter() - start, peak / 2**20


def builtin(folder: Path, factor: int) -> tuple[str, list[str]]:
    """480 and 4,800 simulated scenes."""
    return "physics", [f"physics.data={{train_per_type: {20 * factor}, random_scenes: 0}}"]


def packed(folder: Path, factor: int) -> tuple[str, list[str]]:
    """3,072 and 30,720 scenes of 91 frames, in archives."""
    write_shards(folder / "source", 32 * factor, frames=91)
    changes = [
        "physics.data={train_per_type: 99999, frames: 91}",
        "physics.tokenizer.max_scenes=500",
    ]
    return "physics", ["physics.source=source", *changes]


def bodies(folder: Path, factor: int) -> tuple[str, list[str]]:
    """12 scenes of 60 and of 600 falling discs."""
    for split, seeds in (("train", range(10)), ("val", range(10, 12))):
        texts = []
        for seed in seeds:
            sketch = Sketch(np.random.default_rng(seed))
            sketch.tub()
            for at in range(60 * factor):
                sketch.disc(
                    (sketch.around(30 + 25 * (at % 30), 2), 70 + 25 * (at // 30)),
                    10,
                    sketch.mixed(1, 3),
                )
            texts.append((f"{seed}.jsonl", scene_text(sketch.simulate("rain", 200))))
        write_archive(folder / "source" / split / "rain.tar.gz", texts)
    return "physics", [
        "physics.source=source",
        "physics.data={train_per_type: 10, val_per_type: 2}",
    ]


def text(folder: Path, factor: int) -> tuple[str, list[str]]:
    """One JSON lines file of 100 MB and of 1 GB: the builtin documents, each with a new number."""
    documents = enumerate(itertools.cycle(list(standard_library_prose())))
    with (folder / "source.jsonl").open("wb") as file:
        while file.tell() < factor * 10**8:
            number, document = next(documents)
            file.write(json.dumps({"text": f"{number} {document}"}).encode() + b"\n")
    return "text", ["text.tokenizer.vocab_size=16384", "text.source=source.jsonl"]


CASES = {case.__name__: case for case in (builtin, packed, bodies, text)}


def main(names: list[str]) -> None:
    rows: list[list[Cell]] = []
    for name in names or CASES:
        sizes = []
        for factor in (1, 10):
            folder = Path(tempfile.mkdtemp())
            branch, changes = CASES[name](folder, factor)
            if branch == "physics":
                changes.append("physics.tokenizer.codec=kicks")
            sizes.append(list(measure(Project.created(folder, branch, "preset=smoke", *changes))))
            print(f"{name} x{factor}: {np.round(sizes[-1], 1).tolist()}", file=sys.stderr)
            files = [*folder.glob("data/*/*/*"), *folder.glob(".kilnline/shards/*/*/*/*")]
            # By inode, so that a file with several links counts once.
            used = {status.st_ino: status.st_size for status in map(Path.stat, files)}
            print(f"{sum(used.values()) / 1e6:,.0f} MB of outputs and shards", file=sys.stderr)
            shutil.rmtree(folder)
        for stage, small, large in zip(_FIRST_STAGES, *sizes, strict=True):
            rows.append([name, stage])
            for before, after in zip(small, large, strict=True):
                rows[-1] += [f"{before:.1f} to {after:.1f}", round(after / before, 2)]
    print(markdown_table(Table("", ["case", "stage", "seconds", "times", "MB", "times"], rows)))


if __name__ == "__main__":
    main(sys.argv[1:])
