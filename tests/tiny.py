"""A tiny language-modelling problem, shared by the engine and model tests."""

import functools
from dataclasses import replace

import numpy as np
import torch

from kilnline.branches.text.tokenize import encode_documents
from kilnline.config.runtime import Runtime
from kilnline.engine.ranks import Ranks
from kilnline.lm.models import build_model
from kilnline.lm.objective import LanguageObjective
from kilnline.lm.settings import LmSettings, LmTrainSettings
from kilnline.tokens.bpe import begin_with_bos, train_bpe
from kilnline.tokens.packed import write_token_files

TRACEABLE = ("llama", "moe", "mamba", "gru")
ARCHITECTURES = (*TRACEABLE, "conv")
OPTIMIZERS = ("adamw", "muon", "lion")
QUIET = Runtime(device="cpu", progress=False)
ALONE = Ranks(0, 1, torch.device("cpu"))
EVERY_STEP = replace(QUIET, checkpoint_seconds=0)
BLOCK = 32


def sentences(count, seed=0):
    rng = np.random.default_rng(seed)
    things = ["kiln", "clay", "glaze", "wheel", "shelf", "bowl"]
    return [
        " and ".join(f"the {thing} is warm" for thing in rng.choice(things, rng.integers(1, 4)))
        for _ in range(count)
    ]


def write_corpus(file, seed=0):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("\n\n".join(f"{at} {one}" for at, one in enumerate(sentences(200, seed))))


@functools.cache
def tiny_tokenizer():
    tokenizer = train_bpe(sentences(50), 290)
    begin_with_bos(tokenizer)
    return tokenizer


def write_tiny_tokens(folder):
    tokenizer = tiny_tokenizer()
    splits = {
        "train": encode_documents(tokenizer, sentences(300)),
        "val": encode_documents(tokenizer, sentences(30, seed=1)),
    }
    write_token_files(folder, splits, BLOCK, tokenizer.get_vocab_size(), 0)
    return folder


def tiny_model(architecture="llama", **changes):
    shape = {"hidden": 32, "mlp": 64, "layers": 2, "heads": 2, "experts": 4} | changes
    return build_model(LmSettings(architecture, **shape), tiny_tokenizer(), BLOCK, seed=0)


def perturbed_model(architecture, **changes):
    """No weight is zero or one, so that a swapped or forgotten one shows."""
    model = tiny_model(architecture, **changes).eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(0.1 * torch.randn_like(weight))
    return model


def tiny_objective(tokens, model=None, **changes):
    defaults = {"steps": 12, "batch_size": 6, "precision": "float32", "validations": 2}
    settings = LmTrainSettings(**defaults | changes)
    return LanguageObjective(model or tiny_model(), tokens, settings), settings


@torch.no_grad()
def loss_of_each_document(model, file):
    """The mean loss as anyone would work it out from an export: each document alone."""
    batch = {
        name: torch.from_numpy(one).flatten()
        for name, one in file.read(np.arange(file.rows)).items()
    }
    starts = (batch["positions"] == 0).nonzero()[1:, 0]
    logits = [
        model(input_ids=one[None]).logits[0] for one in batch["input_ids"].tensor_split(starts)
    ]
    return float(torch.nn.functional.cross_entropy(torch.cat(logits), batch["labels"]))


def weights(objective):
    return torch.cat([weight.detach().flatten() for weight in objective.model.parameters()])


def interrupt(objective, at):
    read = objective.batch

    def batch(step, rows):
        if step == at:
            raise KeyboardInterrupt
        return read(step, rows)

    objective.batch = batch
