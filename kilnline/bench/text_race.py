"""How soon we reach the bits per byte that a Trainer reaches on text in its allotted time."""

import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from kilnline.bench.inputs import TEXT_BLOCK, Inputs, laptop_settings
from kilnline.bench.peer import tuning
from kilnline.bench.rows import Row
from kilnline.bench.time_to_loss import (
    FEWEST_PEER_STEPS,
    PROBE_SHARE,
    Outcome,
    Problem,
    adamw_peers,
    or_worst,
    race,
    timed_peer,
    timed_training,
)
from kilnline.branches.text.data.corpus import read_documents, scored_text
from kilnline.engine.optimizers import rate_for_width
from kilnline.engine.optimizers.muon import Muon
from kilnline.engine.precision import has_native_bfloat16
from kilnline.lm.models import build_model, construct_model
from kilnline.lm.settings import LmSettings
from kilnline.lm.sizing import SECONDS_WORTH_COMPILING, Sized, sized_for
from kilnline.tokens.bpe import load_tokenizer
from kilnline.tokens.packed import TokenFile

_FIRST_TRY = 0.25  # the share of the peer's time with which the search for our run starts
_PEER_SIZES = ((64, 2), (96, 2), (128, 3), (192, 4), (256, 4), (384, 6), (512, 8), (768, 12))
_GIGA = 1e9
_DECAY = 0.1  # the default of torch's Muon


class Recipe(NamedTuple):
    """The settings among which the strongest peer is searched for."""

    model_type: str = "llama"
    size: int = 1  # in _PEER_SIZES
    vocab_size: int = 2048
    block: int = TEXT_BLOCK
    batch_tokens: int = 2048
    lr: float = 0.008
    momentum: float = 0.95
    attention: str = "sdpa"
    compiles: bool = False


Move = Callable[[Recipe], Recipe]


def _times(key: str, factor: float, least: float = 0) -> Move:
    def move(recipe: Recipe) -> Recipe:
        value = getattr(recipe, key)
        return recipe._replace(**{key: type(value)(max(value * factor, least))})

    return move


def _resized(by: int) -> Move:
    def move(recipe: Recipe) -> Recipe:
        return recipe._replace(size=min(max(recipe.size + by, 0), len(_PEER_SIZES) - 1))

    return move


def _compiled(recipe: Recipe) -> Recipe:
    return recipe._replace(compiles=True)


# What a longer run may favour.
_GROWTH: tuple[Move, ...] = (
    _resized(1),
    _times("batch_tokens", 2),
    _times("lr", 0.5),
    _times("vocab_size", 2),
    lambda recipe: recipe._replace(block=min(2 * recipe.block, recipe.batch_tokens)),
)
# Short probes are cheap, so they try the other settings and the opposite moves too.
_PROBED: tuple[Move, ...] = (
    lambda recipe: recipe._replace(attention="eager"),  # on a CPU, sdpa is slow in bfloat16
    lambda recipe: recipe._replace(model_type="nanochat"),
    lambda recipe: recipe._replace(momentum=0.85),
    _times("lr", 2),
    _times("batch_tokens", 0.5, least=512),
    _times("block", 0.5, least=64),
    _resized(-1),
    *_GROWTH,
)
# Compiling may pay only once the model has grown, so it is tried again at the end.
_IN_FULL = (_compiled, *_GROWTH, _compiled)


def on_text(inputs: Inputs) -> Iterator[Row]:
    """Race the Trainer with AdamW, on llama small."""
    tokens = inputs.text_tokens(16_384)
    problem = Problem("text", tokens, LmSettings(size="small"), inputs.rows(8), apart=False)
    peers = adamw_peers(inputs, problem)
    per_byte = {name: _per_byte(inputs, tokens, peer) for name, peer in peers.items()}
    yield from _race(inputs, per_byte, "llama")


def against_the_best(inputs: Inputs) -> Iterator[Row]:
    """Race the Trainer with Muon, on the model that suits it best.

    The row `best` is for our default, a stock llama, and the row `conv` for that architecture.
    """
    run = cache(partial(_muon_peer, inputs))

    def loss_after(seconds: float, recipe: Recipe) -> float:
        outcome = run(recipe, seconds)  # with few steps, the last would overrun the time by much
        return outcome.loss if outcome.work >= FEWEST_PEER_STEPS else math.inf

    def search() -> dict[str, Any]:
        start = Recipe(batch_tokens=inputs.rows(Recipe().batch_tokens))
        start = descend(partial(loss_after, inputs.peer_seconds * PROBE_SHARE), start, _PROBED)
        return descend(partial(loss_after, inputs.peer_seconds), start, _IN_FULL)._asdict()

    best = Recipe(**inputs.peer_choice("best", search))
    peer = run(best, inputs.peer_seconds)
    yield from _race(inputs, {"best": peer}, "llama")
    yield from _race(inputs, {"conv": peer}, "conv")


def descend(loss_of: Callable[[Recipe], float], start: Recipe, moves: Sequence[Move]) -> Recipe:
    """One round of coordinate descent: each move is repeated for as long as it helps."""
    best = start
    for move in moves:
        while True:
            moved = move(best)
            moved_loss = or_worst(loss_of(moved))
            best_loss = or_worst(loss_of(best))
            if moved_loss >= best_loss:
                break
            best = moved
    return best


