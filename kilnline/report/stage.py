"""The report stage, which is the same for every kind."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kilnline.project.stage import Stage


def report(stage: "Stage[Any]") -> None:
    from kilnline.report.branch import write_report

    write_report(stage.paths.evaluation, stage.paths.export, stage.paths.reports)
