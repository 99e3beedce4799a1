"""Parses the command line and runs one subcommand."""

import argparse
import atexit
import gc
import importlib
import os
import pkgutil
import select
import signal
import sys

import kilnline.cli
from kilnline.core.errors import run_reporting_errors
from kilnline.core.packages import switch_off_telemetry


def build_parser() -> argparse.ArgumentParser:
    """Make a subcommand of each module here, from its docstring, `add_arguments` and `run`."""
    parser = argparse.ArgumentParser(prog="kilnline", description=kilnline.__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for found in pkgutil.iter_modules(kilnline.cli.__path__):
        if found.name not in ("main", "options"):
            module = importlib.import_module(f"kilnline.cli.{found.name}")
            name = found.name.replace("_", "-")
            command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser


def main(argv: list[str] | None = None) -> int:
    """Run the command in `argv`, or else this process's own. Return its exit status."""
    if argv is None:
        # Importing DVC or torch makes very many lasting objects, which take seconds to scan for
        # garbage, also at exit.
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
    arguments = build_parser().parse_args(argv)
    switch_off_telemetry()
    return run_reporting_errors(lambda: _run(arguments))


def _run(arguments: argparse.Namespace) -> int | None:
    """Run the command. If it is piped into one that exits early, such as `head`, end quietly."""
    try:
        status = arguments.run(arguments)
        print(end="", flush=True)  # unlike sys.stdout.flush(), this works with no stdout at all
    except BrokenPipeError:
        if not _is_output_closed():  # then it was some other pipe or a socket
            raise
        # Python flushes stdout again at exit, which must not fail too.
        devnull = os.open(os.devnull, os.O_WRONLY)
        os.dup2(devnull, sys.stdout.fileno())
        return 128 + signal.SIGPIPE  # the status that a shell gives for a broken pipe
    return status


def _is_output_closed() -> bool:
    output = select.poll()
    output.register(1, select.POLLERR | select.POLLHUP)
    return bool(output.poll(0))
