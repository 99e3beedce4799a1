"""The checks, cost and sizing that kinds with a language model share."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from kilnline.config.runtime import Runtime
from kilnline.core.errors import KilnlineError
from kilnline.core.files import read_json
from kilnline.core.locations import hub_model, local_path, model_location
from kilnline.core.plugins import is_plugin
from kilnline.engine.cost import Cost
from kilnline.lm import sizing
from kilnline.lm.cost import Dimensions, dimensions_of, language_cost, planned_dimensions
from kilnline.lm.settings import LmSettings, family_of
from kilnline.project.branch import Branch, Budget
from kilnline.project.dependencies import absent_paths, stage_params
from kilnline.project.fingerprint import read_fingerprint
from kilnline.project.remotes import reading_pinned, stage_pins

_SHAPE_KEYS = ("size", "hidden", "mlp", "layers", "heads", "options", "checkpoint")


def check_params(branch: Branch[Any]) -> None:
    model = branch.settings.model
    if model.architecture == "conv" and branch.is_chosen("model.heads") and not model.checkpoint:
        raise KilnlineError(
            f"{branch.name}.model.heads: a conv model has no attention heads. Remove the key, or "
            f"set {branch.name}.model.architecture to llama."
        )
    check_options(branch, model, branch.settings.tokenize.block_size)


def check_options(branch: Branch[Any], model: LmSettings, block_size: int) -> None:
    """Have transformers check `model.options`. That takes seconds, so it is for new values only."""
    if not model.options or model.checkpoint or is_plugin(model.architecture):
        return
    last = read_fingerprint(branch.paths.fingerprint("train"))
    if last and _model_params(last.params) == _model_params(stage_params(branch, "train")):
        return
    from kilnline.lm.models import checked_config

    checked_config(model, block_size, f"{branch.name}.model")


def check_start(branch: Branch[Any], runtime: Runtime) -> None:
    """Refuse an export format that cannot hold the starting model, as only its own files tell."""
    name = branch.settings.model.checkpoint
    export = branch.settings.export
    key = f"{branch.name}.model.checkpoint"
    if not name or not export.formats or key in absent_paths(branch, "train"):
        return
    from kilnline.lm.locate import find_model

    with reading_pinned(branch, "train", stage_pins(branch, "train", runtime)):
        folder = find_model(name, branch.kind.start_kind, key, weights=()).folder
    family = family_of(read_json(folder / "config.json"))
    export.require_support_for(folder, family, branch.name)


def expected_cost(branch: Branch[Any], number_bytes: int) -> Cost | None:
    """Return None for a model whose size only building it, or downloading it, would show."""
    settings = branch.settings
    checkpoint = settings.model.checkpoint
    block_size = settings.tokenize.block_size
    if checkpoint:
        model = stored_dimensions(checkpoint, branch.kind.start_kind)
    else:
        model = planned_dimensions(settings.model, settings.tokenizer.vocab_size)
    if model is None:
        return None

    # Our own forward pass takes the loss in chunks. A model's own pass holds a row's logits whole,
    # and so does a loss of the user's.
    uses_own_pass = checkpoint or settings.train.engine == "hf" or model.kind == "conv"
    has_own_loss = is_plugin(settings.train.loss)
    cost = language_cost(
        model.with_loss(settings.train.applied_loss),
        block_size,
        number_bytes,
        recomputes=settings.train.activation_checkpointing,
        whole_logits=block_size if uses_own_pass or has_own_loss else 0,
    )
    weights = _stored_weights(checkpoint, branch.kind.start_kind) if checkpoint else 0
    if weights:
        cost = replace(cost, weights=weights, trained=weights)
    return with_lora(cost, model, settings.model.lora_rank)


def with_lora(cost: Cost, model: Dimensions, rank: int) -> Cost:
    """With LoRA only the adapters are trained: two thin matrices for each of a layer's seven."""
    if not rank:
        return cost
    return replace(cost, trained=rank * model.layers * (11 * model.hidden + 3 * model.mlp))


def stored_dimensions(name: str, kind: str) -> Dimensions | None:
    folder = _stored_folder(name, kind)
    if folder is None:
        return None
    # transformers 4 left this key out of a config where it was true.
    return dimensions_of({"tie_word_embeddings": True} | read_json(folder / "config.json"))


def best_size(branch: Branch[Any], budget: Budget) -> sizing.Sized | None:
    """Return the size that learns the most from the budget, unless the user has chosen a shape."""
    architecture = branch.settings.model.architecture
    if is_plugin(architecture) or any(branch.is_chosen(f"model.{key}") for key in _SHAPE_KEYS):
        return None
    return sizing.sized_for(
        architecture, branch.settings.train.applied_loss, budget.flops, budget.corpus_tokens
    )


def sized_for(branch: Branch[Any], budget: Budget) -> dict[str, Any]:
    """Return the keys that give the model its best size."""
    size = best_size(branch, budget)
    if size is None:
        return {}
    architecture = branch.settings.model.architecture
    values: dict[str, Any] = {f"model.{key}": value for key, value in size.shape._asdict().items()}
    if architecture == "conv":
        del values["model.heads"]
    if architecture in ("llama", "conv"):  # fixed here, so that the short probes match the run
        values["train.compile"] = budget.seconds >= sizing.SECONDS_WORTH_COMPILING
    return values


def _model_params(params: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in params.items() if ".model." in key}


def _stored_weights(name: str, kind: str) -> int:
    """Count from the files' headers, since a config does not say how others' layers are built."""
    from safetensors import SafetensorError, safe_open

    folder = _stored_folder(name, kind)
    shapes = []
    for file in folder.glob("model*.safetensors") if folder else ():
        try:
            with safe_open(file, "numpy") as stored:
                shapes += [stored.get_slice(key).get_shape() for key in stored.offset_keys()]
        except (OSError, SafetensorError) as error:
            raise KilnlineError(f"{file}: {error}. Copy the file again.") from None
    return sum(math.prod(shape) for shape in shapes if len(shape) < 4)  # GPT-2 stores its masks


def _stored_folder(name: str, kind: str) -> Path | None:
    """Find a folder, a run's export, or a Hub model that is already on this machine."""
    folder = local_path(model_location(name, kind))
    if folder:
        return folder if (folder / "config.json").is_file() else None
    from huggingface_hub import try_to_load_from_cache

    repository, revision = hub_model(name)
    config = try_to_load_from_cache(repository, "config.json", revision=revision)
    return Path(config).parent if isinstance(config, str) else None
