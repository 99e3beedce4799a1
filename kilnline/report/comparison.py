"""Runs beside each other on one page."""

from kilnline.report.page import render_page
from kilnline.scoring.evaluation import Chart, Table


def comparison_page(title: str, sections: list[tuple[str, list[Table], list[Chart]]]) -> str:
    """A self-contained page. A section is a heading, tables and charts; None is a missing value."""
    return render_page("comparison.html", ["charts.js"], title=title, sections=sections)
