"""Building, saving and loading language models, which are all transformers models."""

import copy
import dataclasses
import inspect
import math
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from tokenizers import Tokenizer
from torch import nn
from transformers.activations import ACT2FN
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from kilnline.config.schema import reject_unknown
from kilnline.core.errors import KilnlineError, advice
from kilnline.core.files import read_json
from kilnline.core.plugins import is_plugin, load_plugin, pointing_into_plugins
from kilnline.engine.ranks import is_main_rank
from kilnline.lm.architectures import PLUGIN_KEY, architecture_of, built_in
from kilnline.lm.forward import same_logits
from kilnline.lm.plugin_models import (
    call_architecture,
    checked_trial,
    logits_of,
    own_source,
    project_class,
)
from kilnline.lm.settings import LmSettings
from kilnline.tokens.bpe import FOREIGN, load_tokenizer, options_of, special_ids

# Projections that write into the residual stream. At zero, each block starts as the identity.
_OUTPUT_PROJECTIONS = ("o_proj", "down_proj", "out_proj")
_EMBEDDING_DEVIATION = 0.3
_TOKEN_KEYS = ("pad_token_id", "bos_token_id", "eos_token_id")
_NO_OPTIONS = ("vocab_size", "initializer_range", *_TOKEN_KEYS)  # the tokenizer and `init` set them

transformers.logging.disable_progress_bar()


def build_model(settings: LmSettings, tokenizer: Tokenizer, block_size: int, seed: int) -> Any:
    """A model with random weights that depend on the seed alone."""
    torch.manual_seed(seed)
    if is_plugin(settings.architecture):
        return _from_plugin(settings, tokenizer, block_size)
    model = construct_model(settings, tokenizer, block_size)
    with torch.no_grad():
        _initialise(model, settings.init)
        built_in(settings.architecture).initialise(model)
    return model


def construct_model(settings: LmSettings, tokenizer: Tokenizer, block_size: int) -> Any:
    """A built-in architecture, as transformers initialises it."""
    vocabulary = dict(zip(_TOKEN_KEYS, special_ids(tokenizer), strict=True))
    vocabulary["vocab_size"] = tokenizer.get_vocab_size()
    config = checked_config(settings, block_size, "model", **vocabulary)
    return built_in(settings.architecture).model_class(config)


def checked_config(settings: LmSettings, block_size: int, key: str, **vocabulary: int) -> Any:
    """transformers would take a misspelt option, or one that cannot work, without a word."""
    architecture, options = built_in(settings.architecture), settings.options
    kind, key = architecture.model_class.config_class, f"{key}.options"
    known = _option_names(kind)
    reject_unknown(options, known, key)
    if options.get("hidden_act", "silu") not in list(ACT2FN):
        raise KilnlineError(
            f"{key}.hidden_act: found {options['hidden_act']!r}. Set it to one of "
            f"{', '.join(ACT2FN)}."
        )
    if isinstance(rope := options.get("rope_parameters"), dict):
        names = transformers.modeling_rope_utils.RopeParameters.__annotations__
        reject_unknown(rope, names, f"{key}.rope_parameters")
    shape = {"hidden_size": settings.shape.hidden, "num_hidden_layers": settings.shape.layers}
    try:
        own = architecture.config(settings, block_size)
        values = {"tie_word_embeddings": False, **vocabulary, **shape, **own}
        config = kind(**values | copy.deepcopy(options))
        if options:
            with torch.random.fork_rng([]), torch.device("meta"):
                architecture.model_class(copy.deepcopy(config))
    except Exception as error:  # configs and layers raise many types
        if not options:
            raise
        reason = " ".join(str(error).split())
        raise KilnlineError(f"{key}: transformers refuses them ({reason}). Correct them.") from None
    for name, value in options.items():
        if "dropout" in name and not 0 <= (value or 0) < 1:
            raise KilnlineError(
                f"{key}.{name}: found {value}. Set it to a share from 0 to below 1."
            )
    groups = getattr(config, "num_key_value_heads", 1)
    if groups < 1 or settings.shape.heads % groups:
        raise KilnlineError(
            f"{key}.num_key_value_heads: {groups} does not divide the {settings.shape.heads} "
            "attention heads. Choose a number that does."
        )
    return config


def _option_names(config_class: Any) -> list[str]:
    general = {field.name for field in dataclasses.fields(transformers.PretrainedConfig)}
    parameters = inspect.signature(config_class.__init__).parameters.values()
    names = {one.name for one in parameters if one.kind is not one.VAR_KEYWORD} - {"self"}
    names |= {"rope_theta"} if "rope_parameters" in names else set()
    names |= set(config_class.attribute_map)
    return sorted({*names - general, "tie_word_embeddings"} - set(_NO_OPTIONS))


