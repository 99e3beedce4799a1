"""Talk to a model that has a chat template. Each line of input is one message."""

import argparse
import dataclasses
import sys
from collections.abc import Iterator
from contextlib import suppress

from kilnline.cli.generate import add_sampling_arguments, sampler
from kilnline.core.errors import KilnlineError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_sampling_arguments(parser)
    # With nargs="?", Python 3.11 would refuse a message that follows a flag.
    parser.add_argument("message", metavar="[message]", help="answer it, and end").required = False
    parser.add_argument("--system", metavar="TEXT", help="a system message to begin with")
    parser.add_argument(
        "--no-think", action="store_true", help="ask a reasoning model to answer at once"
    )


def run(arguments: argparse.Namespace) -> None:
    from kilnline.branches.text.sampling import reply
    from kilnline.core.text_files import is_undecoded
    from kilnline.tokens.bpe import options_of
    from kilnline.tokens.turns import ASSISTANT, SYSTEM, USER, Turn

    model, tokenizer, sampling = sampler(arguments, "chat")
    if not options_of(tokenizer).get("chat_template"):
        raise KilnlineError(
            f"{arguments.model} has no chat template, so it only continues text. Use `kilnline "
            "generate`, or train it on conversations with text.model.checkpoint."
        )
    turns = [Turn(SYSTEM, arguments.system)] if arguments.system else []
    variables = {"enable_thinking": False} if arguments.no_think else {}
    messages = _typed() if arguments.message is None else [arguments.message]
    for number, message in enumerate(filter(str.strip, messages)):
        turns.append(Turn(USER, message))
        if any(is_undecoded(turn.content) for turn in turns):
            raise KilnlineError("a message is not UTF-8 text. Set your terminal to UTF-8.")
        reseeded = dataclasses.replace(sampling, seed=sampling.seed + number)
        response = ""
        for text in reply(model, tokenizer, turns, reseeded, variables):
            print(text, end="", flush=True)
            response += text
        print(flush=True)
        turns.append(Turn(ASSISTANT, response))


def _typed() -> Iterator[str]:
    """Yield each line of input. Only a terminal is prompted, so a pipe gets only responses."""
    prompt = ""
    if sys.stdin.isatty():
        prompt = "> "
        print("Type a message and press Enter. Ctrl-D ends the conversation.", file=sys.stderr)
    with suppress(EOFError):
        while True:
            yield input(prompt).removesuffix("\r")
