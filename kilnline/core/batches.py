"""Grouping a stream by the size of its items."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")


def batches_by_size(
    items: Iterable[Item], size_of: Callable[[Item], int], full: int, most_items: int | None = None
) -> Iterator[list[Item]]:
    """A batch ends with the item that brings its size to `full`, or its length to `most_items`."""
    batch: list[Item] = []
    size = 0
    for item in items:
        batch.append(item)
        size += size_of(item)
        if size >= full or len(batch) == most_items:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
