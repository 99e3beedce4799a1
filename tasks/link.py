"""Point data/links at the files that params name, before DVC hashes them for later stages."""

from typing import Any

from kilnline.core.files import write_text
from kilnline.project.stage import Stage


def run(stage: Stage[Any]) -> None:
    # Every stage refreshes the links as it starts. This file only makes the others wait for that.
    write_text(stage.paths.data / "linked", "data/links is up to date.\n")
