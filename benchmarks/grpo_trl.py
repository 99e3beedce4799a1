"""TRL's side of grpo_race.py, which runs this file with the Python of TRL's own environment.

It trains for so many CPU seconds, and keeps the weights at even shares of that time.
"""

import argparse
import copy
import importlib
import json
import sys
import time
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
import trl

_SNAPSHOTS = 4
_DECAY = 0.5  # the share of the time over which the rate falls to zero, as kilnline's does


class Clock(transformers.TrainerCallback):
    """Counts the CPU seconds of training alone, and ends the run when they are spent."""

    def __init__(self, seconds: float, folder: Path) -> None:
        self.seconds = seconds
        self.folder = folder
        self.spent = 0.0
        self.snapshots: dict[int, float] = {}  # seconds, by step

    def rate_share(self, step: int) -> float:
        return max(0.0, min(1.0, (1 - self.spent / self.seconds) / _DECAY))

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._start = time.process_time()

    def on_step_end(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        self.spent += time.process_time() - self._start
        if self.spent >= self.seconds * (len(self.snapshots) + 1) / _SNAPSHOTS:
            model.save_pretrained(self.folder / str(state.global_step))
            self.snapshots[state.global_step] = self.spent
        control.should_training_stop = self.spent >= self.seconds


def sample_from_a_cast_copy(model: Any) -> None:
    """Spare TRL autocast's copy of all weights for every token, which kilnline avoids too."""
    cast = copy.deepcopy(model).bfloat16().eval()

    def generate(*arguments: Any, **options: Any) -> Any:
        cast.load_state_dict(model.state_dict())
        return cast.generate(*arguments, **options)

    model.generate = generate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "rows", "reward", "folder"):
        parser.add_argument(name)
    for name in ("seconds", "lr"):
        parser.add_argument(name, type=float)
    for name in ("prompts", "samples", "max_tokens", "seed"):
        parser.add_argument(name, type=int)
    given = parser.parse_args()

    sys.path.append(".")
    module, _, name = given.reward.partition(":")
    reward = getattr(importlib.import_module(module), name)

    def rewards(completions: list[Any], row: list[Any], **_: Any) -> list[float]:
        return [
            float(reward(completion[0]["content"], fields))
            for completion, fields in zip(completions, row, strict=True)
        ]

    rows = [
        {"prompt": [{"role": "user", "content": fields["prompt"]}], "row": fields}
        for fields in json.loads(Path(given.rows).read_text())
    ]
    folder = Path(given.folder)
    config = trl.GRPOConfig(
        output_dir=str(folder),
        per_device_train_batch_size=given.prompts * given.samples,
        num_generations=given.samples,
        max_completion_length=given.max_tokens,
        max_steps=10**6,  # the clock ends the run
        seed=given.seed,
        use_cpu=True,
        bf16=torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported(),
        activation_checkpointing=False,  # which is on by default, and costs time
        beta=0.0,  # so there is no reference model
        logging_steps=2,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(given.model, dtype=torch.float32)
    if config.bf16:
        sample_from_a_cast_copy(model)
    clock = Clock(given.seconds, folder)
    optimizer = torch.optim.AdamW(model.parameters(), given.lr, weight_decay=0.0, fused=True)
    trainer = trl.GRPOTrainer(
        model,
        reward_funcs=rewards,
        args=config,
        train_dataset=datasets.Dataset.from_list(rows),
        callbacks=[clock],
        optimizers=(optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, clock.rate_share)),
    )
    trainer.train()
    (folder / "seconds.json").write_text(json.dumps(clock.snapshots))


if __name__ == "__main__":
    main()
