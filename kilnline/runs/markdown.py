"""Tables as Markdown that can stand alone."""

from kilnline.scoring.evaluation import Table
from kilnline.scoring.tables import escape_markdown, markdown_table


def titled_markdown(table: Table) -> str:
    return f"### {escape_markdown(table.title)}\n\n{markdown_table(table)}"
