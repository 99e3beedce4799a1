"""Check DVC's records and cached results, and clear what is damaged."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("project", nargs="?", type=Path, default=Path(), help="default: here")


def run(arguments: argparse.Namespace) -> None:
    from kilnline.runs.repair import repair

    repair(arguments.project.resolve())
    print("DVC's records and cache are sound; `dvc repro` makes anything that is missing")
