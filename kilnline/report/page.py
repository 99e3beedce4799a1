"""Renders a template as one file that needs nothing else. Every value is escaped."""

import base64
import functools
import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from kilnline.report.charts import COLOURS, Figure, as_figure, bar_groups, has_bars, line_plot
from kilnline.scoring.evaluation import Chart, Table
from kilnline.scoring.tables import Link, format_cell

__inputs__ = ["assets"]
_ASSETS = Path(__file__).with_name("assets")
_PHONE_CHARACTERS = 42


@dataclass(frozen=True)
class Section:
    """A section of a comparison page, which shows these parts in this order."""

    heading: str
    notes: list[str] = field(default_factory=list)
    summary: list[Table] = field(default_factory=list)
    charts: Sequence[Chart | Figure] = ()
    tables: list[Table] = field(default_factory=list)


def render_page(template: str, scripts: list[str], **values: Any) -> str:
    """Fill in a template, with its style and scripts inline. All of them are files in assets/."""
    script = "".join(_asset(name) for name in scripts)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    # The browser itself then refuses any request, and any script but this one.
    policy = (
        "default-src 'none'; img-src data:; style-src 'unsafe-inline'; base-uri 'none'; "
        f"form-action 'none'; script-src 'sha256-{digest}'"
    )
    page = _templates().get_template(template)
    text = page.render(
        policy=policy, style=Markup(_asset("style.css")), script=Markup(script), **values
    )
    return text.encode(errors="replace").decode()  # a file name may hold lone surrogates


def line_picture(chart: Chart | Figure) -> str:
    """Draw a line chart as an SVG file. It uses no CSS, of which drawing programs know little."""
    colours = re.findall(r"--s\d: (#\w+)", _asset("style.css"))[:COLOURS]
    picture = _templates().get_template("picture.svg")
    return picture.render(figure=as_figure(chart), colours=colours)


def picture_address(chart: Chart | Figure) -> str:
    """Return a line chart's SVG file as a data: URL."""
    return "data:image/svg+xml;base64," + base64.b64encode(line_picture(chart).encode()).decode()


def _file_name(title: str) -> str:
    return re.sub(r"[\W_]+", "-", title.lower()).strip("-")[:80] or "chart"


def _asset(name: str) -> str:
    return (_ASSETS / name).read_text(encoding="utf-8")


def _numeric_columns(table: Table) -> list[bool]:
    return [
        not any(isinstance(row[at], str) for row in table.rows) for at in range(len(table.columns))
    ]


def _is_wide(table: Table) -> bool:
    """Whether a table is too wide for a phone, even with its headings wrapped between words."""
    longest_words = [max(format_cell(name).split(" "), key=len) for name in table.columns]
    rows = [longest_words, *table.rows]
    widths = [max(len(format_cell(cell)) for cell in cells) for cells in zip(*rows, strict=True)]
    return sum(widths) + 2 * len(widths) > _PHONE_CHARACTERS


@functools.cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_ASSETS),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    templates.filters["cell"] = format_cell
    templates.tests["link"] = lambda cell: isinstance(cell, Link)
    templates.globals.update(
        as_figure=as_figure,
        picture_address=picture_address,
        file_name=_file_name,
        has_bars=has_bars,
        is_wide=_is_wide,
        bar_groups=bar_groups,
        line_plot=line_plot,
        numeric_columns=_numeric_columns,
    )
    return templates


def comparison_page(
    title: str,
    sections: Sequence[Section],
    kind: str = "comparison",
    answers: Sequence[str] = (),
    notes: Sequence[str] = (),
    links: Sequence[Link] = (),
) -> str:
    """Render a page that opens with `links` to other pages, `answers` and `notes`.

    Its charts can be saved.
    """
    values = {"title": title, "kind": kind, "answers": answers, "notes": notes, "links": links}
    return render_page("comparison.html", ["charts.js"], sections=sections, **values)
