"""Scores and export -> one page."""

from typing import Any

from kilnline.core.files import write_text
from kilnline.project.stage import Stage
from kilnline.report.branch import branch_page


def run(stage: Stage[Any]) -> None:
    paths = stage.paths
    write_text(paths.reports / "index.html", branch_page(paths.evaluation, paths.export))
