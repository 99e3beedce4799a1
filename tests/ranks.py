"""Run under torchrun by test_distributed.py: trains many tiny cases in one start of two ranks."""

import sys
from dataclasses import replace
from pathlib import Path

import torch

from kilnline.engine.loop import train
from kilnline.engine.ranks import is_main_rank
from kilnline.lm.models import save_model
from tests.tiny import EVERY_STEP, interrupt, tiny_model, tiny_objective

# By name: the architecture, its options, and train settings.
CASES = {
    "llama": ("llama", {}, {"optimizer": "muon", "ema": 0.8, "accumulation": 2}),
    "bfloat16": ("llama", {}, {"precision": "bfloat16", "activation_checkpointing": True}),
    "tied": ("llama", {"tie_word_embeddings": True}, {"activation_checkpointing": True}),
    "own-pass": ("llama", {"attention_bias": True}, {"optimizer": "adamw", "keep": "best"}),
    "moe": ("moe", {"router_aux_loss_coef": 0.0}, {"optimizer": "muon"}),
    "mamba": ("mamba", {}, {"optimizer": "adamw"}),
    "gru": ("gru", {}, {"optimizer": "adamw", "activation_checkpointing": True}),
    "conv": ("conv", {"pair_buckets": 101}, {"optimizer": "muon"}),
}


def run_case(name, folder, checkpoints, runtime=EVERY_STEP, stop=None):
    architecture, options, changes = CASES[name]
    model = tiny_model(architecture, options=options)
    changes = {"steps": 6, "batch_size": 5, "lr": 0.002} | changes
    objective, settings = tiny_objective(folder, model, **changes)
    if stop:
        interrupt(objective, stop)
    try:
        train(objective, settings, runtime, folder / f"{checkpoints}-{name}")
    except KeyboardInterrupt:
        return objective
    return objective


if __name__ == "__main__":
    folder, sharded = Path(sys.argv[1]), replace(EVERY_STEP, parallelism="fsdp")
    for name in CASES:
        # It goes on from one process's checkpoint, and leaves one that a lone process can resume.
        stopped = run_case(name, folder, "shared", sharded, stop=4)
        parts = [weight.to_local().numel() for weight in stopped.model.parameters()]
        assert sum(parts) < 0.6 * sum(weight.numel() for weight in stopped.model.parameters())
        # With no room for whole gradients, they are reduced after each micro-batch.
        cramped = replace(sharded, checkpoint_seconds=30, memory_gigabytes=0.5)
        model = run_case(name, folder, "sharded", cramped).model
        assert model(torch.ones(1, 3, dtype=torch.long)).logits.isfinite().all()
        if is_main_rank():
            save_model(model, folder / f"model-{name}")
