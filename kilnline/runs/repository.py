"""Opens a DVC repository."""

import copy
import functools
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from kilnline.core.errors import KilnlineError


@functools.cache
def _parse_yaml_once() -> None:
    """Give DVC's YAML parser a cache, since DVC parses the same files again after each change."""
    from dvc.utils import strictyaml
    from dvc.utils.serialize import YAMLFileCorruptedError, _yaml

    parse = _yaml.parse_yaml
    remembered = functools.lru_cache(maxsize=32)(parse)

    def parse_once(text: str, path: str, typ: str = "safe") -> Any:
        with suppress(YAMLFileCorruptedError):  # raised again below, where it names the file
            if typ == "safe":
                return copy.deepcopy(remembered(text, ""))
        return parse(text, path, typ)

    _yaml.parse_yaml = strictyaml.parse_yaml = parse_once


def preload(folder: Path) -> None:
    """Import and parse what `open_repository` will need. It takes no lock, so it may fail."""
    from dvc.repo import Repo

    _parse_yaml_once()
    with suppress(Exception), Repo(str(folder)) as repo:
        pipeline_stages(repo)


@contextmanager
def open_repository(folder: Path) -> Iterator[Any]:
    """Yield DVC's `Repo`, under its lock, with DVC's errors turned into ours."""
    from dvc.exceptions import DvcException
    from dvc.repo import Repo, lock_repo

    if not (folder / ".dvc").is_dir():  # DVC would take a parent folder's repository
        raise KilnlineError(
            f"{folder} has no .dvc folder. Work in a project, or make one: `kilnline init DIR`."
        )
    _parse_yaml_once()
    logging.getLogger("dvc").setLevel(logging.WARNING)  # it reports on stdout
    try:
        with Repo(str(folder), _wait_for_lock=True) as repo, lock_repo(repo):
            yield repo
    except DvcException as error:
        cause = f" ({error.__cause__})" if error.__cause__ else ""
        raise KilnlineError(f"DVC: {error}{cause}") from error


def pipeline_stages(repo: Any) -> dict[str, Any]:
    """Return the stages of the top dvc.yaml, by name."""
    return {stage.name: stage for stage in repo.index.stages if stage.path_in_repo == "dvc.yaml"}
