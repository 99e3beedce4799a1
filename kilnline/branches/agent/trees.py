"""Several continuations of one prompt as a prefix tree, so that one pass scores them all."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from kilnline.branches.agent.chat import Choices, Tokens


class Tree(NamedTuple):
    """Node 0 is the prompt's last token. An edge is a token that may follow a node."""

    tokens: np.ndarray  # of nodes 1 and on
    sees: np.ndarray  # (nodes, nodes): a node sees itself and its ancestors
    edge_nodes: np.ndarray
    edge_tokens: np.ndarray
    path_edges: np.ndarray  # (paths, edges): the edges that each path takes


def build_tree(paths: Sequence[Tokens], whole: int | None = None) -> Tree:
    """Merge token sequences into a prefix tree, whose nodes are their distinct prefixes.

    With `whole`, only that path keeps all its nodes. The others stop at their last fork, since
    constraints force the rest.
    """
    steps = dict.fromkeys(step for path in paths for step in _steps(path))
    followers = Counter(prefix for prefix, _ in steps)
    if whole is None:
        tips = list(followers)
    else:
        forks = [prefix for prefix, count in followers.items() if count > 1]
        tips = [paths[whole][:-1], *forks]
    prefixes = list(dict.fromkeys(tip[:at] for tip in tips for at in range(len(tip) + 1)))
    nodes = {prefix: number for number, prefix in enumerate(prefixes)}

    sees = np.eye(len(nodes), dtype=bool)
    for prefix in prefixes[1:]:
        sees[nodes[prefix]] |= sees[nodes[prefix[:-1]]]

    kept_steps = [(prefix, token) for prefix, token in steps if prefix in nodes]
    edges = {step: number for number, step in enumerate(kept_steps)}
    path_edges = np.zeros((len(paths), len(edges)), bool)
    for number, path in enumerate(paths):
        path_edges[number, [edges[step] for step in _steps(path) if step in edges]] = True
    return Tree(
        tokens=np.array([prefix[-1] for prefix in prefixes[1:]], np.int64),
        sees=sees,
        edge_nodes=np.array([nodes[prefix] for prefix, _ in edges]),
        edge_tokens=np.array([token for _, token in edges]),
        path_edges=path_edges,
    )


def _steps(path: Tokens) -> list[tuple[Tokens, int]]:
    """Return each of the path's tokens with the prefix before it."""
    return [(path[:at], token) for at, token in enumerate(path)]


def tree_of_choices(choices: Choices, whole: int) -> Tree:
    """Build the tree of legal actions. Cases differ mostly in the head, so the rest is cached."""
    size = len(choices.head)
    blank = _blank_tree(size, choices.tails, whole)
    tokens = blank.tokens.copy()
    edge_tokens = blank.edge_tokens.copy()
    tokens[:size] = edge_tokens[:size] = choices.head
    return blank._replace(tokens=tokens, edge_tokens=edge_tokens)


@lru_cache(maxsize=1024)
def _blank_tree(head_size: int, tails: tuple[Tokens, ...], whole: int) -> Tree:
    return build_tree([(0,) * head_size + tail for tail in tails], whole)


def stack_padded(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Stack arrays of different shapes, with zeros after the end of each axis."""
    shape = np.max([array.shape for array in arrays], axis=0)
    stacked = np.zeros((len(arrays), *shape), arrays[0].dtype)
    for row, array in zip(stacked, arrays, strict=True):
        row[tuple(map(slice, array.shape))] = array
    return stacked


def shared_pass(model: Any, prompts: Sequence[Tokens], trees: Sequence[Tree]) -> torch.Tensor:
    """Return the next-token logits at every node, as (rows, nodes, vocabulary), in one pass.

    A row is a prompt and then its tree, whose branches an attention mask keeps apart.
    """
    sizes = np.array([len(tree.sees) for tree in trees])
    width = max(len(prompt) + len(tree.tokens) for prompt, tree in zip(prompts, trees, strict=True))
    tokens = np.zeros((len(trees), width), np.int64)
    sees = np.tile(np.tri(width, dtype=bool), (len(trees), 1, 1))
    for row, (prompt, tree) in enumerate(zip(prompts, trees, strict=True)):
        padding = width - len(prompt) - len(tree.tokens)
        tokens[row, padding:] = np.concatenate([prompt, tree.tokens])
        sees[row, padding:, :padding] = False
        sees[row, -sizes[row] :, -sizes[row] :] = tree.sees
    visible = torch.from_numpy(sees).to(model.device)
    logits = model(
        input_ids=torch.from_numpy(tokens).to(model.device),
        position_ids=visible.sum(-1) - 1,
        attention_mask=torch.where(visible, 0.0, -torch.inf)[:, None],
        logits_to_keep=int(sizes.max()),
        use_cache=False,
    ).logits
    # Rows end together, so a smaller tree starts later. Its spare nodes are never read.
    columns = np.minimum(np.arange(sizes.max()) - sizes[:, None], -1)
    return logits[np.arange(len(trees))[:, None], columns]


def separate_passes(model: Any, prompts: Sequence[Tokens], trees: Sequence[Tree]) -> torch.Tensor:
    """Return the same logits with a pass for each branch, for a model that no mask can steer."""
    rows = []
    for prompt, tree in zip(prompts, trees, strict=True):
        logits: dict[int, torch.Tensor] = {}
        for tip in np.flatnonzero(tree.sees.sum(0) == 1):
            branch = np.flatnonzero(tree.sees[tip])
            tokens = torch.tensor([[*prompt, *tree.tokens[branch[1:] - 1]]], device=model.device)
            found = model(input_ids=tokens, use_cache=False).logits[0, -len(branch) :]
            logits |= zip(branch.tolist(), found, strict=True)
        rows.append(torch.stack([logits[node] for node in range(len(logits))]))
    return pad_sequence(rows, batch_first=True)


@torch.no_grad()
def can_share(model: Any) -> bool:
    """Whether the shared pass gives this model's own logits."""
    prompts = [(3, 4, 5), (6,)]
    trees = [build_tree([(7, 8, 9), (10, 11, 12)])] * 2
    expected = separate_passes(model, prompts, trees)
    try:
        found = shared_pass(model, prompts, trees)
    except (TypeError, ValueError, RuntimeError, IndexError):  # it takes no such mask
        return False
    return torch.allclose(found, expected, atol=1e-4 * float(expected.abs().max()))
