"""Print the scores of the last run, whether they are out of date, and where its reports are."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("project", nargs="?", type=Path, default=Path(), help="default: here")


def run(arguments: argparse.Namespace) -> None:
    from contextlib import chdir

    from kilnline.project.absent import absence_notes
    from kilnline.project.layout import Layout
    from kilnline.project.params import load_params
    from kilnline.report.branch import closing_words
    from kilnline.runs.freshness import out_of_date_note

    params = load_params(arguments.project)
    with chdir(arguments.project):  # where relative paths start
        root = Path.cwd()
        for note in absence_notes(params.branches.values()):
            print(note)
        is_workspace = (root / "dvc.yaml").is_file()  # a named run's folder is a finished record
        notes = {
            branch: out_of_date_note(root, params, branch) if is_workspace else None
            for branch in params.branches
        }
    for branch in params.branches:
        paths = Layout(arguments.project, branch)
        if notes[branch] and paths.evaluation.exists():
            print(f"warning: {notes[branch]}\n")
        print(closing_words(branch, paths.evaluation, paths.model))
        print(f"model:  {paths.export}\nreport: {paths.reports / 'index.html'}")