def trained(
    inputs: Inputs,
    sized: Sized,
    architecture: str = "llama",
    *,
    init: Any = None,
    **train_changes: Any,
) -> Outcome:
    """Train a model of this size with the laptop preset's recipe. Its loss is in bits per byte."""
    laptop = laptop_settings("text")
    tokens = inputs.text_tokens(sized.vocab_size, sized.block)
    rows = sized.batch_tokens // sized.block
    steps = math.ceil(sized.tokens / rows / sized.block)
    settings = replace(laptop.train, steps=steps, max_epochs=None, batch_size=rows, validations=1)
    settings = replace(settings, **train_changes)
    settings = replace(settings, lr=settings.lr or rate_for_width(settings, sized.shape.hidden))
    shape = replace(laptop.model, architecture=architecture, **sized.shape._asdict())
    shape = replace(shape, init=init or shape.init)
    return _per_byte(inputs, tokens, timed_training(inputs, tokens, build_model, shape, settings))


def _race(inputs: Inputs, peers: Mapping[str, Outcome], architecture: str) -> Iterator[Row]:
    """Our runs are sized as `kilnline run --minutes` sizes them."""
    size_for = partial(sized_for, architecture, laptop_settings("text").train.loss)
    corpus = len(TokenFile(inputs.text_tokens(Recipe().vocab_size), "train").tokens)

    # A short run shows the speed, from which the search takes its first guess.
    work = inputs.rows(1) * inputs.peer_seconds
    speed = work / trained(inputs, size_for(work * _GIGA), architecture).seconds

    def ours(gigaflops: int) -> Outcome:
        sized = size_for(gigaflops * _GIGA, corpus)
        compiles = gigaflops / speed >= SECONDS_WORTH_COMPILING
        outcome = trained(inputs, sized, architecture, compile=compiles)
        how = f"{architecture} of width {sized.shape.hidden}, {outcome.how}"
        if compiles:
            how += ", compiled"
        return replace(outcome, work=gigaflops, how=how)

    seconds = _FIRST_TRY * inputs.peer_seconds
    yield from race("text", peers, ours, math.ceil(speed * seconds))


def _per_byte(inputs: Inputs, tokens: Path, outcome: Outcome) -> Outcome:
    """Convert a loss in nats a token to bits per byte, so that vocabularies compare."""
    documents = read_documents(inputs.corpus(), "val")
    size = sum(len(scored_text(document).encode()) + 1 for document in documents)
    bits = outcome.loss * TokenFile(tokens, "val").targets / math.log(2)
    return replace(outcome, loss=bits / size)


class _MuonAndAdamW(torch.optim.AdamW):
    """The Trainer takes one optimiser, and `torch.optim.Muon` only the hidden matrices."""

    def __init__(self, model: Any, lr: float, momentum: float) -> None:
        hidden = [weight for weight in model.model.layers.parameters() if weight.ndim == 2]
        hidden_ids = {id(weight) for weight in hidden}
        others = [weight for weight in model.parameters() if id(weight) not in hidden_ids]
        super().__init__(others, lr, betas=(0.9, 0.95), weight_decay=0.0, fused=True)
        # torch's always iterates in bfloat16. Emulated, that takes most of a step, so we lend ours.
        options: dict[str, Any] = {"lr": lr, "weight_decay": _DECAY, "momentum": momentum}
        self._muon = (
            torch.optim.Muon(hidden, adjust_lr_fn="match_rms_adamw", **options)
            if has_native_bfloat16(model.device)
            else Muon(hidden, options)
        )

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        self._muon.param_groups[0]["lr"] = self.param_groups[0]["lr"]
        self._muon.step()
        super().step()


def _muon_peer(inputs: Inputs, recipe: Recipe, seconds: float) -> Outcome:
    tokens = inputs.text_tokens(recipe.vocab_size, recipe.block)
    hidden, layers = _PEER_SIZES[recipe.size]
    rows = max(1, recipe.batch_tokens // recipe.block)
    shape = LmSettings(hidden=hidden, mlp=3 * hidden, layers=layers, heads=hidden // 32)
    problem = Problem("text", tokens, shape, rows, apart=False)

    def nanochat() -> Any:
        config = transformers.NanoChatConfig(
            vocab_size=load_tokenizer(tokens).get_vocab_size(),
            hidden_size=hidden,
            intermediate_size=4 * hidden,
            num_hidden_layers=layers,
            num_attention_heads=hidden // 32,
            max_position_embeddings=recipe.block,
        )
        return transformers.NanoChatForCausalLM(config)

    def build() -> Any:
        if recipe.model_type == "nanochat":
            model = nanochat()
        else:
            model = construct_model(shape, load_tokenizer(tokens), recipe.block)
        model.set_attn_implementation(recipe.attention)
        return model

    optimizer = partial(_MuonAndAdamW, momentum=recipe.momentum)
    options = tuning(inputs.device) | {"torch_compile": recipe.compiles}
    outcome = timed_peer(inputs, problem, recipe.lr, seconds, build, optimizer, **options)
    how = (
        f"{recipe.model_type} of width {hidden} and {layers} layers, vocabulary "
        f"{recipe.vocab_size}, {rows} rows of {recipe.block}, {recipe.attention} attention, "
        f"Muon with momentum {recipe.momentum}, {outcome.how}"
    )
    outcome = replace(_per_byte(inputs, tokens, outcome), how=how)
    print(f"text, peer: {outcome.loss:.4f} bits per byte with {how}", file=sys.stderr, flush=True)
    return outcome
