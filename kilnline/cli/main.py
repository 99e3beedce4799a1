"""Parses the command line and runs one subcommand."""

import argparse
import atexit
import gc
import importlib
import pkgutil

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
    return run_reporting_errors(lambda: arguments.run(arguments))
