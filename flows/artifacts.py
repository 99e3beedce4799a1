"""What a run shows in the UI: its report, scores, a loss curve, and a diff or a ranking."""

import re
from dataclasses import replace
from pathlib import Path

from prefect import get_run_logger
from prefect.artifacts import create_image_artifact, create_markdown_artifact

from flows.pages import address_of, served_base
from kilnline.compare.diff import compare
from kilnline.compare.links import Side, compare_address
from kilnline.compare.ranking import Ranking, ranking_text
from kilnline.compare.render import as_markdown, loss_charts
from kilnline.compare.sources import open_run
from kilnline.compare.version import Version
from kilnline.core.files import write_text
from kilnline.core.locations import origin
from kilnline.project.layout import Layout
from kilnline.report.charts import Figure
from kilnline.report.curves import told_apart
from kilnline.report.page import line_picture, picture_address
from kilnline.runs.records import RUNS, read_record
from kilnline.scoring.evaluation import read_evaluation
from kilnline.scoring.tables import escape_markdown, titled_markdown


def publish_runs_link(deployment: str | None) -> None:
    """Lead to the page of all runs. A flow run does this first, so that a failed one has it too."""
    text = "`kilnline runs --html runs.html`, in the project, writes a page of all runs."
    if base := served_base():
        text = f"[Open the page of all runs]({base}/) to see their scores and compare any of them."
    create_markdown_artifact(text, _key(deployment, "all runs"), "Every run and its score")


def publish_run(kept: Path, previous: Path | None) -> None:
    """Publish the run in the folder `kept`, and its diff against the run in `previous`."""
    deployment = read_record(kept).deployment
    run = open_run(kept)
    earlier = [open_run(previous)] if previous else []
    for branch in run.branches:
        reports = Layout(kept, branch).reports
        if (reports / "index.html").is_file():
            title = f"The {branch} report of {kept.name}"
            _publish_page(reports / "index.html", title, _key(deployment, branch, "report"))
        scores = run.locate(f"data/{branch}/evaluation")
        if scores:
            _publish_scores(scores, branch, _key(deployment, branch, "metrics"))
        if run.locate(f"data/{branch}/model"):
            charts = loss_charts(branch, [run, *earlier])
            _publish_losses(charts, reports / "loss.svg", branch, _key(deployment, branch, "loss"))
    if earlier:
        publish_diff(earlier[0], run, deployment)


def publish_diff(a: Version, b: Version, deployment: str | None) -> None:
    """Publish the diff of two kept runs or groups of seeds, under a link to its page."""
    text = as_markdown(compare(a, b))
    if base := served_base():
        address = compare_address(base, [_side(a), _side(b)])
        text = f"[Open it in the browser, with both sides' curves]({address})\n\n{text}"
    create_markdown_artifact(text, _key(deployment, "diff"), "Changes since the previous run")


def _side(version: Version) -> Side:
    is_run = not version.repeats and (origin() / RUNS / version.label).is_dir()
    return Side("run" if is_run else "group", version.label)


def _publish_scores(folder: Path, branch: str, key: str) -> None:
    evaluation = read_evaluation(folder)
    parts = [escape_markdown(evaluation.verdict), *map(titled_markdown, evaluation.tables)]
    create_markdown_artifact("\n\n".join(parts), key, f"Scores of {branch}")


def _publish_losses(charts: list[Figure], file: Path, branch: str, key: str) -> None:
    if not charts:
        return
    chart = _in_one(charts)
    write_text(file, line_picture(chart))
    address = address_of(file) or picture_address(chart)
    create_image_artifact(address, key, f"Training and validation loss of {branch}")


def publish_ranking(ranking: Ranking, page: Path, deployment: str | None) -> None:
    _publish_page(page, f"The page of {ranking.sweep.name}", _key(deployment, "page"))
    text = ranking_text(ranking, "markdown", served_base())
    create_markdown_artifact(text, _key(deployment, "ranking"), "The sweep's runs and their scores")


def _publish_page(page: Path, title: str, key: str) -> None:
    get_run_logger().info(f"{title} is {page}")
    text = f"{escape_markdown(title)} is the file {escape_markdown(str(page))}"
    if address := address_of(page):
        text = f"[Open it in the browser]({address})\n\n{text}"
    create_markdown_artifact(text, key, title)


def _in_one(charts: list[Figure]) -> Figure:
    """Merge the charts of training and validation. The second keeps its colours, with dashes."""
    titled = [(chart.title.lower(), series) for chart in charts for series in chart.series]
    styles = told_apart(series.colour for _, series in titled)
    merged = [
        replace(series, name=f"{series.name}, {title}", style=style)
        for (title, series), style in zip(titled, styles, strict=True)
    ]
    return replace(charts[0], title="Loss", series=merged)


def _key(*words: str | None) -> str:
    """Make an artifact's key. Prefect allows only slugs, and keeps a history for each key."""
    return re.sub(r"[^a-z0-9]+", "-", " ".join(filter(None, words)).lower()).strip("-")
