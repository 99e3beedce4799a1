"""The Hub's models and data sets, read at one commit and resumed after network faults."""

import dataclasses
import functools
import hashlib
import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from kilnline.core.errors import KilnlineError
from kilnline.core.files import write_text
from kilnline.core.locations import HubDataset, hub_model
from kilnline.core.retries import Failure, with_retries

T = TypeVar("T")

MODEL = "model"
DATASET = "dataset"
_TIMEOUT_SECONDS = 30
_HURRIED_SECONDS = 10
_COMMIT = re.compile(r"[0-9a-f]{40}")
_FIX = "Check the name, the revision, your access (HF_TOKEN) and the network, then run again."
_NOT_OPTIONS = ("name", "version", "description", "data_dir", "data_files", "features")


class Repository(NamedTuple):
    kind: str  # MODEL or DATASET
    name: str
    revision: str | None

    @property
    def place(self) -> str:
        """For messages. A model's name may have been meant as a folder's."""
        if self.kind == DATASET:
            return f"hf://{self.name}"
        return f"{self.name}, which is no folder here, as a model on the Hub"


class Unreachable(KilnlineError):
    """The Hub did not say which commit a name stands for."""

    def __init__(self, message: str, reason: str) -> None:
        super().__init__(message)
        self.reason = reason


_pinned: dict[Repository, str] = {}  # the running stage's commits


@contextmanager
def reading_at(commits: Mapping[Repository, str]) -> Iterator[None]:
    """Within this block, `pin` and `download_model` take these commits, and do not ask the Hub."""
    _pinned.update(commits)
    try:
        yield
    finally:
        _pinned.clear()


def newest_commit(repository: Repository, *, hurry: bool = False) -> str:
    """What the revision names now. With `hurry`, a Hub that does not answer gets only one try."""
    if repository.revision and _COMMIT.fullmatch(repository.revision):
        return repository.revision
    from huggingface_hub import HfApi

    reasons = []

    def ask() -> Any:
        return HfApi().repo_info(
            repository.name,
            repo_type=repository.kind,
            revision=repository.revision,
            timeout=_HURRIED_SECONDS if hurry else _TIMEOUT_SECONDS,
        )

    def explain(error: Exception) -> Failure:
        failure = _failure(error)
        reasons.append(failure.reason)
        return failure._replace(is_final=failure.is_final or hurry)

    try:
        return with_retries(ask, explain, repository.place, _FIX).sha
    except KilnlineError as error:
        raise Unreachable(str(error), reasons[-1]) from None


def has_commit(repository: Repository, commit: str) -> bool:
    """An owner may rewrite the history, as a squash does."""
    from huggingface_hub import HfApi

    def ask() -> bool:
        return HfApi().revision_exists(repository.name, commit, repo_type=repository.kind)

    return ask_hub(ask, repository.place)


def list_files(repository: Repository) -> dict[str, str]:
    """Git's hash of each file, by path. `siblings` would be cut short in a large repository."""
    from huggingface_hub import HfApi, RepoFile

    def ask() -> dict[str, str]:
        entries = HfApi().list_repo_tree(
            repository.name,
            repo_type=repository.kind,
            revision=repository.revision,
            recursive=repository.kind == DATASET,  # only the top of a model is read
        )
        return {entry.path: entry.blob_id for entry in entries if isinstance(entry, RepoFile)}

    return dict(sorted(ask_hub(ask, repository.place).items()))


def cached_commit(repository: Repository) -> str | None:
    """Of a model that this machine has downloaded before."""
    if repository.kind != MODEL:
        return None
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(repository.name, "config.json", revision=repository.revision)
    return Path(config).parent.name if isinstance(config, str) else None


def cached_files(repository: Repository, commit: str) -> dict[str, str]:
    """Like `list_files`, without the network."""
    from huggingface_hub import get_cached_repo_tree
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    try:
        entries = get_cached_repo_tree(repository.name, revision=commit)
    except CachedRepoTreeNotFoundError:  # transformers keeps no listing of what it downloads
        return {"config.json": commit}
    return dict(sorted((entry.path, entry.blob_id) for entry in entries))


def download_model(name: str, patterns: Sequence[str], place: str) -> Path:
    """The folder with the matching files at the top of a model. Its name is the commit."""
    from huggingface_hub import snapshot_download

    repository = Repository(MODEL, *hub_model(name))
    commit = _pinned.get(repository)

    def download() -> str:
        return snapshot_download(
            repository.name,
            revision=commit or repository.revision,
            allow_patterns=list(patterns),
            ignore_patterns="*/*",
        )

    folder = Path(ask_hub(download, place))
    if commit and commit != repository.revision:
        # As a download by name would, so that other commands find the model without a network.
        with suppress(OSError):  # the cache may be read-only
            write_text(folder.parents[1] / "refs" / (repository.revision or "main"), commit)
    return folder


