"""The train stage's output: the policy after REINFORCE, and in a subfolder the one before."""

from pathlib import Path
from typing import Any

import torch

from kilnline.branches.agent.chat import ChatEncoder, load_chat_tokenizer
from kilnline.branches.agent.policy import Policy
from kilnline.engine.history import TRAINING, TRAINING_FILE
from kilnline.engine.precision import autocast, compute_type
from kilnline.lm.models import load_model

BEFORE = "before"


def trained_with(output: Path) -> dict[str, Any]:
    """Return the `model` and `train` params of a train stage's output."""
    return TRAINING.read(output / TRAINING_FILE)["params"]


def load_policy(output: Path, *, before: bool = False) -> Policy:
    train = trained_with(output)["train"]
    return Policy(
        load_model(output / BEFORE if before else output).float(),
        ChatEncoder(load_chat_tokenizer(output)),
        constrained=train["constrained"],
        max_action_tokens=train["max_action_tokens"],
    )


def scoring_precision(output: Path, device: torch.device) -> Any:
    """Return a context in which the policy computes as it did in training."""
    return autocast(device, compute_type(trained_with(output)["train"]["precision"], device))
