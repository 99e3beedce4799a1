"""A language model as a policy: it draws actions, and says how likely they were."""

from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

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
        self.model, self.encoder = model.eval(), encoder
        self.constrained, self.max_action_tokens = constrained, max_action_tokens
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
        """The paths are the legal actions."""
        tokens, trees = self.legal_trees(prompts, step)
        return Scored(tokens, trees, True, self.score(tokens, trees, is_constrained=True))

    def write(
        self, prompts: Sequence[Prompt], uniforms: Sequence[np.ndarray]
    ) -> tuple[Scored, list[list[str]]]:
        """The paths are samples. A prompt's `uniforms` are (samples, max_action_tokens)."""
        tokens, counts = self._tokens(prompts), [len(own) for own in uniforms]
        written = iter(self._write(tokens, counts, np.concatenate(uniforms)))
        groups = [list(islice(written, count)) for count in counts]
        trees = [build_tree(group) for group in groups]
        scored = Scored(tokens, trees, False, self.score(tokens, trees, is_constrained=False))
        return scored, [list(map(self.encoder.decode, group)) for group in groups]

    @torch.no_grad()
    def decide(self, prompts: Sequence[Prompt]) -> list[str]:
        """What the policy writes when it always takes the likeliest token that is allowed."""
        distinct, decided = dict.fromkeys(prompts), {}
        if listed := [one for one in distinct if self.chooses(one)]:
            tokens, trees = self.legal_trees(listed)
            edges = self._edge_log_probs(tokens, trees).cpu().numpy()
            for prompt, tree, row in zip(listed, trees, edges, strict=True):
                decided[prompt] = prompt.legal[_greedy_path(tree, row)]
        if free := [one for one in distinct if not self.chooses(one)]:
            written = self._write(self._tokens(free), [1] * len(free), None)
            decided |= zip(free, map(self.encoder.decode, written), strict=True)
        return [decided[prompt] for prompt in prompts]

    def decider(self, system: str | None, batch_size: int) -> Actor:
        def act(episodes: Sequence[Episode]) -> list[list[str]]:
            batches = in_batches(self.decide, [one.prompt(system) for one in episodes], batch_size)
            return [[text] for batch in batches for text in batch]

        return act

    def score(
        self, prompts: Sequence[Tokens], trees: Sequence[Tree], *, is_constrained: bool = True
    ) -> ActionScores:
        """Under constraints, each node's distribution is renormalised over its edges."""
        edges = self._edge_log_probs(prompts, trees)
        taken = torch.from_numpy(stack_padded([tree.path_edges for tree in trees])).to(edges.device)
        format_loss = edges.new_zeros(len(trees))
        if is_constrained:
            nodes = stack_padded([tree.edge_nodes + 1 for tree in trees])  # padding is node 0
            siblings = torch.from_numpy(nodes[:, :, None] == nodes[:, None]).to(edges.device)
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
        pairs = zip(tokens, self.encoder.choices(prompts), strict=True)
        return tokens, [
            tree_of_choices(one, hash((step, own)) % len(one.tails)) for own, one in pairs
        ]

    def _edge_log_probs(self, prompts: Sequence[Tokens], trees: Sequence[Tree]) -> Tensor:
        # Our mask would replace a sliding window's.
        is_windowed = max(map(len, prompts)) + self.max_action_tokens > self._window
        # transformers recomputes only layers in training mode; their children keep dropout off.
        layers = [one for one in self.model.modules() if getattr(one, "gradient_checkpointing", 0)]
        for layer in layers:
            layer.training = torch.is_grad_enabled()
        logits = (separate_passes if is_windowed else self._pass)(self.model, prompts, trees)
        nodes = stack_padded([tree.edge_nodes for tree in trees])
        tokens = stack_padded([tree.edge_tokens for tree in trees])
        return logits.float().log_softmax(-1)[np.arange(len(trees))[:, None], nodes, tokens]

    def _write(
        self, prompts: Sequence[Tokens], samples: Sequence[int], uniforms: np.ndarray | None
    ) -> list[Tokens]:
        """Decode with a cache. Each prompt is read once, for all of its samples."""
        self.model.eval()
        device = self.model.device
        backwards = torch.from_numpy(stack_padded([np.array(one[::-1]) + 1 for one in prompts]))
        padded = backwards.flip(1).to(device) - 1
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
    """For each row of logits, the outcome that each of its uniform numbers falls on."""
    # A diverged model still draws something, so that the engine can report its loss.
    cumulative = logits.cpu().double().softmax(-1).nan_to_num(0.0).cumsum(-1)
    points = torch.from_numpy(np.ascontiguousarray(1 - uniforms)) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, points).to(logits.device)


def _greedy_path(tree: Tree, edge_log_probs: np.ndarray) -> int:
    left = np.arange(len(tree.path_edges))
    while len(left) > 1:
        taken = tree.path_edges[left]
        # Edges are numbered path by path, so the first that only some take is at the next fork.
        fork = tree.edge_nodes[np.argmax(taken.any(0) & ~taken.all(0))]
        edges = np.flatnonzero(tree.edge_nodes == fork)
        left = left[taken[:, edges[np.argmax(edge_log_probs[edges])]]]
    return int(left[0])
