"""The record of how each exported file was compared with the torch model."""

from collections.abc import Iterable
from dataclasses import asdict, astuple, dataclass
from pathlib import Path

from kilnline.core.errors import KilnlineError
from kilnline.core.formats import Format
from kilnline.scoring.evaluation import Table

CHECKS = Format("kilnline-export-checks", 1)
CHECKS_FILE = "checks.json"
NOT_RUN = "The GGUF files were read back but not run: llama.cpp's llama-server was not found."


@dataclass(frozen=True)
class Check:
    file: str
    run_in: str
    measure: str
    difference: float
    limit: float


def passed(file: Path, run_in: str, measure: str, difference: float, limit: float) -> Check:
    """Return the record of a comparison, or raise an error if the file failed it."""
    if not difference <= limit:  # NaN fails too
        raise KilnlineError(
            f"{file.name} does not match the torch model in {run_in}. {measure.capitalize()}: "
            f"{difference:.3g}, where the limit is {limit:g}. Nothing was exported. To export the "
            f"rest, remove {file.suffix[1:]} from export.formats."
        )
    return Check(file.name, run_in, measure, float(f"{difference:.2g}"), limit)


def write_checks(folder: Path, checks: Iterable[Check]) -> None:
    CHECKS.write(folder / CHECKS_FILE, {"checks": [asdict(check) for check in checks]})


def read_checks(folder: Path) -> list[Check]:
    if not (folder / CHECKS_FILE).exists():
        return []
    return [Check(**check) for check in CHECKS.read(folder / CHECKS_FILE)["checks"]]


def checks_table(checks: Iterable[Check]) -> Table:
    columns = ["file", "run in", "measure", "found", "limit"]
    rows = [list(astuple(check)) for check in checks]
    return Table("Compared with the torch model", columns, rows)
