"""Scores and export -> one page."""

import html
from typing import Any

from kilnline.core.files import write_text
from kilnline.project.stage import Stage
from kilnline.scoring.evaluation import read_evaluation
from kilnline.scoring.tables import plain_table


def run(stage: Stage[Any]) -> None:
    evaluation = read_evaluation(stage.paths.evaluation)
    text = "\n\n".join([evaluation.verdict, *map(plain_table, evaluation.tables)])
    page = f'<!doctype html><meta charset="utf-8"><pre>{html.escape(text)}</pre>\n'
    write_text(stage.paths.reports / "index.html", page)
