"""Continue a prompt with a text model."""

import argparse
from typing import Any

from kilnline.cli.options import add_model_options

_OPTIONS = {
    "max_tokens": (int, "the most tokens to write (200)"),
    "temperature": (float, "0 always takes the likeliest token (0.8)"),
    "top_k": (int, "sample among this many tokens; 0 means all (0)"),
    "top_p": (float, "sample among tokens of this total probability (0.95)"),
    "seed": (int, "the same seed gives the same text (0)"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_sampling_arguments(parser)
    parser.add_argument("prompt")


def add_sampling_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="an export folder, a run's name or the Hub's OWNER/NAME")
    for name, (kind, meaning) in _OPTIONS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=kind, help=meaning)
    add_model_options(parser)


def sampler(arguments: argparse.Namespace, command: str) -> tuple[Any, Any, Any]:
    """Return the model that the arguments name, its tokenizer, and how to sample from it."""
    from kilnline.branches.text.models import open_model
    from kilnline.branches.text.sampling import Sampling
    from kilnline.config.schema import build
    from kilnline.engine.devices import pick_device

    options = {name: getattr(arguments, name) for name in _OPTIONS}
    given = {name: value for name, value in options.items() if value is not None}
    sampling = build(Sampling, given, command)
    model, tokenizer = open_model(
        arguments.model,
        pick_device(arguments.device, "--device"),
        trust_remote_code=arguments.trust_remote_code,
        branches=("text", "physics", "agent"),
    )
    return model, tokenizer, sampling


def run(arguments: argparse.Namespace) -> None:
    from kilnline.branches.text.sampling import generate

    model, tokenizer, sampling = sampler(arguments, "generate")
    print(arguments.prompt, end="", flush=True)
    for text in generate(model, tokenizer, arguments.prompt, sampling):
        print(text, end="", flush=True)
    print()
