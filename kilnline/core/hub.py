"""Rows of a Hub data set, streamed at one commit and resumed after network faults."""

import itertools
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from kilnline.core.errors import KilnlineError
from kilnline.core.locations import HubDataset

T = TypeVar("T")

ATTEMPTS = 4
_FIRST_WAIT_SECONDS = 1.0
_TIMEOUT_SECONDS = 30


def pin(dataset: HubDataset) -> tuple[HubDataset, list[str]]:
    """The data set at the commit that its revision names now, and the files in that commit."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import HfApi

    def ask() -> Any:
        return HfApi().dataset_info(
            dataset.name, revision=dataset.revision, timeout=_TIMEOUT_SECONDS
        )

    info = with_retries(ask, f"hf://{dataset.name}")
    files = sorted(sibling.rfilename for sibling in info.siblings or [])
    return HubDataset(dataset.name, info.sha), files


def stream_rows(dataset: HubDataset, split: str, **options: Any) -> Iterator[dict[str, Any]]:
    """Yield every row once. `options` go to `datasets.load_dataset`."""
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    delivered = 0
    rows: Iterator[dict[str, Any]] | None = None

    def next_row() -> dict[str, Any] | None:
        nonlocal rows
        live, rows = rows, None  # a stream that raised is dead, so the next attempt reopens it
        if live is None:
            opened = datasets.load_dataset(
                dataset.name, split=split, revision=dataset.revision, streaming=True, **options
            )
            live = itertools.islice(opened, delivered, None)
        row = next(live, None)
        rows = live
        return row

    place = f"hf://{dataset.name} ({options.get('data_files', split)})"
    while (row := with_retries(next_row, place)) is not None:
        delivered += 1
        yield row


def with_retries(action: Callable[[], T], place: str) -> T:
    for attempt in itertools.count(1):
        try:
            return action()
        except KilnlineError:
            raise
        except Exception as error:  # the Hub's client stack raises many unrelated types
            reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
            status = getattr(getattr(error, "response", None), "status_code", None)
            is_final = status in (401, 403, 404) or isinstance(error, ValueError)
            if is_final or attempt == ATTEMPTS:
                raise KilnlineError(
                    f"{place}: {reason}. Check the name, the revision, your access (HF_TOKEN) "
                    "and the network, then run again."
                ) from None
            print(f"{place}: {reason}; trying again", file=sys.stderr)
            time.sleep(_FIRST_WAIT_SECONDS * 2 ** (attempt - 1))
    raise AssertionError("unreachable")
