"""The next-token logits at every node of a batch of trees: (rows, nodes, vocabulary)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from kilnline.agent.encoding.chat import Tokens
from kilnline.agent.model.trees import Tree, build_tree


def shared_pass(model: Any, prompts: Sequence[Tokens], trees: Sequence[Tree]) -> torch.Tensor:
    """A row is a prompt and then its tree, whose branches an attention mask keeps apart."""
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
