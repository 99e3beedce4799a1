"""Write a scene store out in the public data set's packing, which `datasets` loads."""

import argparse
from pathlib import Path

from kilnline.core.errors import KilnlineError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("store", type=Path, help="a scene store, such as data/physics/dataset")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new folder")


def run(arguments: argparse.Namespace) -> None:
    from kilnline.branches.physics.sources.packing import pack_store
    from kilnline.core.files import atomic_folder

    out = arguments.out
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise KilnlineError(f"--out {out} already holds something. Choose a new folder.")
    with atomic_folder(out.resolve()) as folder:
        counts = pack_store(arguments.store, folder)
    print(f"wrote {counts['train']:,} training and {counts['val']:,} validation scenes to {out}")
