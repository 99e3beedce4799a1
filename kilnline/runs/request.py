"""What a run is asked to do, and whether that is possible."""

from dataclasses import dataclass
from pathlib import Path

from kilnline.core.advice import flag_or_field
from kilnline.core.errors import KilnlineError
from kilnline.project.absent import absence_notes
from kilnline.project.checks import check_project
from kilnline.runs.records import check_name


@dataclass(frozen=True)
class Request:
    name: str
    overrides: tuple[str, ...] = ()  # with none, the run updates the workspace
    target: str | None = None
    force: bool = False
    deployment: str | None = None


def check(root: Path, request: Request) -> None:
    check_name(root, request.name)
    params = check_project(root, request.overrides)
    notes = absence_notes(params.branches.values()) if request.force else []
    if notes:
        fix = flag_or_field(flag="leave out --force", field="switch off the parameter force")
        raise KilnlineError(f"{notes[0]} It cannot run again, so {fix}.")
    for override in request.overrides:
        branch = override.partition("=")[0].strip().partition(".")[0]
        if branch in params.switched_off:
            raise KilnlineError(
                f"{override} would change nothing, since {branch} is switched off. "
                f"Add it to `branches` too, as in branches=[{branch}]."
            )
