"""The warm start's examples. Each action is drawn uniformly, so they hold no answers."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from kilnline.agent.data.cases import Case
from kilnline.agent.encoding.chat import ChatEncoder
from kilnline.tokens.packed import START, TARGET, Run, write_token_files

_ONE_IN = 20


def write_examples(folder: Path, encoder: ChatEncoder, cases: Sequence[Case]) -> None:
    """One example a row, since a cut would part an action from the id that it copies."""
    rng = np.random.default_rng(0)
    actions = [head + tails[rng.integers(len(tails))] for head, tails in encoder.choices(cases)]
    examples = list(zip(encoder.prompts(cases), actions, strict=True))
    size = max(len(prompt) + len(action) for prompt, action in examples)
    pad, rows = encoder.tokenizer.pad_token_id, []
    for prompt, action in examples:
        padding = size - len(prompt) - len(action)
        flags = [START] + [0] * (len(prompt) - 1) + [TARGET] * len(action) + [START] * padding
        rows.append(Run(np.array([*prompt, *action, *[pad] * padding]), np.array(flags)))
    kept = len(rows) // _ONE_IN
    splits = {"train": rows[kept:], "val": rows[:kept]}
    write_token_files(folder, splits, size, len(encoder.tokenizer), pad)
