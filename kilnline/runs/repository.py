"""Opens a DVC repository."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kilnline.core.errors import KilnlineError


@contextmanager
def open_repository(folder: Path) -> Iterator[Any]:
    """DVC's `Repo`, under its lock, with DVC's errors turned into ours."""
    from dvc.exceptions import DvcException
    from dvc.repo import Repo, lock_repo

    if not (folder / ".dvc").is_dir():  # DVC would take a parent folder's repository
        raise KilnlineError(
            f"{folder} has no .dvc folder. Work in a project, or make one: `kilnline init DIR`."
        )
    logging.getLogger("dvc").setLevel(logging.WARNING)  # it reports on stdout
    try:
        with Repo(str(folder), _wait_for_lock=True) as repo, lock_repo(repo):
            yield repo
    except DvcException as error:
        cause = f" ({error.__cause__})" if error.__cause__ else ""
        raise KilnlineError(f"DVC: {error}{cause}") from error


def pipeline_stages(repo: Any) -> dict[str, Any]:
    """The stages of the top dvc.yaml, by name."""
    return {stage.name: stage for stage in repo.index.stages if stage.path_in_repo == "dvc.yaml"}
