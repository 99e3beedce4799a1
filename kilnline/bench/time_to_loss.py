"""How soon we reach the validation loss that the Trainer reaches in its allotted time."""

import math
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from kilnline.bench.inputs import QUIET, Inputs, laptop_settings
from kilnline.bench.peer import PeerRows, run_trainer, tuning
from kilnline.bench.rows import Row
from kilnline.bench.timing import now
from kilnline.branches.physics.model.initial import initial_model
from kilnline.engine.loop import train
from kilnline.lm.models import construct_model
from kilnline.lm.objective import mean_loss
from kilnline.lm.settings import LmSettings, LmTrainSettings
from kilnline.lm.training import starting_objective
from kilnline.tokens.bpe import load_tokenizer
from kilnline.tokens.packed import IGNORED, TokenFile

PROBE_SHARE = 0.1  # of the allotted time, for each setting that a peer tries briefly
_WARMUP = 0.05
FEWEST_PEER_STEPS = 20  # beating a peer that spent its time compiling would show nothing
_CLOSE = 1.18  # our search stops when a budget that fails is within this of one that succeeds


@dataclass(frozen=True)
class Problem:
    """What the peer trains: on which tokens, which model, and whether documents are kept apart."""

    name: str
    tokens: Path
    shape: LmSettings
    batch_size: int
    apart: bool


@dataclass(frozen=True)
class Outcome:
    loss: float
    seconds: float
    work: int  # steps, or whatever else sets a run's length
    how: str = ""


