"""Print every key of params.yaml with its default and meaning, and what this project sets."""

import argparse
import sys
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("word", nargs="?", metavar="WORD", help="such as text.train, or warmup")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")


def run(arguments: argparse.Namespace) -> None:
    from kilnline.core.errors import KilnlineError
    from kilnline.project.params import load_params
    from kilnline.project.reference import matching_keys, project_layers, reference

    branches = []
    if arguments.set or Path("params.yaml").exists():
        try:
            branches = list(load_params(Path.cwd(), arguments.set).branches.values())
        except KilnlineError as error:  # which is when the reference is needed most
            print(f"The project's own values are left out. {error}", file=sys.stderr)
    if arguments.word is not None:
        print(matching_keys(arguments.word, branches), end="")
        return
    print(reference(), end="")
    if branches:
        print(project_layers(branches), end="")