def _from_plugin(settings: LmSettings, tokenizer: Tokenizer, block_size: int) -> Any:
    """Before any training, the model must be shown to load again as it was built."""
    plugin = load_plugin(settings.architecture, "model.architecture")
    model = call_architecture(plugin, tokenizer.get_vocab_size(), block_size, settings.options)
    for config in filter(None, (model.config, getattr(model, "generation_config", None))):
        for key, token in zip(_TOKEN_KEYS, special_ids(tokenizer), strict=True):
            setattr(config, key, token)
    if not is_main_rank():  # ranks would race for transformers' cache of modules
        return model
    with torch.random.fork_rng([]), torch.no_grad(), tempfile.TemporaryDirectory() as scratch:
        with pointing_into_plugins():
            trial, tokens, expected = checked_trial(plugin, model, block_size)
        own_source(trial)
        try:
            with pointing_into_plugins():
                save_model(trial, folder := Path(scratch, "model"))
                loaded = (load_model(folder, trust_remote_code=trust) for trust in (False, True))
                is_same = all(same_logits(logits_of(one, tokens), expected) for one in loaded)
            fault = None if is_same else "it gives other logits"
        except Exception as error:  # transformers raises many types
            if advice(error) and not isinstance(error, KilnlineError):
                raise
            fault = str(error).replace(f"{folder}: ", "").removesuffix(" Copy the folder again.")
    if fault:
        raise plugin.error(
            f"returned a model that is not the same once it is saved and loaded: {fault}\nIts "
            "config alone must determine its layers. To change a stock model's layers, subclass "
            "it and change them in __init__, which ends with self.post_init()."
        )
    return model


def hidden_matrices(model: Any) -> dict[str, nn.Parameter]:
    """Every matrix, or stack of expert matrices, between the embedding and the head."""
    outside: list[nn.Module] = [
        one for one in model.modules() if isinstance(one, nn.Embedding | nn.Conv1d)
    ]
    heads = (one for one in model.modules() if isinstance(one, nn.Linear))
    outside += [one for one in heads if one.out_features == model.config.vocab_size][-1:]
    others = {id(weight) for module in outside for weight in module.parameters()}
    return {
        name: weight
        for name, weight in model.named_parameters()
        if weight.ndim > 1 and id(weight) not in others and "mlp.gate." not in name  # a router
    }


def _initialise(model: Any, kind: str) -> None:
    model.get_input_embeddings().weight.normal_(std=_EMBEDDING_DEVIATION)
    model.lm_head.weight.normal_(std=0.02)
    for name, weight in hidden_matrices(model).items():
        if kind == "orthogonal":
            for matrix in weight.view(-1, *weight.shape[-2:]):
                nn.init.orthogonal_(matrix)
        elif any(part in name for part in _OUTPUT_PROJECTIONS):
            weight.zero_()
        else:
            weight.normal_(std=1 / math.sqrt(weight.shape[-1]))


def save_model(model: Any, folder: Path) -> None:
    """With the source of its class, if transformers lacks that."""
    files = own_source(model) if hasattr(model.config, PLUGIN_KEY) else {}
    if not type(model).__module__.startswith("transformers.") and not files:
        source = Path(inspect.getfile(type(model)))  # a built-in one's
        files = {source.name: source.read_bytes()}
        model.config.auto_map = {
            "AutoConfig": f"{source.stem}.{type(model.config).__name__}",
            "AutoModelForCausalLM": f"{source.stem}.{type(model).__name__}",
        }
    try:
        model.save_pretrained(folder)
    except SafetensorError as error:
        raise KilnlineError(f"{folder}: {error}. Free some disk space and run again.") from None
    for name, content in files.items():
        (folder / name).write_bytes(content)


def load_model(folder: Path, *, trust_remote_code: bool = False, dtype: Any = "auto") -> Any:
    """Load safetensors weights for inference. The folder's code runs only if it is trusted."""
    config = read_json(folder / "config.json")
    loader: Any = transformers.AutoModelForCausalLM
    runs_its_code = False
    if "auto_map" in config and PLUGIN_KEY in config:
        runs_its_code = trust_remote_code
        loader = loader if runs_its_code else project_class(folder, config)
        if loader is None:
            raise KilnlineError(
                f"{folder}: this model's class is defined by the Python files in its folder, and "
                "no project here has the same code. If you trust them, add --trust-remote-code."
            )
    elif "auto_map" in config and (architecture := architecture_of(config)):
        loader = architecture.model_class
    elif "auto_map" in config:
        runs_its_code = trust_remote_code
    elif (kind := config.get("model_type")) not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        raise KilnlineError(
            f"{folder}: transformers {transformers.__version__} has no causal language model of "
            f"the type {kind}. Choose another model."
        )
    try:
        model, found = loader.from_pretrained(
            folder,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=runs_its_code,
            local_files_only=True,
            output_loading_info=True,
        )
    except (OSError, ValueError, RuntimeError, ImportError, SafetensorError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise KilnlineError(
            f"{folder}: cannot load the model ({reason}). Copy the folder again."
        ) from None
    if missing := sorted(found["missing_keys"]):
        raise KilnlineError(f"{folder}: the weights lack {missing[0]}. Copy the folder again.")
    return model.eval()


def load_with_tokenizer(
    folder: Path, tokenizer_folder: Path | None = None, *, trust_remote_code: bool = False
) -> tuple[Any, Tokenizer]:
    model = load_model(folder, trust_remote_code=trust_remote_code)
    tokenizer = load_tokenizer(tokenizer_folder or folder)
    require_vocabulary(model, tokenizer, folder)
    return model, tokenizer


def require_vocabulary(model: Any, tokenizer: Tokenizer, place: object) -> None:
    """Others round their embedding tables up, so those may have rows that no token uses."""
    tokens, rows = tokenizer.get_vocab_size(), model.config.get_text_config().vocab_size
    if tokens > rows or (tokens < rows and not options_of(tokenizer).get(FOREIGN)):
        raise KilnlineError(
            f"{place}: tokenizer.json has {tokens} tokens but the model has {rows}. Use the "
            "tokenizer that was exported with it."
        )
