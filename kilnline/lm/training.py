"""The train stage of a language model, on either engine."""

import importlib
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from kilnline.config.runtime import Runtime
from kilnline.core.files import atomic_folder
from kilnline.core.plugins import is_plugin
from kilnline.engine.checkpoints import Folders
from kilnline.engine.history import TRAINING, TRAINING_FILE, write_history
from kilnline.engine.loop import params_record, train
from kilnline.engine.optimizers import peak_lr, rate_for_width
from kilnline.engine.ranks import is_main_rank
from kilnline.engine.saved_steps import SavedSteps
from kilnline.engine.schedules import total_steps
from kilnline.lm.bigrams import start_from_bigrams
from kilnline.lm.cost import SMALL_VOCABULARY
from kilnline.lm.forward import Pass
from kilnline.lm.locate import find_model
from kilnline.lm.mixture import MixedObjective
from kilnline.lm.models import save_model
from kilnline.lm.objective import LanguageObjective
from kilnline.lm.pretrained import save_merged, starting_model, tuning_share, with_lora
from kilnline.lm.settings import HF_ENGINE, SAMPLED, LmSettings, LmTrainSettings
from kilnline.tokens.bpe import load_tokenizer
from kilnline.tokens.chat import turn_tokens
from kilnline.tokens.packed import TokenFile

COMMIT = "checkpoint_commit"  # among the recorded `model` params, for a Hub model
_NO_SHAPE = (COMMIT, "lora_rank")  # a merged model needs no peft


def train_and_save(
    build: Callable[[LmSettings, Tokenizer, int, int], Any],
    shape: LmSettings,
    settings: LmTrainSettings,
    runtime: Runtime,
    folders: Folders,
    *,
    branch: str,
    mixture: Mapping[str, float] | None = None,
) -> None:
    """Train a new model or a checkpoint's, and save it with its history.

    `build` takes what `build_model` does. `mixture` gives each source's weight.
    """
    block_size = TokenFile(folders.tokens, "train").block_size
    tokenizer = load_tokenizer(folders.tokenizer)
    commit = None
    if shape.checkpoint:
        source, commit = find_model(shape.checkpoint, branch, f"{branch}.model.checkpoint")
        model = starting_model(source, tokenizer, block_size, branch)
    else:
        model = build(shape, tokenizer, block_size, settings.seed)
    if settings.lr is None:
        settings = replace(settings, lr=_automatic_rate(shape, settings, model))
    adapted = None
    if shape.lora_rank:
        key = f"{branch}.model.lora_rank"
        adapted = with_lora(model, shape.lora_rank, settings.seed, key, turn_tokens(tokenizer))

    objective = starting_objective(model, folders.tokens, shape, settings, mixture)
    if is_main_rank():
        _announce(shape, settings, objective)
    engine = train
    if settings.engine == "hf":  # by name, so that other runs neither import nor fingerprint it
        engine = importlib.import_module(HF_ENGINE).train_with_trainer
    checkpoints = folders.checkpoints(commit=commit)
    history = engine(objective, settings, runtime, checkpoints)
    if not is_main_rank():
        return

    def save_step(folder: Path) -> None:
        save_merged(model, adapted, folder)
        folders.add_tokenizer(folder)

    saved_steps = SavedSteps(checkpoints.folder, settings.save_every)
    params = _recorded_params(shape, settings, mixture, commit)
    if settings.loss == SAMPLED and not objective.sampler:
        params["train"]["loss"] = "cross_entropy"
    with atomic_folder(folders.output) as folder:
        saved_steps.write_models(model, history.steps, folder, save_step)
        if adapted:
            model = adapted.merge_and_unload()
        save_model(model, folder)
        folders.add_tokenizer(folder)
        write_history(history, params, model.num_parameters(), folder, folders.reports)


def starting_objective(
    model: Any,
    tokens: Path,
    shape: LmSettings,
    settings: LmTrainSettings,
    mixture: Mapping[str, float] | None = None,
) -> LanguageObjective:
    """Return the objective, with the model's weights as they are before the first step."""
    objective: LanguageObjective
    if mixture:
        objective = MixedObjective(model, tokens, settings, mixture)
    else:
        objective = LanguageObjective(model, tokens, settings)
    if shape.starts_from_bigrams:
        start_from_bigrams(objective)
    return objective


def _automatic_rate(shape: LmSettings, settings: LmTrainSettings, model: Any) -> float:
    """Return the peak learning rate that `lr: auto` stands for."""
    if shape.checkpoint:
        rate = peak_lr(settings) * tuning_share(model, lora=bool(shape.lora_rank))
        return float(f"{rate:.2g}")
    if is_plugin(shape.architecture):  # whose width the params do not give
        return peak_lr(settings)
    return rate_for_width(settings, shape.shape.hidden)


def _recorded_params(
    shape: LmSettings,
    settings: LmTrainSettings,
    mixture: Mapping[str, float] | None,
    commit: str | None,
) -> dict[str, dict[str, Any]]:
    params = params_record(shape, settings)
    if shape.init == "bigram" and not shape.starts_from_bigrams:
        params["model"]["init"] = "default"
    if mixture:
        params["mixture"] = dict(mixture)
    if shape.checkpoint:  # which leaves the other keys without effect
        params["model"] = {"checkpoint": shape.checkpoint, "lora_rank": shape.lora_rank}
    if commit:
        params["model"][COMMIT] = commit
    return params


def _announce(shape: LmSettings, settings: LmTrainSettings, objective: LanguageObjective) -> None:
    model = objective.model
    if shape.checkpoint:
        print(
            f"starting from {shape.checkpoint}, whatever the shape in params: "
            f"{model.config.model_type}, {model.num_parameters(only_trainable=True):,} weights to "
            f"train, at the rate {settings.lr:g}",
            file=sys.stderr,
        )
    else:
        line = f"{shape.architecture}: {model.num_parameters():,} weights"
        if not is_plugin(shape.architecture):
            line += "".join(f", {key} {size}" for key, size in shape.shape._asdict().items())
        if objective.forward_pass is not Pass.FUSED:
            line += f", trained with {objective.forward_pass.value}"
        print(line, file=sys.stderr)
    vocab_size = objective.train_file.vocab_size
    if settings.loss == SAMPLED and not objective.sampler and vocab_size > SMALL_VOCABULARY:
        line = (
            "train.loss: only our engine's fused pass can sample the vocabulary, so this run "
            f"works out all {vocab_size:,} logits."
        )
        if not shape.checkpoint:  # a checkpoint's vocabulary cannot be changed
            line += f" A small model is much quicker with tokenizer.vocab_size {SMALL_VOCABULARY}."
        print(line, file=sys.stderr)
    if isinstance(objective, MixedObjective):
        print(*objective.describe(total_steps(settings, objective)), sep="\n", file=sys.stderr)


def trained_with(model_folder: Path) -> tuple[LmSettings, Mapping[str, Any]]:
    """Return the model and train settings that a saved model was made with."""
    params = TRAINING.read(model_folder / TRAINING_FILE)["params"]
    shape = {key: value for key, value in params["model"].items() if key not in _NO_SHAPE}
    return LmSettings(**shape), params["train"]
