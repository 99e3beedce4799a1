"""The text recipe's sweeps: `python -m benchmarks.sizes SOURCE TERAFLOPS...`.

At each amount of work it trains the size that `kilnline run --minutes` chooses, with the laptop
preset's recipe, and then changes one thing at a time.
"""

import sys
from pathlib import Path
from typing import Any

from kilnline.bench.inputs import Inputs
from kilnline.bench.text_race import trained
from kilnline.engine.devices import pick_device
from kilnline.lm.settings import SAMPLED
from kilnline.lm.sizing import Sized, candidates, sized_for

SEEDS = (0, 1)


def variants(work: float) -> dict[str, tuple[Sized, dict[str, Any]]]:
    chosen = sized_for("llama", SAMPLED, work)
    sizes = candidates("llama", SAMPLED, work)
    at = sizes.index(chosen)
    runs: dict[str, tuple[Sized, dict[str, Any]]] = {
        "the recipe": (chosen, {}),
        "random initial weights": (chosen, {"init": "default"}),
        "the whole softmax, and a small vocabulary": (
            sized_for("llama", "cross_entropy", work),
            {"loss": "cross_entropy"},
        ),
        "the usual momentum and betas": (chosen, {"momentum": 0.95, "beta1": 0.9, "beta2": 0.95}),
        "conv": (sized_for("conv", SAMPLED, work), {"architecture": "conv"}),
    }
    if at > 0:
        runs["smaller"] = (sizes[at - 1], {})
    if at + 1 < len(sizes):
        runs["larger"] = (sizes[at + 1], {})
    return runs


def main(source: str, *teraflops: str) -> None:
    inputs = Inputs(Path(".kilnline/bench").resolve(), pick_device(), text_source=source)
    for work in (1e12 * float(amount) for amount in teraflops):
        for name, (sized, changes) in variants(work).items():
            outcomes = [trained(inputs, sized, seed=seed, **changes) for seed in SEEDS]
            seconds = min(outcome.seconds for outcome in outcomes)
            scores = " and ".join(f"{outcome.loss:.3f}" for outcome in outcomes)
            print(
                f"{work:.0e} FLOP, {name}: width {sized.shape.hidden}, {outcomes[0].how}, "
                f"{seconds:.0f} s, {scores} bits per byte",
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
