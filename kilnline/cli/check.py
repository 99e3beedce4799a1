"""Validate params.yaml without running anything."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")


def run(arguments: argparse.Namespace) -> None:
    from kilnline.project.params import load_params

    params = load_params(Path.cwd(), arguments.set)
    print(f"params.yaml is valid: preset {params.preset}, branches {', '.join(params.branches)}")
