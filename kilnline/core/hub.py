"""Asking the Hub: which commit a name stands for, its files, and what to try again."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from kilnline.core.errors import KilnlineError, Wording
from kilnline.core.files import write_text
from kilnline.core.locations import HubDataset, hub_model
from kilnline.core.retries import Failure, with_retries

T = TypeVar("T")

MODEL = "model"
DATASET = "dataset"
_TIMEOUT_SECONDS = 30
_HURRIED_SECONDS = 10
_COMMIT = re.compile(r"[0-9a-f]{40}")
_FIX = Wording(
    "Check the name, the revision, your access (HF_TOKEN) and the network, then run again."
)
_HTTP_CLIENTS = ("huggingface_hub", "httpx", "httpcore", "aiohttp")


class Repository(NamedTuple):
    kind: str  # MODEL or DATASET
    name: str
    revision: str | None

    @property
    def place(self) -> Wording:
        """Name it in a message. A model's name may have been meant as a folder's."""
        if self.kind == DATASET:
            return f"hf://{self.name}"
        return f"{self.name}, which is no folder here, as a model on the Hub"


class Unreachable(KilnlineError):
    """The Hub did not answer, or refused to."""

    def __init__(self, message: str, reason: str = "") -> None:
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
    """Return the commit that the revision names now. With `hurry`, the Hub gets only one try."""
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
    """Whether the Hub still has a commit. An owner may rewrite the history, as a squash does."""
    from huggingface_hub import HfApi

    def ask() -> bool:
        return HfApi().revision_exists(repository.name, commit, repo_type=repository.kind)

    return ask_hub(ask, repository.place)


def list_files(repository: Repository) -> dict[str, str]:
    """Return git's hash of each file, by path.

    This walks the tree, since the `siblings` of a large repository are cut short.
    """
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
    """Return the commit of a model that this machine has downloaded before, or None."""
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
    """Fetch the matching files at the top of a model, into a folder named for the commit."""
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
    """Return the data set at this run's commit."""
    repository = Repository(DATASET, *dataset)
    return HubDataset(dataset.name, _pinned.get(repository) or newest_commit(repository))


def dataset_files(dataset: HubDataset) -> dict[str, str]:
    return list_files(Repository(DATASET, *dataset))


def ask_hub(request: Callable[[], T], place: str) -> T:
    """Make a request, and make it again after any failure that may pass."""
    return with_retries(request, _failure, place, _FIX)


def fetch(read: Callable[[], T], place: str) -> T:
    """Like `ask_hub`, for a call that also parses what it downloads.

    Only a failure of the network or the server is tried again. Any other lies in the data.
    """

    def explain(error: Exception) -> Failure | None:
        return _failure(error) if _is_from_network(error) else None

    try:
        return with_retries(read, explain, place, _FIX)
    except KilnlineError as error:
        raise Unreachable(str(error)) from None
    except Exception as error:
        if getattr(error, "errno", None):  # the disk's fault
            raise
        raise KilnlineError(
            f"{place} cannot be read ({_failure(error).reason}). Name a revision in which it is "
            "sound, or download it, correct it, and give its path instead."
        ) from None


def _is_from_network(error: BaseException | None) -> bool:
    """Whether this error, or one that it wraps, came from an HTTP client or a socket."""
    while error is not None:
        package = type(error).__module__.partition(".")[0]
        if isinstance(error, ConnectionError | TimeoutError) or package.startswith(_HTTP_CLIENTS):
            return True
        error = error.__cause__
    return False


def _failure(error: Exception) -> Failure:
    """Describe any error, since the Hub's clients raise many unrelated types.

    A ValueError is final: it refuses what was asked, such as a malformed name.
    """
    first_line = str(error).strip().partition("\n")[0]
    return Failure(f"{type(error).__name__}: {first_line}", isinstance(error, ValueError))
