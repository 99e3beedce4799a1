"""The sweeps behind `kilnline run --minutes`: `python -m benchmarks.sizes SOURCE TERAFLOPS...`.

At each amount of work it trains the size that the rule chooses, and changes one thing at a time.
"""

import sys
from pathlib import Path

from kilnline.bench.inputs import Inputs
from kilnline.bench.text_race import trained
from kilnline.engine.devices import pick_device
from kilnline.lm.sizing import candidates, sized_for


def main(source: str, *teraflops: str) -> None:
    inputs = Inputs(Path(".kilnline/bench").resolve(), pick_device(), text_source=source)
    for work in (1e12 * float(amount) for amount in teraflops):
        chosen = sized_for("conv", work)
        sizes = candidates("conv", work)
        at = sizes.index(chosen)
        runs = {
            "the rule": (chosen, {}),
            "the rule, another seed": (chosen, {"seed": 1}),
            **({"smaller": (sizes[at - 1], {})} if at else {}),
            **({"larger": (sizes[at + 1], {})} if at + 1 < len(sizes) else {}),
            "half the batch": (chosen, {"batch_tokens": chosen.batch_tokens // 2}),
            "twice the batch": (chosen, {"batch_tokens": 2 * chosen.batch_tokens}),
            "llama": (sized_for("llama", work), {"architecture": "llama"}),
        }
        for name, (sized, changes) in runs.items():
            outcome = trained(inputs, sized, **changes)
            print(
                f"{work:.0e} FLOP, {name}: width {sized.shape.hidden}, {outcome.how}, "
                f"{outcome.seconds:.0f} s, {outcome.loss:.3f} bits per byte",
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