def on_scenes(inputs: Inputs) -> Iterator[Row]:
    """Race the Trainer with AdamW, on the laptop preset's codec, model and batch."""
    laptop = laptop_settings("physics")
    tokens = inputs.scene_tokens(laptop.tokenizer.codec)
    rows = inputs.rows(laptop.train.batch_size)
    peers = adamw_peers(inputs, Problem("scenes", tokens, laptop.model, rows, apart=True))

    def ours(steps: int) -> Outcome:
        settings = replace(laptop.train, steps=steps, batch_size=rows, validations=1)
        build = partial(initial_model, codec_folder=tokens)
        return timed_training(inputs, tokens, build, laptop.model, settings)

    yield from race("scenes", peers, ours, max(1, peers["default"].work // 3))


def adamw_peers(inputs: Inputs, problem: Problem) -> dict[str, Outcome]:
    """Run the Trainer as it comes, and tuned. Where tuning does not help, a user would leave it."""
    tuned = tuning(inputs.device)
    run = partial(timed_peer, inputs, problem)
    probe = partial(run, seconds=inputs.peer_seconds * PROBE_SHARE, bf16=tuned["bf16"])
    default = cache(lambda rate: run(rate, inputs.peer_seconds))

    def search() -> dict[str, Any]:
        lr = best_rate(lambda rate: probe(rate).loss)
        # A probe favours a higher rate than the whole run does, so lower ones are run in full.
        while or_worst(default(lr / 2).loss) < or_worst(default(lr).loss):
            lr /= 2
        return {"lr": lr}

    lr = inputs.peer_choice(f"AdamW on {problem.name}", search)["lr"]
    as_it_comes = default(lr)
    with_tuning = run(lr, inputs.peer_seconds, **tuned)
    better = min(as_it_comes, with_tuning, key=lambda outcome: or_worst(outcome.loss))
    return {"default": as_it_comes, "tuned": better}


def race(
    problem: str, peers: Mapping[str, Outcome], ours: Callable[[int], Outcome], first_guess: int
) -> Iterator[Row]:
    """Yield how soon we reach each peer's loss. `ours` trains for an amount of work."""
    tried: list[Outcome] = []
    for name, peer in peers.items():
        label = f"time-to-loss-{name}:{problem}"
        if peer.work < FEWEST_PEER_STEPS:
            print(
                f"{label} was not measured: the peer had time for only {peer.work} steps. "
                "Raise --seconds.",
                file=sys.stderr,
            )
            continue
        tried = tried or [ours(first_guess)]
        reached = soonest(ours, tried, peer.loss, 2 * peer.seconds)
        note = f"peer {peer.loss:.4f} ({peer.how}); ours {reached.loss:.4f} ({reached.how})"
        ratio = peer.seconds / reached.seconds if reached.loss <= peer.loss else 0.0
        yield Row(label, "seconds", reached.seconds, peer.seconds, ratio, note)


def best_rate(loss_at: Callable[[float], float], start: float = 1e-3) -> float:
    """Walk by factors of two until both neighbours are worse."""
    loss = cache(lambda power: or_worst(loss_at(start * 2.0**power)))
    power = 0
    while loss(power) == math.inf:  # it diverged
        power -= 1
    while True:
        best = min((power, power - 1, power + 1), key=loss)
        if best == power:
            return start * 2.0**power
        power = best


def or_worst(loss: float) -> float:
    return loss if math.isfinite(loss) else math.inf


def soonest(
    run: Callable[[int], Outcome], tried: list[Outcome], goal: float, give_up_seconds: float
) -> Outcome:
    """Bisect for the shortest run that reaches the goal. Each has a schedule of its own length."""
    while True:
        tried.sort(key=lambda outcome: outcome.work)
        best = next((outcome for outcome in tried if outcome.loss <= goal), None)
        if best is None:
            if tried[-1].seconds > give_up_seconds:
                return tried[-1]
            work = math.ceil(_CLOSE**2 * tried[-1].work)
        else:
            shorter = [outcome.work for outcome in tried if outcome.work < best.work]
            fails = max(shorter, default=0)
            if best.work <= max(_CLOSE * fails, fails + 1):
                return best
            guess = math.sqrt(fails * best.work) if fails else best.work / _CLOSE**2
            work = max(fails + 1, int(guess))
        tried.append(run(work))


def _cold_start(folder: str) -> None:
    """Compiling counts, so nothing compiled earlier may be found."""
    torch.compiler.reset()
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder


def timed_training(
    inputs: Inputs,
    tokens: Path,
    build: Callable[..., Any],
    shape: LmSettings,
    settings: LmTrainSettings,
) -> Outcome:
    """Time a run of ours from a cold start. `build` takes what `build_model` does."""
    val = TokenFile(tokens, "val")
    with tempfile.TemporaryDirectory() as folder:
        _cold_start(folder)
        start = now(inputs.device)
        model = build(shape, load_tokenizer(tokens), val.block_size, settings.seed)
        objective = starting_objective(model, tokens, shape, settings)
        train(objective, settings, QUIET, Path(folder, "run"))
        seconds = now(inputs.device) - start
    how = f"{settings.steps} steps of {settings.batch_size} rows"
    outcome = Outcome(mean_loss(model, val), seconds, settings.steps, how)
    print(f"ours: {outcome}", file=sys.stderr, flush=True)
    return outcome


def timed_peer(
    inputs: Inputs,
    problem: Problem,
    lr: float,
    seconds: float,
    build: Callable[[], Any] | None = None,
    optimizer: Callable[[Any, float], Any] | None = None,
    **options: Any,
) -> Outcome:
    """Run the Trainer for `seconds`, with a rate that warms up and then decays by the clock.

    By default it is the problem's llama, under the Trainer's own AdamW.
    """
    file = TokenFile(problem.tokens, "train")
    how = ", ".join([f"lr {lr:g}", *(name for name, is_on in options.items() if is_on)])
    llama = partial(construct_model, problem.shape, load_tokenizer(problem.tokens), file.block_size)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        _cold_start(folder)
        start = now(inputs.device)
        model = (build or llama)().to(inputs.device)
        options["optimizer"] = optimizer and optimizer(model, lr / 100)
        rows = PeerRows(file, problem.apart)
        end = start + seconds
        steps = _train_until(model, rows, inputs.device, lr, end, problem.batch_size, options)
        elapsed = now(inputs.device) - start
    outcome = Outcome(_peer_loss(model, problem), elapsed, steps, f"{steps} steps, {how}")
    print(f"{problem.name}, peer: {outcome}", file=sys.stderr, flush=True)
    return outcome


def _train_until(
    model: Any,
    rows: PeerRows,
    device: torch.device,
    lr: float,
    deadline: float,
    batch_size: int,
    options: dict[str, Any],
) -> int:
    began = 0.0
    done = 0

    def follow_the_clock(step: int, optimizer: Any) -> bool:
        nonlocal began, done
        began = began or now(device)  # the schedule starts once compiling is over
        done = step
        used = (now(device) - began) / max(deadline - began, 1e-9)
        for group in optimizer.param_groups:
            group["lr"] = lr * max(0.0, min(used / _WARMUP, (1 - used) / (1 - _WARMUP)))
        return now(device) >= deadline

    run_trainer(
        model,
        rows,
        device,
        follow_the_clock,
        learning_rate=lr / 100,
        max_steps=10**7,
        per_device_train_batch_size=batch_size,
        dataloader_drop_last=True,  # a short last batch would be compiled anew
        **options,
    )
    return done


@torch.no_grad()
def _peer_loss(model: Any, problem: Problem) -> float:
    """Score the labels that `mean_loss` does, with the context that the peer was trained with."""
    rows = PeerRows(TokenFile(problem.tokens, "val"), problem.apart)
    model.eval()
    total = 0.0
    count = 0
    for batch in DataLoader(rows, problem.batch_size):
        inputs = {name: value.to(model.device) for name, value in batch.items()}
        total += model(**inputs, num_items_in_batch=1).loss.item()  # which makes it a sum
        count += int((batch["labels"] != IGNORED).sum())
    return total / count