def pin(dataset: HubDataset) -> HubDataset:
    """The data set at this run's commit."""
    repository = Repository(DATASET, *dataset)
    return HubDataset(dataset.name, _pinned.get(repository) or newest_commit(repository))


def dataset_files(dataset: HubDataset) -> dict[str, str]:
    return list_files(Repository(DATASET, *dataset))


def split_files(
    dataset: HubDataset, split: str, config: str | None, keys: tuple[str, str]
) -> dict[str, str]:
    """The hashes of a split's files, and one for the way in which the data set's card reads them.

    The card is README.md. Its prose changes no row, but its header can choose files and options.
    """
    import datasets

    count_files(dataset, split, config, keys)  # for its advice

    def open_builder() -> Any:
        return datasets.load_dataset_builder(dataset.name, config, revision=dataset.revision)

    reading = ask_hub(open_builder, f"hf://{dataset.name}").config
    paths = [url.partition(f"{dataset.revision}/")[2] for url in reading.data_files[split]]
    options = {
        field.name: getattr(reading, field.name)
        for field in dataclasses.fields(reading)
        if field.name not in _NOT_OPTIONS and getattr(reading, field.name) != field.default
    }
    recipe = json.dumps([config, paths, options], sort_keys=True, default=str)
    hashes = dataset_files(dataset)
    # A card can also name files elsewhere, for which only the commit can stand.
    files = {path or "(elsewhere)": hashes.get(path, str(dataset.revision)) for path in paths}
    return files | {f"(the split {split})": hashlib.sha256(recipe.encode()).hexdigest()[:32]}


def count_files(dataset: HubDataset, split: str, config: str | None, keys: tuple[str, str]) -> int:
    """Of a split. `keys` are the params that name the configuration and the split."""
    import datasets

    place, pinned = f"hf://{dataset.name}", {"path": dataset.name, "revision": dataset.revision}

    def open_split() -> Any:
        try:
            return _opened(dataset, split, name=config)
        except ValueError as error:
            if "Bad split" in str(error):
                splits = datasets.load_dataset(**pinned, name=config, streaming=True)
                fix = f"Set {keys[1]} to one of {', '.join(splits)}"
                if keys[1].endswith(".source"):
                    fix = f"It has {', '.join(splits)}. Download one, and set {keys[1]} to its file"
                raise KilnlineError(f"{place} has no split {split!r}. {fix}.") from None
            if config in (names := datasets.get_dataset_config_names(**pinned)) or (
                config is None and len(names) < 2
            ):
                raise
            problem = f"has no configuration {config!r}" if config else "has several configurations"
            raise KilnlineError(
                f"{place} {problem}. Set {keys[0]} to one of {', '.join(names)}."
            ) from None

    return ask_hub(open_split, place).num_shards


def stream_rows(
    dataset: HubDataset, split: str, shard: int | None = None, **options: Any
) -> Iterator[dict[str, Any]]:
    """Yield every row once, or those of one file. `options` go to `datasets.load_dataset`."""
    delivered = 0
    rows: Iterator[dict[str, Any]] | None = None

    def next_row() -> dict[str, Any] | None:
        nonlocal rows
        live, rows = rows, None  # a stream that raised is dead, so the next attempt reopens it
        if live is None:
            opened = _opened(dataset, split, **options)
            opened = opened if shard is None else opened.shard(opened.num_shards, shard)
            live = itertools.islice(opened, delivered, None)
        row = next(live, None)
        rows = live
        return row

    place = f"hf://{dataset.name} ({options.get('data_files', split)})"
    while (row := ask_hub(next_row, place)) is not None:
        delivered += 1
        yield row


@functools.lru_cache(maxsize=2)
def _opened(dataset: HubDataset, split: str, **options: Any) -> Any:
    """Once for all of a worker's files, since listing them counts against the rate limit."""
    import datasets

    pinned = {"revision": dataset.revision, "streaming": True}
    return datasets.load_dataset(dataset.name, split=split, **pinned, **options)


def ask_hub(request: Callable[[], T], place: str) -> T:
    return with_retries(request, _failure, place, _FIX)


def _failure(error: Exception) -> Failure:
    """Any error counts, since the Hub's client stack raises many unrelated types."""
    first_line = str(error).strip().partition("\n")[0]
    return Failure(f"{type(error).__name__}: {first_line}", isinstance(error, ValueError))
