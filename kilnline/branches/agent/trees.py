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


def shared_pass(model: Any, prompts: Sequence[Tokens], trees: Sequence[Tree]) -> torch.Tensor:
    """The next-token logits at every node: (rows, nodes, vocabulary).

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
    """For a model that a mask cannot steer, such as a recurrent one: a pass for each branch."""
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
    prompts, trees = [(3, 4, 5), (6,)], [build_tree([(7, 8, 9), (10, 11, 12)])] * 2
    expected = separate_passes(model, prompts, trees)
    try:
        found = shared_pass(model, prompts, trees)
    except (TypeError, ValueError, RuntimeError, IndexError):  # it takes no such mask
        return False
    return torch.allclose(found, expected, atol=1e-4 * float(expected.abs().max()))
