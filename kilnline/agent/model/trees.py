"""Several continuations of one prompt as a prefix tree, so that one pass scores them all."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from kilnline.agent.encoding.chat import Choices, Tokens


class Tree(NamedTuple):
    """Node 0 is the prompt's last token. An edge is a token that may follow a node."""

    tokens: np.ndarray  # of nodes 1 and on
    sees: np.ndarray  # (nodes, nodes): a node sees itself and its ancestors
    edge_nodes: np.ndarray
    edge_tokens: np.ndarray
    path_edges: np.ndarray  # (paths, edges): the edges that each path takes


def build_tree(paths: Sequence[Tokens], whole: int | None = None) -> Tree:
    """With `whole`, the other paths stop at their last fork: constraints force the rest."""
    steps = dict.fromkeys((path[:at], path[at]) for path in paths for at in range(len(path)))
    followers = Counter(prefix for prefix, _ in steps)
    ends = list(followers)
    if whole is not None:
        ends = [paths[whole][:-1], *(prefix for prefix, count in followers.items() if count > 1)]
    prefixes = list(dict.fromkeys(end[:at] for end in ends for at in range(len(end) + 1)))
    nodes = {prefix: number for number, prefix in enumerate(prefixes)}
    sees = np.eye(len(nodes), dtype=bool)
    for prefix in prefixes[1:]:
        sees[nodes[prefix]] |= sees[nodes[prefix[:-1]]]
    edges = {step: number for number, step in enumerate(one for one in steps if one[0] in nodes)}
    path_edges = np.zeros((len(paths), len(edges)), bool)
    for number, path in enumerate(paths):
        taken = ((path[:at], path[at]) for at in range(len(path)))
        path_edges[number, [edges[step] for step in taken if step in edges]] = True
    return Tree(
        np.array([prefix[-1] for prefix in prefixes[1:]], np.int64),
        sees,
        np.array([nodes[prefix] for prefix, _ in edges]),
        np.array([token for _, token in edges]),
        path_edges,
    )


def tree_of_choices(choices: Choices, whole: int) -> Tree:
    """Cases differ mostly in the head, so a tree is built once and the head is filled in."""
    size = len(choices.head)
    blank = _blank_tree(size, choices.tails, whole)
    tokens, edge_tokens = blank.tokens.copy(), blank.edge_tokens.copy()
    tokens[:size] = edge_tokens[:size] = choices.head
    return blank._replace(tokens=tokens, edge_tokens=edge_tokens)


@lru_cache(maxsize=1024)
def _blank_tree(head_size: int, tails: tuple[Tokens, ...], whole: int) -> Tree:
    return build_tree([(0,) * head_size + tail for tail in tails], whole)


def stack_padded(arrays: Sequence[np.ndarray]) -> np.ndarray:
    shape = np.max([array.shape for array in arrays], axis=0)
    stacked = np.zeros((len(arrays), *shape), arrays[0].dtype)
    for row, array in zip(stacked, arrays, strict=True):
        row[tuple(map(slice, array.shape))] = array
    return stacked
