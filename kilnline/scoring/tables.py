"""Tables for a terminal and for Markdown. Text from data stays text in both."""

import re

from kilnline.scoring.evaluation import Cell, Evaluation, Table

_MARKDOWN_SPECIAL = re.compile(r"[\\`*\[\]|~#!$@]|(?<!\w)_|_(?!\w)|:(?=//)|(?<=www)\.")
_HTML_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


class Link(str):
    """A cell's text that leads somewhere in a page and in Markdown, and is plain elsewhere."""

    address: str  # percent-encoded

    def __new__(cls, text: str, address: str) -> "Link":
        link = super().__new__(cls, text)
        link.address = address
        return link


def format_cell(cell: Cell) -> str:
    if cell is None:
        return "-"
    if isinstance(cell, float):
        if abs(cell) >= 1e9:  # such as FLOPs
            return f"{cell:.2e}".replace("e+0", "e").replace("e+", "e")
        return f"{cell:,.0f}" if abs(cell) >= 1000 else f"{cell:.4g}"
    if isinstance(cell, int):
        return f"{cell:,}"
    return "".join(character if character.isprintable() else " " for character in cell)


def escape_markdown(text: str) -> str:
    plain = format_cell(text)
    return _MARKDOWN_SPECIAL.sub(r"\\\g<0>", plain).translate(_HTML_ENTITIES)


def _markdown_cell(cell: Cell) -> str:
    text = escape_markdown(format_cell(cell))
    return f"[{text}]({cell.address})" if isinstance(cell, Link) else text


def _texts(table: Table) -> list[list[str]]:
    return [[*map(format_cell, table.columns)], *([*map(format_cell, row)] for row in table.rows)]


def plain_table(table: Table) -> str:
    rows = _texts(table)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join([format_cell(table.title), *lines])


def markdown_table(table: Table) -> str:
    rows = [[*map(escape_markdown, table.columns)], ["---"] * len(table.columns)]
    rows += [[*map(_markdown_cell, row)] for row in table.rows]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def titled_markdown(table: Table) -> str:
    return f"### {escape_markdown(table.title)}\n\n{markdown_table(table)}"


def score_summary(branch: str, evaluation: Evaluation) -> str:
    """Return the verdict and the main scores, with which a run ends on a terminal."""
    shown = 2 if evaluation.extra else 1  # the user's own metrics are the second table
    tables = map(plain_table, evaluation.tables[:shown])
    return "\n\n".join([f"\n{branch}: {evaluation.verdict}", *tables]) + "\n"
