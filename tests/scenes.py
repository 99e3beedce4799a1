"""Small simulated scenes, and packed sources made of them."""

from kilnline.branches.physics.simulation.simulator import Order, simulate
from kilnline.branches.physics.sources.packing import scene_text, write_archive

FRAMES = 95


def simulated(name, number=0, frames=FRAMES):
    return simulate(Order("test", name, number, 0, frames))


def write_packed(root, splits, frames=FRAMES):
    """`splits` maps train and val to {type: scene numbers}."""
    for split, types in splits.items():
        for name, numbers in types.items():
            texts = [
                (f"{name}/0/scene_{n}.jsonl", scene_text(simulated(name, n, frames)))
                for n in numbers
            ]
            write_archive(root / split / f"{name}.tar.gz", texts)
    return root
