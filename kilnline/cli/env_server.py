"""Serve an environment over OpenEnv's HTTP and WebSocket."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--port", type=int, default=8000, help="0 takes a free one (8000)")
    parser.add_argument(
        "--host", default="127.0.0.1", help="any other lets in all who reach it (127.0.0.1)"
    )
    parser.add_argument(
        "--level", choices=("fixed", "varied"), default="fixed", help="of the audit (fixed)"
    )
    parser.add_argument(
        "--task", choices=("audit", "text"), default="audit", help="text: the example game (audit)"
    )
    parser.add_argument(
        "--source", metavar="MODULE:NAME", help="serve this class of the project instead"
    )


def run(arguments: argparse.Namespace) -> None:
    import asyncio

    from kilnline.branches.agent.connections import local_games
    from kilnline.branches.agent.environments import builtin_game
    from kilnline.branches.agent.openenv.server import serve

    games = local_games(arguments.source, builtin_game(arguments.task, arguments.level), "--source")
    games()  # a class that cannot work says so now
    name = arguments.source or f"the {arguments.task} environment"

    def announce(url: str) -> None:
        print(f"serving {name} at {url}; Ctrl-C stops it", flush=True)

    asyncio.run(serve(games, arguments.host, arguments.port, announce))
