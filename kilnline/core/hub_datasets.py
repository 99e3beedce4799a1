"""Which files make up a split of a Hub data set, by its card or else by their names.

The files are then read by the same code as files on disk. Only where the rows are not simply what
the files hold, as when the card sets options for parsing them, does `datasets` read them.
"""

import functools
import hashlib
import itertools
import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from kilnline.core.errors import KilnlineError
from kilnline.core.files import is_clutter
from kilnline.core.hub import dataset_files, fetch
from kilnline.core.hub_files import HubFile
from kilnline.core.locations import HubDataset
from kilnline.core.table_files import SEPARATORS

# The keys of a card's configuration that do not change how a file is parsed.
_NOT_OPTIONS = (
    *("config_name", "default", "description", "version", "data_dir", "data_files", "features"),
    *("drop_labels", "drop_metadata"),
)


class Layout(NamedTuple):
    """One configuration of a data set."""

    base: str  # the URL at which its patterns start
    patterns: dict[str, list[str]]  # by split
    options: dict[str, Any]  # that the card gives for parsing its files
    is_by_names: bool  # the card chooses no files, so their names decide


class Split(NamedTuple):
    dataset: HubDataset
    urls: list[str]
    options: dict[str, Any]

    @property
    def paths(self) -> list[str]:
        """Return each file's path in the repository, or "" for one that lies elsewhere."""
        root = _root(self.dataset)
        return [url.removeprefix(root) if url.startswith(root) else "" for url in self.urls]

    @property
    def is_plain_files(self) -> bool:
        """Whether `files` give its rows. If not, as for tar archives, `stream_rows` does."""
        paths = self.paths
        return not self.options and all(paths) and not any(".tar" in path[-8:] for path in paths)

    def files(self) -> dict[str, HubFile]:
        """Return the files by their paths. A zip archive stands for the files in it."""
        files: dict[str, HubFile] = {}
        for path in self.paths:
            place = f"hf://{self.dataset.name}/{path}"
            files |= fetch(functools.partial(_files_at, self.dataset, path), place)
        return files


@functools.lru_cache
def read_layout(dataset: HubDataset, config: str | None, config_key: str) -> Layout:
    """`dataset` is pinned to a commit, and `config_key` is the param that gave `config`."""
    from datasets.data_files import get_data_patterns, sanitize_patterns

    place = f"hf://{dataset.name}"
    configurations = fetch(lambda: _card_configurations(dataset), f"{place}/README.md")
    chosen = _choose_configuration(configurations, config, config_key, place)
    base = f"{_root(dataset)}{chosen.get('data_dir') or ''}".rstrip("/")

    def patterns() -> dict[str, list[str]]:
        if chosen.get("data_files"):
            return sanitize_patterns(chosen["data_files"])
        return {str(split): own for split, own in get_data_patterns(base).items()}

    options = {key: value for key, value in chosen.items() if key not in _NOT_OPTIONS}
    for key in ("sep", "delimiter"):
        if options.get(key) in SEPARATORS:  # a table's header shows it anyway
            del options[key]
    return Layout(base, fetch(patterns, place), options, not chosen.get("data_files"))


def find_split(dataset: HubDataset, split: str, config: str | None, keys: tuple[str, str]) -> Split:
    """`keys` are the params that name the configuration and the split."""
    config_key, split_key = keys
    place = f"hf://{dataset.name}"
    layout = read_layout(dataset, config, config_key)
    if split not in layout.patterns:
        names = ", ".join(layout.patterns)
        fix = f"Set {split_key} to one of {names}"
        if split_key.endswith(".source"):
            fix = f"It has {names}. Download one, and set {split_key} to its file"
        raise KilnlineError(f"{place} has no split {split!r}. {fix}.")

    urls = _matching_urls(layout.patterns[split], layout.base, place)
    if not urls:
        raise KilnlineError(
            f"{place}: no file matches the split {split!r} of its card. Download the files that "
            "you want, and give their path instead."
        )
    return Split(dataset, urls, layout.options)


def paths_in_no_split(dataset: HubDataset, layout: Layout) -> list[str]:
    """Return the files that the Hub passes over, since other files are named for a split."""
    if not layout.is_by_names:
        return []
    place = f"hf://{dataset.name}"
    patterns = [pattern for own in layout.patterns.values() for pattern in own]
    in_splits = set(_matching_urls(patterns, layout.base, place))
    urls = _matching_urls(["**"], layout.base, place)
    return [url.removeprefix(_root(dataset)) for url in urls if url not in in_splits]


