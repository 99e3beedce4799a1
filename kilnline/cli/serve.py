"""Serve the pipeline and sweep deployments, on a local Prefect server unless one is named."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--port", type=int, help="of the local server (4200, or any free one)")


def run(arguments: argparse.Namespace) -> None:
    from contextlib import nullcontext

    from flows.server import local_server, named_server
    from kilnline.core.locations import origin
    from kilnline.project.checks import check_project

    root = origin()
    params = check_project(root)
    with nullcontext() if named_server() else local_server(root, arguments.port) as local:
        from flows.deployments import serve  # now that Prefect's settings are in place

        serve(params, local)
