"""kilnline's defaults against TRL's GRPOTrainer, on the prompts and the reward of docs/agent.md.

    python -m benchmarks.grpo_race FOLDER TRL_PYTHON

Both train every weight of one model on the same rows, on one thread, for the CPU seconds that
kilnline's run takes. TRL gets that time once for each trial, and the validation rows pick its best.
One function scores both on the held-out rows. What is finished stays in FOLDER, and is not rerun.
"""

import argparse
import contextlib
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
import yaml

from kilnline.branches.agent.data.store import read_rows
from kilnline.branches.agent.prompts.reward import Reward
from kilnline.branches.agent.saved import load_policy, scoring_precision, trained_with
from kilnline.config.layers import with_overrides
from kilnline.engine.learner import Learner
from kilnline.engine.memory import in_batches
from kilnline.lm.models import load_model
from kilnline.project.installation import create_project
from kilnline.scoring.evaluation import Cell, Table
from kilnline.scoring.tables import markdown_table
from tasks.__main__ import run_stage

_HERE = Path(__file__).resolve().parent
_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_REWARD = "choices:reward"
_TRIALS = ("2x4@3e-5", "2x4@1e-4")
_TRL_VARIABLES = {
    "OMP_NUM_THREADS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # glibc then keeps freed memory, as kilnline asks it to.
    "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1),
    "MALLOC_MMAP_MAX_": "0",
}
_DATASET = Path("data/agent/dataset")
_TRAINED = Path("data/agent/model")
_SAVE_EVERY = 5
_BATCH_SIZE = 50


class Snapshot(NamedTuple):
    step: int
    seconds: float  # of training until then
    folder: Path


def write_project(seed: int) -> None:
    create_project(Path.cwd(), "agent")
    page = (_HERE.parent / "docs/agent.md").read_text()
    [source] = re.findall(r"```python\n(# choices\.py\n.*?)```", page, re.DOTALL)
    Path("choices.py").write_text(source)
    subprocess.run([sys.executable, "choices.py"], check=True)
    changes = [
        "agent.source=choices.jsonl",
        f"agent.data.reward={_REWARD}",
        f"agent.model.chat_model={_MODEL}",
        f"agent.train={{seed: {seed}, save_every: {_SAVE_EVERY}}}",
    ]
    params = Path("params.yaml")
    params.write_text(yaml.safe_dump(with_overrides(yaml.safe_load(params.read_text()), changes)))


def train_kilnline(seed: int) -> list[Snapshot]:
    """Run the real stages, with a clock around each step, as TRL has."""
    record = Path("seconds.json")
    if not record.exists():
        write_project(seed)
        spent = [0.0]
        real_step = Learner.step

        def timed_step(learner: Learner, step: int) -> Any:
            start = time.process_time()
            figures = real_step(learner, step)
            spent.append(spent[-1] + time.process_time() - start)
            return figures

        with mock.patch.object(Learner, "step", timed_step):
            for stage in ("ingest", "tokenizer", "tokenize", "train"):
                run_stage("agent", stage)
        kept = list(enumerate(spent))[_SAVE_EVERY::_SAVE_EVERY]
        record.write_text(json.dumps(dict(kept)))
    return _snapshots(record, _TRAINED / "steps")


def train_trl(python: str, trial: str, seconds: float, seed: int) -> list[Snapshot]:
    folder = Path("trl", trial)
    if not (folder / "seconds.json").exists():
        prompts, samples, lr = re.split("[x@]", trial)
        rows = Path("training_rows.json")
        rows.write_text(json.dumps([row.fields for row in read_rows(_DATASET, "train")]))
        max_tokens = trained_with(_TRAINED)["train"]["max_action_tokens"]
        arguments = [_MODEL, rows, _REWARD, folder, seconds, lr, prompts, samples, max_tokens, seed]
        command = [python, _HERE / "grpo_trl.py", *map(str, arguments)]
        subprocess.run(command, env=os.environ | _TRL_VARIABLES, check=True)
    return _snapshots(folder / "seconds.json", folder)


def _snapshots(record: Path, folder: Path) -> list[Snapshot]:
    by_step = json.loads(record.read_text())
    return [Snapshot(int(step), seconds, folder / step) for step, seconds in by_step.items()]


def score(weights: Path, split: str) -> float:
    """Return the mean reward of greedy replies, as the evaluate stage does."""
    record = Path("scores.json")
    scores = json.loads(record.read_text()) if record.exists() else {}
    key = f"{weights} {split}"
    if key not in scores:
        policy = load_policy(_TRAINED)
        policy.model = load_model(weights).float()
        rows = read_rows(_DATASET, split)
        with scoring_precision(_TRAINED, torch.device("cpu")):
            batches = in_batches(policy.decide, [row.prompt for row in rows], _BATCH_SIZE)
            replies = [reply for batch in batches for reply in batch]
        scores[key] = float(np.mean(list(map(Reward(_REWARD), replies, rows))))
        record.write_text(json.dumps(scores, indent=1))
    return scores[key]


def race(python: str, trials: list[str], seed: int) -> None:
    ours = train_kilnline(seed)
    runs = {trial: train_trl(python, trial, ours[-1].seconds, seed) for trial in trials}
    validated = {trial: score(run[-1].folder, "validation") for trial, run in runs.items()}
    tuning: list[list[Cell]] = [
        [trial, runs[trial][-1].step, round(reward, 3)] for trial, reward in validated.items()
    ]
    print(markdown_table(Table("", ["TRL's trial", "steps", "validation reward"], tuning)))

    best = max(validated, key=validated.__getitem__)
    theirs = runs[best]
    goal = max(score(snapshot.folder, "held_out") for snapshot in theirs)
    rows: list[list[Cell]] = []
    for name, curve in {f"TRL {best}": theirs, "kilnline": ours}.items():
        has_reached = False
        for snapshot in curve:
            if has_reached and snapshot != curve[-1]:
                continue
            reward = score(snapshot.folder, "held_out")
            has_reached = reward >= goal
            rows.append([name, snapshot.step, round(snapshot.seconds), round(reward, 3)])
    print(f"Each trainer until it has TRL's best reward, {goal:.3f}, and at its end:")
    print(markdown_table(Table("", ["trainer", "step", "CPU seconds", "held-out reward"], rows)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("python", type=os.path.abspath, help="of an environment that has TRL")
    parser.add_argument("--trials", nargs="+", default=_TRIALS, metavar="PROMPTSxSAMPLES@RATE")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    torch.set_num_threads(1)
    given.folder.mkdir(parents=True, exist_ok=True)
    with contextlib.chdir(given.folder):
        race(given.python, given.trials, given.seed)


if __name__ == "__main__":
    main()
