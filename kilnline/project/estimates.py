"""What `kilnline check` expects training to need, from params alone."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from kilnline.branches.agent.cost import PROMPT_TOKENS, scored_tokens
from kilnline.branches.mae.cost import masked_cost, with_refiner
from kilnline.config.runtime import Runtime
from kilnline.core.errors import KilnlineError
from kilnline.core.files import read_json
from kilnline.core.locations import hub_model, local_path, model_location
from kilnline.engine.cost import GIB, Cost
from kilnline.lm.cost import Dimensions, dimensions_of, language_cost, planned_dimensions

_FLOP_UNITS = ("G", "T", "P", "E", "Z")


def expected_cost(branch: str, settings: Any, size: int) -> Cost | None:
    """None for a model whose size only building it, or downloading it, would show."""
    if branch in ("text", "physics"):
        return _language(branch, settings, size)
    return (_masked if branch == "mae" else _policy)(settings, size)


def describe_cost(branch: str, settings: Any, runtime: Runtime, size: int, room: float) -> str:
    """For numbers of `size` bytes, on a device with `room` bytes to plan for."""
    train, ranks = settings.train, runtime.processes * runtime.nodes
    if (cost := expected_cost(branch, settings, size)) is None:
        return f"{branch}: the memory is worked out when training starts, once the model is built"
    world = (ranks, ranks > 1 and runtime.parallelism == "fsdp")
    pieces, most = cost.accumulation(train, room, *world), train.batch_size // ranks
    need, least = (cost.step_bytes(train, count, *world) for count in (pieces, most))
    memory = f"up to {need / GIB:.2f} GiB of memory" + f" in {pieces} pieces a step" * (pieces > 1)
    if least > room:
        memory += f", which may not fit into {max(room, 0) / GIB:.2f} GiB"
    elif least < need / 2:
        memory += f" ({least / GIB:.2f} GiB with one row at a time)"
    step = train.batch_size * cost.row_flops
    if train.epochs is None and train.tokens is None:
        work = f"{_flops(train.steps * step)} of work in {train.steps:,} steps"
    else:
        work = f"{_flops(step)} of work a step"
    return f"{branch}: about {cost.weights / 1e6:.3g} million weights; {memory}; {work}"


def _flops(count: float) -> str:
    power = min(max(int(math.log10(count) / 3) - 3, 0), len(_FLOP_UNITS) - 1)
    return f"{count / 1e9 / 1000**power:.3g} {_FLOP_UNITS[power]}FLOP"


def _language(branch: str, settings: Any, size: int) -> Cost | None:
    start, block = settings.model.checkpoint, settings.tokenize.block_size
    if start:
        model = _stored_dimensions(start, branch)
    else:
        model = planned_dimensions(settings.model, settings.tokenizer.vocab_size)
    if model is None:
        return None
    logits = block if start or settings.train.engine == "hf" or model.kind == "conv" else 0
    recomputes = settings.train.activation_checkpointing
    cost = language_cost(model, block, size, recomputes=recomputes, whole_logits=logits)
    if start and (weights := _stored_weights(start, branch)):
        cost = replace(cost, weights=weights, trained=weights)
    return _with_lora(cost, model, settings.model.lora_rank)


def _policy(settings: Any, size: int) -> Cost | None:
    if settings.data.task != "audit":
        return None  # only playing shows how long the episodes are
    name, train = settings.model.chat_model, settings.train
    small = planned_dimensions(settings.model.small_policy(), settings.tokenizer.vocab_size)
    if (model := _stored_dimensions(name) if name else small) is None:
        return None
    nodes, recomputes = scored_tokens(train), train.activation_checkpointing
    block = PROMPT_TOKENS["chat" if name else "small"] + nodes
    cost = language_cost(model, block, size, recomputes=recomputes, whole_logits=nodes)
    cost = _with_lora(cost, model, settings.model.lora_rank)
    return replace(cost, weights=cost.weights + cost.trained * bool(train.kl))  # and a reference


def _masked(settings: Any, size: int) -> Cost | None:
    data, model, side = settings.data, settings.model, settings.model.shape.patch_size
    start = local_path(model.checkpoint)
    if model.checkpoint and not (start and (start.is_file() or (start / "prithvi.py").is_file())):
        return None  # a published model brings its own shape
    patches = data.frames // model.patch_frames * (data.image_size // side) ** 2
    values, recomputes = (
        data.channels * model.patch_frames * side**2,
        settings.train.activation_checkpointing,
    )
    cost = masked_cost(model.shape, patches, values, model.mask_ratio, size, recomputes=recomputes)
    return with_refiner(cost, model.refiner, data.channels, data.frames, data.image_size)


def _with_lora(cost: Cost, model: Dimensions, rank: int) -> Cost:
    adapters = rank * model.layers * (11 * model.hidden + 3 * model.mlp)
    return replace(cost, trained=adapters) if rank else cost


def _stored_dimensions(name: str, branch: str = "text") -> Dimensions | None:
    if (folder := _stored_folder(name, branch)) is None:
        return None
    # transformers 4 left this key out of a config where it was true.
    return dimensions_of({"tie_word_embeddings": True} | read_json(folder / "config.json"))


def _stored_weights(name: str, branch: str) -> int:
    """From the files' headers, since a config does not say how others' layers are built."""
    from safetensors import SafetensorError, safe_open

    folder, shapes = _stored_folder(name, branch), []
    for file in folder.glob("model*.safetensors") if folder else ():
        try:
            with safe_open(file, "numpy") as stored:
                shapes += [stored.get_slice(key).get_shape() for key in stored.offset_keys()]
        except (OSError, SafetensorError) as error:
            raise KilnlineError(f"{file}: {error}. Copy the file again.") from None
    return sum(math.prod(shape) for shape in shapes if len(shape) < 4)  # GPT-2 stores its masks


def _stored_folder(name: str, branch: str) -> Path | None:
    """A folder, a run's export, or a Hub model that is already on this machine."""
    if folder := local_path(model_location(name, branch)):
        return folder if (folder / "config.json").is_file() else None
    from huggingface_hub import try_to_load_from_cache

    repository, revision = hub_model(name)
    config = try_to_load_from_cache(repository, "config.json", revision=revision)
    return Path(config).parent if isinstance(config, str) else None
