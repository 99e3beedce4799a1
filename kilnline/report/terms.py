"""A line on each headline and baseline, for a reader who has not seen the manual."""

from kilnline.project.kinds import load_kind
from kilnline.scoring.evaluation import Evaluation


def explanations(kind: str, evaluation: Evaluation) -> dict[str, str]:
    """Explain the headline and the methods in the first table, in the words of their kind."""
    methods = [str(row[0]) for table in evaluation.tables[:1] for row in table.rows]
    found = {}
    for start, text in load_kind(kind).terms.items():
        names = [name for name in (evaluation.headline.name, *methods) if name.startswith(start)]
        if names:
            found[", ".join(names)] = text
    return found
