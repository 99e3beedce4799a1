"""List the runs that are kept by name."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(arguments: argparse.Namespace) -> None:
    from kilnline.core.locations import origin
    from kilnline.runs.records import RUNS, list_records
    from kilnline.scoring.evaluation import Cell, Table
    from kilnline.scoring.tables import plain_table

    rows: list[list[Cell]] = [
        [one.name, one.finished[:19].replace("T", " "), one.deployment, " ".join(one.overrides)]
        for one in list_records(origin())
    ]
    columns = ["name", "finished (UTC)", "deployment", "overrides"]
    print(plain_table(Table(f"Runs in {RUNS}", columns, rows)))
