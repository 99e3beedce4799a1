"""A language model as a policy: it draws actions, and says how likely they were."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from kilnline.branches.agent.chat import ChatEncoder, Tokens
from kilnline.branches.agent.environment import Actor, Episode, Prompt
from kilnline.branches.agent.trees import (
    Tree,
    build_tree,
    can_share,
    separate_passes,
    shared_pass,
    stack_padded,
    tree_of_choices,
)
from kilnline.core.errors import KilnlineError
from kilnline.engine.memory import in_batches
from kilnline.engine.precision import autocast, cast_type
from kilnline.lm.decoding import Decoder

Tensor = torch.Tensor


class ActionScores(NamedTuple):
    log_probs: Tensor  # (prompts, paths); past a prompt's last path, -inf
    format_loss: Tensor  # (prompts,): -log of the share that the constraints allow, over the nodes


class Scored(NamedTuple):
    """One forward pass. Each prompt has a tree, whose paths are its legal actions."""

    prompts: list[Tokens]
    trees: list[Tree]
    scores: ActionScores


class Written(NamedTuple):
    """A freely written action."""

    tokens: Tokens  # with the one that ends the turn, unless the action was cut off
    surprise: float  # minus its log-probability


class Policy(nn.Module):
    def __init__(
        self, model: Any, encoder: ChatEncoder, *, constrained: bool, max_action_tokens: int
    ) -> None:
        super().__init__()
        self.model = model.eval()
        self.encoder = encoder
        self.constrained = constrained
        self.max_action_tokens = max_action_tokens
        self._pass = shared_pass if can_share(model) else separate_passes
        config = model.config.get_text_config()
        self._context = getattr(config, "max_position_embeddings", None) or float("inf")
        self._window = getattr(config, "sliding_window", None) or float("inf")

    def train(self, mode: bool = True) -> "Policy":
        """Dropout stays off: it would score a sample under another distribution than drew it."""
        return self

    @property
    def room(self) -> float:
        """The most tokens that a prompt may have."""
        return self._context - self.max_action_tokens

    def chooses(self, prompt: Prompt) -> bool:
        """Whether it takes one of the prompt's legal actions, and does not write freely."""
        return self.constrained and bool(prompt.legal)

    def weigh(self, prompts: Sequence[Prompt], step: int = 0) -> Scored:
        """Score every legal action of each prompt. A tree's paths are those actions."""
        tokens, trees = self.legal_trees(prompts, step)
        return Scored(tokens, trees, self.score(tokens, trees))

    def write(
        self, prompts: Sequence[Tokens], uniforms: Sequence[np.ndarray]
    ) -> list[list[Written]]:
        """Sample a group of free texts for each prompt, without gradients.

        A prompt's `uniforms` are its random numbers, of the shape (samples, max_action_tokens).
        """
        counts = [len(numbers) for numbers in uniforms]
        written = iter(self._write(prompts, counts, np.concatenate(uniforms)))
        return [list(islice(written, count)) for count in counts]

    def write_greedily(self, prompts: Sequence[Prompt]) -> list[Tokens]:
        written = self._write(self.tokens(prompts), [1] * len(prompts), None)
        return [action.tokens for action in written]

    def score_written(
        self, prompts: Sequence[Tokens], groups: Sequence[Sequence[Tokens]]
    ) -> Tensor:
        """Return the log-probability of each text of each prompt's group, in one flat tensor."""
        trees = [build_tree(group) for group in groups]
        rows = self.score(prompts, trees, is_constrained=False).log_probs
        return torch.cat([row[: len(group)] for row, group in zip(rows, groups, strict=True)])

    @torch.no_grad()
    def decide(self, prompts: Sequence[Prompt]) -> list[str]:
        """Decode greedily: always take the likeliest token that is allowed."""
        distinct = dict.fromkeys(prompts)
        listed = [prompt for prompt in distinct if self.chooses(prompt)]
        free = [prompt for prompt in distinct if not self.chooses(prompt)]
        decided = {}
        if listed:
            tokens, trees = self.legal_trees(listed)
            edges = self._edge_log_probs(tokens, trees).cpu().numpy()
            for prompt, tree, row in zip(listed, trees, edges, strict=True):
                decided[prompt] = prompt.legal[_greedy_path(tree, row)]
        if free:
            for prompt, action in zip(free, self.write_greedily(free), strict=True):
                decided[prompt] = self.encoder.decode(action)
        return [decided[prompt] for prompt in prompts]

    def decider(self, system: str | None, batch_size: int) -> Actor:
        """Return an actor that decodes greedily, for episodes of one sample each."""

        def act(episodes: Sequence[Episode]) -> list[list[str]]:
            prompts = [episode.prompt(system) for episode in episodes]
            batches = in_batches(self.decide, prompts, batch_size)
            return [[text] for batch in batches for text in batch]

        return act

    def score(
        self, prompts: Sequence[Tokens], trees: Sequence[Tree], *, is_constrained: bool = True
    ) -> ActionScores:
        """Sum the log-probabilities along each path.

        Under constraints, each node's distribution is renormalised over its edges.
        """
        edges = self._edge_log_probs(prompts, trees)
        taken = torch.from_numpy(stack_padded([tree.path_edges for tree in trees])).to(edges.device)
        format_loss = edges.new_zeros(len(trees))
        if is_constrained:
            nodes = stack_padded([tree.edge_nodes + 1 for tree in trees])  # padding is node 0
            siblings = torch.from_numpy(nodes[:, :, None] == nodes[:, None]).to(edges.device)
            # (prompts, edges): the log of the probability of all edges from this edge's node.
            allowed = torch.where(siblings, edges[:, None], -torch.inf).logsumexp(-1)
            format_loss = -(allowed * taken.any(1) / siblings.sum(-1)).sum(-1)
            edges = edges - allowed
        log_probs = torch.where(taken, edges[:, None], 0.0).sum(-1)
        return ActionScores(log_probs.masked_fill(~taken.any(-1), -torch.inf), format_loss)

    def tokens(self, prompts: Sequence[Prompt]) -> list[Tokens]:
        """Encode the prompts, each of which must leave room for an action."""
        tokens = self.encoder.prompts(prompts)
        longest = max(map(len, tokens)) + self.max_action_tokens
        if longest > self._context:
            raise KilnlineError(
                f"a prompt and its action may take {longest} tokens, but the model reads "
                f"{self._context}. Lower agent.data.max_turns, data.max_characters or "
                "train.max_action_tokens, or shorten the observations with data.prompt."
            )
        return tokens

    def legal_trees(
        self, prompts: Sequence[Prompt], step: int = 0
    ) -> tuple[list[Tokens], list[Tree]]:
        tokens = self.tokens(prompts)
        # The step and the prompt pick the one action that the format loss follows to its end.
        trees = []
        for prompt_tokens, choices in zip(tokens, self.encoder.choices(prompts), strict=True):
            whole = hash((step, prompt_tokens)) % len(choices.tails)
            trees.append(tree_of_choices(choices, whole))
        return tokens, trees

    def _edge_log_probs(self, prompts: Sequence[Tokens], trees: Sequence[Tree]) -> Tensor:
        """Return (prompts, edges): the log-probability of each edge's token at its node."""
        # Our mask would replace a sliding window's.
        is_windowed = max(map(len, prompts)) + self.max_action_tokens > self._window
        # transformers recomputes only layers in training mode; their children keep dropout off.
        for layer in self.model.modules():
            if getattr(layer, "gradient_checkpointing", False):
                layer.training = torch.is_grad_enabled()
        forward = separate_passes if is_windowed else self._pass
        logits = forward(self.model, prompts, trees)
        nodes = stack_padded([tree.edge_nodes for tree in trees])
        tokens = stack_padded([tree.edge_tokens for tree in trees])
        return logits.float().log_softmax(-1)[np.arange(len(trees))[:, None], nodes, tokens]

    @torch.no_grad()
    def _write(
        self, prompts: Sequence[Tokens], samples: Sequence[int], uniforms: np.ndarray | None
    ) -> list[Written]:
        """Decode with a cache, greedily without `uniforms`. A prompt's samples share its pass."""
        self.model.eval()
        device = self.model.device
        rows = [torch.tensor(prompt) for prompt in prompts]
        padded = pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left")
        padded = padded.to(device)
        written: list[Tokens] = [()] * sum(samples)
        surprises = np.zeros(len(written))
        live = np.arange(len(written))
        with _cast_once(self.model):
            decoder = Decoder(self.model, padded.clamp_min(0), padded >= 0)
            decoder.keep(torch.repeat_interleave(torch.tensor(samples)).to(device))
            for at in range(self.max_action_tokens):
                if uniforms is None:
                    tokens = decoder.logits.argmax(-1)
                else:
                    tokens = inverse_cdf(decoder.logits, uniforms[live, at, None])[:, 0]
                surprise = nn.functional.cross_entropy(decoder.logits, tokens, reduction="none")
                surprises[live] += surprise.cpu().numpy()
                for row, token in zip(live, tokens.tolist(), strict=True):
                    written[row] += (token,)
                going = (tokens != self.encoder.end).nonzero()[:, 0]
                if not len(going) or at + 1 == self.max_action_tokens:
                    break
                if len(going) < len(live):
                    decoder.keep(going)
                live = live[going.cpu().numpy()]
                decoder.advance(tokens[going])
        return list(map(Written, written, surprises.tolist()))


