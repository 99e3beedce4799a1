"""What a short run of a sweep costs, beside one import of torch: `python -m benchmarks.startup`."""

import statistics
import subprocess
import sys
import tempfile
import time

_ROUNDS = 3
_RUNS = 4
_IMPORT = "import torch; from transformers import LlamaForCausalLM"
_SMOKE = ("preset=smoke", "branches=[text]", "text.train.steps=10")


def seconds(folder: str, *arguments: str) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], cwd=folder, check=True, capture_output=True)
    return time.perf_counter() - start


def main() -> None:
    settings = [f"--set={change}" for change in _SMOKE]
    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        seconds(folder, "-m", "kilnline", "init", ".")
        seconds(folder, "-m", "kilnline", "run", *settings, "--target", "tokenize")
        for first in range(0, _ROUNDS * _RUNS, _RUNS):
            grid = f"text.train.seed={','.join(map(str, range(first, first + _RUNS)))}"
            run = seconds(folder, "-m", "kilnline", "sweep", grid, *settings) / _RUNS
            bare = seconds(folder, "-c", _IMPORT)
            ratios.append(run / bare)
            print(f"a run {run:.1f} s; the import {bare:.1f} s; ratio {run / bare:.2f}", flush=True)
    print(f"median ratio {statistics.median(ratios):.2f}")


if __name__ == "__main__":
    main()