def split_files(
    dataset: HubDataset, split: str, config: str | None, keys: tuple[str, str]
) -> dict[str, str]:
    """Return the hashes of a split's files, and one for the way in which the card reads them.

    The card is README.md. Its prose changes no row, but its header can choose files and options.
    """
    found = find_split(dataset, split, config, keys)
    recipe = json.dumps([config, found.paths, found.options], sort_keys=True, default=str)
    known = dataset_files(dataset)
    # For files elsewhere, only the commit can stand.
    hashes = {path or "(elsewhere)": known.get(path, str(dataset.revision)) for path in found.paths}
    hashes[f"(the split {split})"] = hashlib.sha256(recipe.encode()).hexdigest()[:32]
    return hashes


def count_shards(dataset: HubDataset, split: str, **options: Any) -> int:
    """Return into how many shards `stream_rows` can divide a split."""
    return fetch(lambda: _opened(dataset, split, **options), f"hf://{dataset.name}").num_shards


def stream_rows(
    dataset: HubDataset, split: str, shard: int | None = None, **options: Any
) -> Iterator[dict[str, Any]]:
    """Yield each row once, as `datasets` reads it. `options` go to `datasets.load_dataset`."""
    delivered = 0
    rows: Iterator[dict[str, Any]] | None = None

    def next_row() -> dict[str, Any] | None:
        nonlocal rows
        live = rows
        rows = None  # a stream that raised is dead, so the next attempt opens another
        if live is None:
            opened = _opened(dataset, split, **options)
            if shard is not None:
                opened = opened.shard(opened.num_shards, shard)
            live = itertools.islice(opened, delivered, None)
        row = next(live, None)
        rows = live
        return row

    place = f"hf://{dataset.name} ({options.get('data_files', split)})"
    while True:
        row = fetch(next_row, place)
        if row is None:
            return
        delivered += 1
        yield row


@functools.lru_cache(maxsize=2)
def _opened(dataset: HubDataset, split: str, **options: Any) -> Any:
    """Open a split once for all of a worker's shards, since listing counts against a rate limit."""
    import datasets

    opened = datasets.load_dataset(
        dataset.name, split=split, revision=dataset.revision, streaming=True, **options
    )
    return opened.decode(False) if opened.features else opened  # audio and images stay bytes


def _root(dataset: HubDataset) -> str:
    return f"hf://datasets/{dataset.name}@{dataset.revision}/"


def _matching_urls(patterns: list[str], base: str, place: str) -> list[str]:
    from datasets.data_files import resolve_pattern

    def resolve(pattern: str) -> list[str]:
        try:
            return resolve_pattern(pattern, base)
        except FileNotFoundError as error:
            # A split has many patterns, most of which match nothing. A named file must exist.
            is_glob = bool(set(pattern) & set("*?["))
            if is_glob and error.__cause__ is None:
                return []
            raise

    urls = []
    for pattern in patterns:
        urls += fetch(functools.partial(resolve, pattern), place)
    return list(dict.fromkeys(urls))


def _card_configurations(dataset: HubDataset) -> dict[str, dict[str, Any]]:
    """Return what the header of README.md lists under `configs`, by name."""
    from huggingface_hub import hf_hub_download, metadata_load
    from huggingface_hub.errors import RemoteEntryNotFoundError

    header = {}
    with suppress(RemoteEntryNotFoundError):
        card = hf_hub_download(
            dataset.name, "README.md", repo_type="dataset", revision=dataset.revision
        )
        header = metadata_load(Path(card)) or {}
    return {str(entry["config_name"]): entry for entry in header.get("configs") or ()}


def _choose_configuration(
    configurations: dict[str, dict[str, Any]], name: str | None, key: str, place: str
) -> dict[str, Any]:
    configurations = configurations or {"default": {}}
    if name in configurations:
        return configurations[name]
    if name is None:
        for own_name, entry in configurations.items():
            if len(configurations) == 1 or own_name == "default" or entry.get("default"):
                return entry
    problem = f"has no configuration {name!r}" if name else "has several configurations"
    raise KilnlineError(f"{place} {problem}. Set {key} to one of {', '.join(configurations)}.")


def _files_at(dataset: HubDataset, path: str) -> dict[str, HubFile]:
    import fsspec

    url = _root(dataset) + path
    if path.lower().endswith(".zip"):
        members = fsspec.filesystem("zip", fo=url).find("", detail=True)
        found = [
            (f"{path}/{name}", f"zip://{name}::{url}", member["size"])
            for name, member in sorted(members.items())
            if not is_clutter(PurePosixPath(name))
        ]
    else:
        found = [(path, url, fsspec.filesystem("hf").size(url))]
    return {
        path: HubFile(url, PurePosixPath(path).name, size, f"hf://{dataset.name}/{path}")
        for path, url, size in found
    }