@contextmanager
def _cast_once(model: Any) -> Iterator[None]:
    """Give the linear layers weights of autocast's type for the length of the block.

    Autocast keeps no copy of a frozen weight, and would cast it again for every token. The copies
    that it keeps of the others would lack a gradient in the scoring pass that follows.
    """
    dtype = cast_type(model.device)
    layers = [module for module in model.modules() if type(module) is nn.Linear]
    originals = [layer.weight for layer in layers]
    try:
        for layer in layers:
            layer.weight = nn.Parameter(layer.weight.detach().to(dtype), requires_grad=False)
        with autocast(model.device, dtype, cache_enabled=False):
            yield
    finally:
        for layer, weight in zip(layers, originals, strict=True):
            layer.weight = weight


def recompute_activations(model: Any) -> None:
    # transformers renamed this within the releases that we support.
    enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
    enable({"use_reentrant": False})


def inverse_cdf(logits: Tensor, uniforms: np.ndarray) -> Tensor:
    """Return, for each row of logits, the outcome that each of its uniform numbers falls on."""
    # A diverged model still draws something, so that the engine can report its loss.
    cumulative = logits.softmax(-1).nan_to_num_(0.0).cpu().cumsum(-1, dtype=torch.double)
    points = torch.from_numpy(np.ascontiguousarray(1 - uniforms)) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, points).to(logits.device)


def _greedy_path(tree: Tree, edge_log_probs: np.ndarray) -> int:
    """Return the path that takes the likeliest edge at every fork."""
    candidates = np.arange(len(tree.path_edges))
    while len(candidates) > 1:
        taken = tree.path_edges[candidates]
        # Edges are numbered path by path, so the first that only some take is at the next fork.
        fork = tree.edge_nodes[np.argmax(taken.any(0) & ~taken.all(0))]
        edges = np.flatnonzero(tree.edge_nodes == fork)
        candidates = candidates[taken[:, edges[np.argmax(edge_log_probs[edges])]]]
    return int(candidates[0])
