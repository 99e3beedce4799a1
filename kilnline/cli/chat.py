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


def run(arguments: argparse.Namespace) -> None:
    from kilnline.branches.text.sampling import reply
    from kilnline.core.text_files import is_undecoded
    from kilnline.tokens.bpe import options_of
    from kilnline.tokens.chat import ASSISTANT, SYSTEM, USER, ChatFormat, Turn

    model, tokenizer, sampling = sampler(arguments, "chat")
    if not options_of(tokenizer).get("chat_template"):
        raise KilnlineError(
            f"{arguments.model} has no chat template, so it only continues text. Use `kilnline "
            "generate`, or train it on conversations with text.model.checkpoint."
        )
    chat, turns = ChatFormat(tokenizer), [Turn(SYSTEM, arguments.system)] * bool(arguments.system)
    messages = _typed() if arguments.message is None else [arguments.message]
    for number, message in enumerate(filter(str.strip, messages)):
        turns.append(Turn(USER, message))
        if any(is_undecoded(turn.content) for turn in turns):
            raise KilnlineError("a message is not UTF-8 text. Set your terminal to UTF-8.")
        response, own = "", dataclasses.replace(sampling, seed=sampling.seed + number)
        for piece in reply(model, tokenizer, chat, turns, own):
            print(piece, end="", flush=True)
            response += piece
        print(flush=True)
        turns.append(Turn(ASSISTANT, response))


def _typed() -> Iterator[str]:
    """Only a terminal is prompted, so that piped output holds the responses alone."""
    if is_terminal := sys.stdin.isatty():
        print("Type a message and press Enter. Ctrl-D ends the conversation.", file=sys.stderr)
    with suppress(EOFError):
        while True:
            yield input("> " * is_terminal).removesuffix("\r")
