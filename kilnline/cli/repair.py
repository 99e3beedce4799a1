"""Clear damage from DVC's records and cache, and make dvc.yaml follow the branches."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("project", nargs="?", type=Path, default=Path(), help="default: here")


def run(arguments: argparse.Namespace) -> None:
    from kilnline.project.installation import update_pipeline
    from kilnline.runs.repair import repair

    root = arguments.project.resolve()
    repair(root)
    for note in update_pipeline(root):
        print(note)
    print("DVC's records and cache are sound; `dvc repro` makes anything that is missing")
