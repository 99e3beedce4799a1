"""What a run shows in the UI: its report, scores, a loss curve, and a diff or a ranking."""

import re
from dataclasses import replace
from pathlib import Path

from prefect import get_run_logger
from prefect.artifacts import create_image_artifact, create_markdown_artifact

from flows.pages import address_of
from kilnline.compare.diff import compare
from kilnline.compare.ranking import Ranking, ranking_text
from kilnline.compare.render import as_markdown, loss_charts
from kilnline.compare.sources import open_run
from kilnline.core.files import write_text
from kilnline.project.layout import Layout
from kilnline.report.charts import COLOURS, Figure
from kilnline.report.page import line_picture, picture_address
from kilnline.runs.records import read_record
from kilnline.scoring.evaluation import read_evaluation
from kilnline.scoring.tables import escape_markdown, titled_markdown


def publish_run(kept: Path, previous: Path | None) -> None:
    """`kept` and `previous` are folders of named runs."""
    deployment = read_record(kept).deployment
    versions = [open_run(folder) for folder in (kept, previous) if folder]
    run = versions[0]
    for branch in run.branches:
        reports = Layout(kept, branch).reports
        if (reports / "index.html").is_file():
            title = f"The {branch} report of {kept.name}"
            _publish_page(reports / "index.html", title, _key(deployment, branch, "report"))
        if folder := run.locate(f"data/{branch}/evaluation"):
            evaluation = read_evaluation(folder)
            parts = [escape_markdown(evaluation.verdict), *map(titled_markdown, evaluation.tables)]
            create_markdown_artifact(
                "\n\n".join(parts), _key(deployment, branch, "metrics"), f"Scores of {branch}"
            )
        if run.locate(f"data/{branch}/model") and (charts := loss_charts(branch, versions)):
            chart, file = _in_one(charts), reports / "loss.svg"
            write_text(file, line_picture(chart))
            create_image_artifact(
                address_of(file) or picture_address(chart),
                _key(deployment, branch, "loss"),
                f"Training and validation loss of {branch}",
            )
    if previous:
        text = as_markdown(compare(versions[1], run))
        create_markdown_artifact(text, _key(deployment, "diff"), "Changes since the previous run")


def publish_ranking(ranking: Ranking, page: Path, deployment: str | None) -> None:
    _publish_page(page, f"The page of {ranking.sweep.name}", _key(deployment, "page"))
    text = ranking_text(ranking, "markdown")
    create_markdown_artifact(text, _key(deployment, "ranking"), "The sweep's runs and their scores")


def _publish_page(page: Path, title: str, key: str) -> None:
    get_run_logger().info(f"{title} is {page}")
    text = f"{escape_markdown(title)} is the file {escape_markdown(str(page))}"
    if address := address_of(page):
        text = f"[Open it in the browser]({address})\n\n{text}"
    create_markdown_artifact(text, key, title)


def _in_one(charts: list[Figure]) -> Figure:
    """Training, and then validation in the same colours with dashes."""
    series = [
        replace(one, name=f"{one.name}, {chart.title.lower()}", style=one.style + COLOURS * at)
        for at, chart in enumerate(charts)
        for one in chart.series
    ]
    return replace(charts[0], title="Loss", series=series)


def _key(*words: str | None) -> str:
    """Prefect allows only slugs, and shows the artifacts of one key as a history."""
    return re.sub(r"[^a-z0-9]+", "-", " ".join(filter(None, words)).lower()).strip("-")
