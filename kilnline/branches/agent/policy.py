"""A language model as a policy: it draws actions, and says how likely they were."""

from collections.abc import Sequence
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
    """One forward pass. Each prompt has a tree, whose paths are actions."""

    prompts: list[Tokens]
    trees: list[Tree]
    is_constrained: bool
    scores: ActionScores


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

    def chooses(self, prompt: Prompt) -> bool:
        """Whether it takes one of the prompt's legal actions, and does not write freely."""
        return self.constrained and bool(prompt.legal)

    def weigh(self, prompts: Sequence[Prompt], step: int = 0) -> Scored:
        """Score every legal action of each prompt. A tree's paths are those actions."""
        tokens, trees = self.legal_trees(prompts, step)
        return Scored(tokens, trees, True, self.score(tokens, trees, is_constrained=True))

    def write(
        self, prompts: Sequence[Prompt], uniforms: Sequence[np.ndarray]
    ) -> tuple[Scored, list[list[str]]]:
        """Sample free text, and score the samples, which are a tree's paths.

        A prompt's `uniforms` are its random numbers, of the shape (samples, max_action_tokens).
        """
        tokens = self._tokens(prompts)
        counts = [len(numbers) for numbers in uniforms]
        written = iter(self._write(tokens, counts, np.concatenate(uniforms)))
        groups = [list(islice(written, count)) for count in counts]
        trees = [build_tree(group) for group in groups]
        scored = Scored(tokens, trees, False, self.score(tokens, trees, is_constrained=False))
        return scored, [list(map(self.encoder.decode, group)) for group in groups]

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
            written = self._write(self._tokens(free), [1] * len(free), None)
            for prompt, action in zip(free, written, strict=True):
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

    def _tokens(self, prompts: Sequence[Prompt]) -> list[Tokens]:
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
        tokens = self._tokens(prompts)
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

    def _write(
        self, prompts: Sequence[Tokens], samples: Sequence[int], uniforms: np.ndarray | None
    ) -> list[Tokens]:
        """Decode with a cache, greedily without `uniforms`. A prompt's samples share its pass."""
        self.model.eval()
        device = self.model.device
        rows = [torch.tensor(prompt) for prompt in prompts]
        padded = pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left")
        padded = padded.to(device)
        # Autocast would keep these gradient-free copies of the weights for the scoring pass.
        with autocast(device, cast_type(device), cache_enabled=False):
            decoder = Decoder(self.model, padded.clamp_min(0), padded >= 0)
            decoder.keep(torch.repeat_interleave(torch.tensor(samples)).to(device))
            written: list[Tokens] = [()] * sum(samples)
            live = np.arange(len(written))
            for at in range(self.max_action_tokens):
                if uniforms is None:
                    tokens = decoder.logits.argmax(-1)
                else:
                    tokens = inverse_cdf(decoder.logits, uniforms[live, at, None])[:, 0]
                for row, token in zip(live, tokens.tolist(), strict=True):
                    written[row] += (token,)
                going = (tokens != self.encoder.end).nonzero()[:, 0]
                if not len(going) or at + 1 == self.max_action_tokens:
                    break
                if len(going) < len(live):
                    decoder.keep(going)
                live = live[going.cpu().numpy()]
                decoder.advance(tokens[going])
        return written


def recompute_activations(model: Any) -> None:
    # transformers renamed this within the releases that we support.
    enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
    enable({"use_reentrant": False})


def inverse_cdf(logits: Tensor, uniforms: np.ndarray) -> Tensor:
    """Return, for each row of logits, the outcome that each of its uniform numbers falls on."""
    # A diverged model still draws something, so that the engine can report its loss.
    cumulative = logits.cpu().double().softmax(-1).nan_to_num(0.0).cumsum(-1)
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
