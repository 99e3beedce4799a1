"""Make a project in a folder, or add what an existing one lacks and follow its branches."""

import argparse
import shlex
from pathlib import Path

from kilnline.project.kinds import KINDS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("--branch", choices=KINDS, help="write a project with this branch alone")


def run(arguments: argparse.Namespace) -> None:
    from kilnline.project.installation import create_project, update_pipeline

    for name in create_project(arguments.folder, arguments.branch):
        print(f"kept {name}, which differs from this release's. To take that, delete yours first.")
    for note in update_pipeline(arguments.folder):
        print(note)
    print(f"The project is ready:\n  cd {shlex.quote(str(arguments.folder))}\n  dvc repro")
