"""Opens a DVC repository, and finds the files of an output in its cache."""

import json
import logging
from collections.abc import Iterator, Mapping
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


def cache_folder(root: Path) -> Path:
    with open_repository(root) as repo:
        return Path(repo.cache.local_cache_dir)


def cached_files(cache: Path, output: Mapping[str, Any]) -> dict[Path, Path] | None:
    """Project path -> cache object, for an output in dvc.lock. None if any object is missing."""

    def stored(md5: str) -> Path:
        return cache / "files" / "md5" / md5[:2] / md5[2:]

    path, top = Path(output["path"]), stored(output["md5"])
    try:
        listing = json.loads(top.read_bytes()) if top.suffix == ".dir" else None
    except (FileNotFoundError, ValueError):
        return None
    if listing is None:
        files = {path: top}
    else:
        files = {path / entry["relpath"]: stored(entry["md5"]) for entry in listing}
    return files if all(map(Path.is_file, files.values())) else None
