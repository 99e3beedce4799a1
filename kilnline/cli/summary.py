"""Print the scores of the last run, and where its reports are."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("project", nargs="?", type=Path, default=Path(), help="default: here")


def run(arguments: argparse.Namespace) -> None:
    from kilnline.project.layout import Layout
    from kilnline.project.params import load_params
    from kilnline.scoring.evaluation import read_evaluation
    from kilnline.scoring.tables import plain_table

    for branch in load_params(arguments.project).branches:
        paths = Layout(arguments.project, branch)
        evaluation = read_evaluation(paths.evaluation)
        print(f"\n{branch}: {evaluation.verdict}\n\n{plain_table(evaluation.tables[0])}\n")
        print(f"model:  {paths.export}\nreport: {paths.reports / 'index.html'}")
