"""The peer in most rows: transformers.Trainer, on a model as transformers initialises it."""

import importlib.util
import itertools
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import TrainerCallback

from kilnline.bench.timing import ROUNDS, Burst, burst_steps, now
from kilnline.config.runtime import Runtime
from kilnline.core.processes import keep_freed_memory
from kilnline.engine.cost import Cost
from kilnline.engine.memory import fitting_accumulation
from kilnline.engine.precision import autocast, compute_type, tensor_cores
from kilnline.engine.ranks import Ranks
from kilnline.lm.hf_engine import QUIET_TRAINER, OneDeviceArguments, QuietTrainer
from kilnline.lm.models import construct_model
from kilnline.lm.objective import model_cost
from kilnline.tokens.bpe import load_tokenizer
from kilnline.tokens.packed import TokenFile

PEER = "peer"
# torch's default. We switch cuDNN off because of our masks, which is no reason to slow the peer.
_EVERY_ATTENTION = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]


class PeerRows(torch.utils.data.Dataset):
    """Only when `apart` are documents kept apart, which costs the peer its fastest attention."""

    def __init__(self, file: TokenFile, apart: bool) -> None:
        self._file = file
        self._apart = apart

    def __len__(self) -> int:
        return self._file.rows

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        read = self._file.read(np.array([index]))
        row = {name: torch.from_numpy(values[0]) for name, values in read.items()}
        inputs = {
            "input_ids": row["input_ids"],
            "labels": row["labels"],
            "shift_labels": row["labels"],
        }
        return inputs | ({"position_ids": row["positions"]} if self._apart else {})


def tuning(device: torch.device) -> dict[str, Any]:
    """Return the Trainer's arguments for its best speed on this device."""
    dtype = compute_type(None, device)
    return {"bf16": dtype == torch.bfloat16, "fp16": dtype == torch.float16, "torch_compile": True}


def run_trainer(
    model: Any,
    rows: torch.utils.data.Dataset,
    device: torch.device,
    after_step: Callable[[int, Any], bool | None],
    optimizer: Any = None,
    **arguments: Any,
) -> None:
    """`after_step` gets the step and the optimiser, and may return true to stop."""

    class Hook(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
            should_stop = after_step(state.global_step, given["optimizer"])
            control.should_training_stop |= bool(should_stop)

    keep_freed_memory()  # as our engine does, or else the peer would be slower when it ran first
    model.config.use_cache = False
    with tempfile.TemporaryDirectory() as folder, tensor_cores(device):
        options = {"save_strategy": "no", "use_cpu": device.type == "cpu", **QUIET_TRAINER}
        chosen = OneDeviceArguments(folder, **options, **arguments)
        parts = {"train_dataset": rows, "callbacks": [Hook()], "optimizers": (optimizer, None)}
        QuietTrainer(model=model, args=chosen, **parts).train()


def alternate_with_trainer(
    model: Any,
    rows: torch.utils.data.Dataset,
    batch_size: int,
    amount_per_row: float,
    bursts: Mapping[str, Burst],
    device: torch.device,
) -> dict[str, list[float]]:
    """The tuned Trainer runs once, and pauses after each round of steps while the others work."""
    steps = burst_steps(device)
    start = now(device)
    rates: dict[str, list[float]] = {name: [] for name in (PEER, *bursts)}

    def take_turns(step: int, _: Any) -> None:
        nonlocal start
        if step % steps == 0:
            rates[PEER].append(steps * batch_size * amount_per_row / (now(device) - start))
            for name, run in bursts.items():
                rates[name].append(run())
            start = now(device)

    length = {"max_steps": steps * (ROUNDS + 1), "per_device_train_batch_size": batch_size}
    run_trainer(
        model, rows, device, take_turns, dataloader_drop_last=True, **length, **tuning(device)
    )
    return {name: measured[1:] for name, measured in rates.items()}


@sdpa_kernel(_EVERY_ATTENTION)
def steady_trainer_rate(
    settings: Any, tokenizer: Path, tokens: Path, device: torch.device
) -> tuple[float, str]:
    """Time the Trainer on a text branch's settings, without the first steps, which compile.

    Return its tokens a second, and a note of what was timed.
    """
    train = settings.train
    block = settings.tokenize.block_size
    dtype = compute_type(None, device)
    model = construct_model(settings.model, load_tokenizer(tokenizer), block)
    weights = model.num_parameters()
    cost = model_cost(model, Cost(weights, weights), block, dtype.itemsize, False, block)
    # The estimate is for a pass that is not compiled, and so leaves room for AdamW's moments.
    accumulation = fitting_accumulation(cost, train, Runtime(), Ranks(0, 1, device))
    size = train.batch_size // accumulation
    own: Any = PeerRows(TokenFile(tokens, "train"), apart=False)
    # Built beforehand, so that a loader cannot hold the peer back.
    rows: Any = [own[at % len(own)] for at in range(4 * size * accumulation)]
    is_cuda = device.type == "cuda"
    first = min(2, train.steps - 1)
    times = {}

    def note_time(step: int, _: Any) -> None:
        if step in (first, train.steps):
            times[step] = now(device)

    if importlib.util.find_spec("accelerate"):
        what = "the Trainer"
        options: dict[str, Any] = tuning(device) | {"torch_compile": is_cuda}
        options |= {
            "per_device_train_batch_size": size,
            "gradient_accumulation_steps": accumulation,
        }
        run_trainer(model, rows, device, note_time, max_steps=train.steps, **options)
    else:
        what = "a plain loop in the Trainer's place, which needs accelerate"
        _plain_loop(model.to(device), rows, size, accumulation, train.steps, note_time)
    timed_tokens = (train.steps - first) * size * accumulation * block
    rate = timed_tokens / (times[train.steps] - times[first])
    compiled = ", compiled" if is_cuda else ""
    return rate, f"{what}; fused AdamW{compiled}, {accumulation} x {size} rows"


def _plain_loop(
    model: Any, rows: Any, size: int, accumulation: int, steps: int, after_step: Callable[..., None]
) -> None:
    """What the Trainer does in a step, without its overheads."""
    device = model.device
    dtype = compute_type(None, device)
    forward = torch.compile(model) if device.type == "cuda" else model
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5, fused=True)
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
    batches = itertools.cycle(torch.utils.data.DataLoader(rows, size))
    for step in range(1, steps + 1):
        for batch in itertools.islice(batches, accumulation):
            inputs = {name: value.to(device) for name, value in batch.items()}
            with autocast(device, dtype):
                loss = forward(**inputs, use_cache=False).loss
            scaler.scale(loss / accumulation).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        after_step(step, optimizer)
