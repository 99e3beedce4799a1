"""Flags that several commands share."""

import argparse


def add_device_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        choices=("cpu", "cuda", "mps"),
        help="where the model runs (cuda if present, or cpu)",
    )


def add_model_options(parser: argparse.ArgumentParser) -> None:
    add_device_option(parser)
    parser.add_argument(
        "--trust-remote-code", action="store_true", help="let the model's folder define its class"
    )
