"""How busy the gpu presets keep a card. Any other device does the same work at a tiny size."""

import gc
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from transformers import Qwen2Config, Qwen2ForCausalLM

from kilnline.bench.peer import steady_trainer_rate
from kilnline.bench.projects import Project
from kilnline.bench.rows import Row, rate_row
from kilnline.bench.stalls import checkpoint_row
from kilnline.bench.timing import now
from kilnline.branches.mae.data.chips import Chips
from kilnline.branches.mae.training import MaskedObjective
from kilnline.branches.mae.weights import build_model as build_mae
from kilnline.core.errors import KilnlineError
from kilnline.core.packages import has_extra, install_advice
from kilnline.core.progress import say
from kilnline.engine.learner import Learner
from kilnline.engine.objective import Objective
from kilnline.engine.optimizers import rate_for_width
from kilnline.engine.peak import peak_flops
from kilnline.engine.precision import compute_type, type_name
from kilnline.engine.ranks import Ranks
from kilnline.engine.settings import TrainSettings
from kilnline.lm.models import build_model
from kilnline.lm.objective import LanguageObjective
from kilnline.lm.pretrained import with_lora
from kilnline.lm.settings import LmSettings, LmTrainSettings
from kilnline.tokens.bpe import load_tokenizer

_UNTIMED_STEPS = 2  # the first compiles, and the second meets the optimiser's state
_LEAST_TIMED_STEPS = 3
_TIMED_SECONDS = 12
_ASSUMED_SHARE_OF_PEAK = 0.35  # only to choose how many steps to time
_MOST_TIMED_STEPS = 500  # a small model is far from that share
# Qwen2.5-0.5B's, which the agent's gpu preset tunes.
_CHAT_SHAPE: dict[str, Any] = {
    "vocab_size": 151_936,
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}
_TINY_CHAT_SHAPE = _CHAT_SHAPE | {
    "vocab_size": 1024,
    "hidden_size": 28,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
}
_LORA_RANK = 16
_LORA_ROWS = 8
_LORA_LR = 1e-4


class _Timing(NamedTuple):
    row: Row  # the share of the device's peak
    tokens_per_second: float
    steps: int  # with the untimed ones


def text_speed(project: Project, device: torch.device) -> Iterator[Row]:
    """Time the text model, the Trainer on the same model, and the cost of a checkpoint."""
    settings = project.settings
    ours = _language_speed("text", project, settings.model, device)
    yield ours.row
    settings = replace(settings, train=replace(settings.train, steps=ours.steps))
    inputs = (settings, project.paths.tokenizer, project.paths.tokens, device)
    free_memory(device)
    peer, what = steady_trainer_rate(*inputs)
    yield rate_row("gpu:text:trainer", "tokens/s", [ours.tokens_per_second], [peer], what)
    free_memory(device)
    yield checkpoint_row("gpu:text:checkpoints", *inputs)


def physics_speed(project: Project, device: torch.device) -> Iterator[Row]:
    yield _language_speed("physics", project, project.settings.model, device).row


def moe_speed(project: Project, device: torch.device) -> Iterator[Row]:
    shape = replace(project.settings.model, architecture="moe")
    yield _language_speed("moe", project, shape, device).row


def mae_speed(project: Project, device: torch.device) -> Iterator[Row]:
    settings = project.settings
    tokens = project.paths.tokens
    model = build_mae(settings.model, Chips(tokens, "train").geometry, 0)
    train = replace(settings.train, compile=device.type == "cuda")
    objective = MaskedObjective(model, tokens, train)
    yield _time_steps("mae", objective, train, device).row


def lora_speed(project: Project, device: torch.device) -> Iterator[Row]:
    """Time LoRA on a chat model's shape. Its weights are random, so nothing is downloaded."""
    if not has_extra("lora"):
        say(f"gpu:lora was not measured. {install_advice('lora')}")
        return
    shape = _CHAT_SHAPE if device.type == "cuda" else _TINY_CHAT_SHAPE
    model = Qwen2ForCausalLM(Qwen2Config(**shape))
    with_lora(model, _LORA_RANK, 0, "speed:lora")
    train = LmTrainSettings("adamw", _LORA_LR, batch_size=_LORA_ROWS, compile=False)
    objective = LanguageObjective(model, project.paths.tokens, train)
    yield _time_steps("lora", objective, train, device).row


# Each measure, with the branch whose data it trains on.
MEASURES: dict[str, tuple[Callable[[Project, torch.device], Iterator[Row]], str]] = {
    "text": (text_speed, "text"),
    "mae": (mae_speed, "mae"),
    "physics": (physics_speed, "physics"),
    "moe": (moe_speed, "text"),
    "lora": (lora_speed, "text"),
}


def _language_speed(
    name: str, project: Project, shape: LmSettings, device: torch.device
) -> _Timing:
    settings = project.settings
    tokenizer = load_tokenizer(project.paths.tokenizer)
    model = build_model(shape, tokenizer, settings.tokenize.block_size, 0)
    # So short a run would not compile by itself.
    train = replace(settings.train, compile=device.type == "cuda")
    if train.lr is None:
        train = replace(train, lr=rate_for_width(train, shape.shape.hidden))
    objective = LanguageObjective(model, project.paths.tokens, train)
    return _time_steps(name, objective, train, device)


def _time_steps(
    name: str, objective: Objective, train: TrainSettings, device: torch.device
) -> _Timing:
    """Time whole optimiser steps, waiting for the device only before the first and after the last.

    The train stage would log every step of so short a run, and wait each time.
    """
    dtype = compute_type(train.precision, device)
    peak, source = peak_flops(device, dtype)
    cost = objective.cost(dtype.itemsize)
    step_flops = cost.row_flops * train.batch_size
    timed = steps_to_time(step_flops, peak) if device.type == "cuda" else _LEAST_TIMED_STEPS
    steps = _UNTIMED_STEPS + timed
    learner = Learner(objective, replace(train, steps=steps, max_epochs=None), Ranks(0, 1, device))
    for step in range(_UNTIMED_STEPS):
        learner.step(step)

    start = now(device)
    for step in range(_UNTIMED_STEPS, steps):
        figures = learner.step(step)
    seconds = now(device) - start
    if not all(figure.isfinite() for figure in figures.values()):
        raise KilnlineError(f"the loss or its gradient is not finite at step {steps}")

    rate = timed * learner.tokens_per_step / seconds
    achieved = timed * step_flops / seconds
    how = f"{type_name(dtype)}, compiled" if learner.is_compiled else type_name(dtype)
    note = f"{cost.weights / 1e6:.3g} million weights, {how}, {rate:,.0f} tokens/s; {source} peak"
    row = rate_row(f"gpu:{name}:peak", "GFLOP/s", [achieved / 1e9], [peak / 1e9], note)
    return _Timing(row, rate, steps)


def steps_to_time(step_flops: float, peak: float) -> int:
    """Return about as many steps as a card of that peak takes in the time that there is."""
    work = _TIMED_SECONDS * _ASSUMED_SHARE_OF_PEAK * peak
    steps = math.ceil(work / step_flops)
    return min(max(steps, _LEAST_TIMED_STEPS), _MOST_TIMED_STEPS)


def free_memory(device: torch.device) -> None:
    """Release what the last contender held, since each sizes its micro-batches by what is free."""
    if device.type == "cuda":
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()
