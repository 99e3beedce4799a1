"""One shape for every branch's scores, so that diffs, sweeps, cards and reports are generic."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from kilnline.core.files import write_csv, write_json
from kilnline.core.formats import Format
from kilnline.core.packages import versions
from kilnline.scoring.finite import require_finite_scores
from kilnline.scoring.rounding import decimals_for

# Version 1 had no `conditions` or `scale`, and its headline no `decimals`.
EVALUATION = Format("kilnline-evaluation", 2)
EVALUATION_FILE = "evaluation.json"
ROLLOUTS = Format("kilnline-rollouts", 1)  # beside it, from a branch whose results move
ROLLOUTS_FILE = "rollouts.json"
_FULL_WIDTH_BRACKETS = str.maketrans("<>", "\uff1c\uff1e")
Cell = str | int | float | None


@dataclass(frozen=True)
class Headline:
    """The number that ranks runs."""

    name: str
    value: float | None  # None where it is undefined, as a ratio to an exact baseline is
    lower_is_better: bool
    decimals: int | None = None  # as many as its interval supports, and as the verdict shows

    @property
    def text(self) -> str:
        """The value as a report shows it."""
        if self.value is None:
            return "-"
        decimals = decimals_for(self.value) if self.decimals is None else self.decimals
        return f"{self.value:.{decimals}f}"


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[str]
    rows: list[list[Cell]]


@dataclass(frozen=True)
class Chart:
    """Lines over `x`, or bars when `x` holds names."""

    title: str
    x_label: str
    y_label: str
    x: list[Any]
    series: dict[str, list[float]]


@dataclass(frozen=True)
class Sample:
    title: str
    text: str


@dataclass(frozen=True)
class Picture:
    title: str
    file: str  # a PNG in the evaluation folder


@dataclass(frozen=True)
class Item:
    """The model's score on one held-out example. Two runs are paired by `id`, which must be
    derived from the example's content. A group's score is the weighted mean of its items."""

    id: str
    group: str
    value: float
    weight: float = 1.0
    unscaled: float | None = None  # the value in the data's own units, if there is a `scale`


@dataclass(frozen=True)
class Evaluation:
    headline: Headline
    verdict: str  # a sentence or two against the baselines; says so if the data is synthetic
    tables: list[Table]  # the first is the short summary that ends a run
    charts: list[Chart]  # the first is also the DVC plot
    item_metric: str  # what an item's value measures; its direction is the headline's
    items: list[Item]
    samples: list[Sample] = field(default_factory=list)
    pictures: list[Picture] = field(default_factory=list)
    extra: dict[str, float] = field(default_factory=dict)  # from the user's own metrics
    # Settings that make the same examples easier or harder, such as the share of pixels that is
    # hidden. Runs that differ in one are not compared. A name must read well after "a different".
    conditions: dict[str, Cell] = field(default_factory=dict)
    # Statistics of the training data that the items' values are in units of. Runs that differ in
    # them are compared by their items' `unscaled` values.
    scale: list[float] = field(default_factory=list)


def write_evaluation(
    evaluation: Evaluation, metrics: Mapping[str, Any], folder: Path, reports: Path
) -> None:
    """Write the evaluation to `folder`, and the metrics and first chart for DVC to `reports`."""
    fields = asdict(evaluation)
    require_finite_scores(metrics)
    require_finite_scores(fields)
    EVALUATION.write(folder / EVALUATION_FILE, {"versions": versions(), **fields})
    write_json(reports / "metrics.json", metrics)
    chart = evaluation.charts[0]
    points = [
        (_plottable(x), _plottable(name), y)
        for name, values in chart.series.items()
        for x, y in zip(chart.x, values, strict=True)
    ]
    write_csv(reports / "scores.csv", ("x", "series", "y"), points)


def _plottable(value: Any) -> Any:
    """Replace angle brackets: `dvc plots` writes names into a script, which a tag would end."""
    if not isinstance(value, str):
        return value
    return value.translate(_FULL_WIDTH_BRACKETS)


def read_evaluation(folder: Path) -> Evaluation:
    """Read an evaluation folder, or an export folder, which holds a copy of the same file."""
    stored = EVALUATION.read(folder / EVALUATION_FILE)
    return Evaluation(
        headline=Headline(**stored["headline"]),
        verdict=stored["verdict"],
        tables=[Table(**table) for table in stored["tables"]],
        charts=[Chart(**chart) for chart in stored["charts"]],
        item_metric=stored["item_metric"],
        items=[Item(**item) for item in stored["items"]],
        samples=[Sample(**sample) for sample in stored["samples"]],
        pictures=[Picture(**picture) for picture in stored["pictures"]],
        extra=stored.get("extra", {}),
        conditions=stored.get("conditions", {}),
        scale=stored.get("scale", []),
    )
