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
from kilnline.core.errors import KilnlineError, Wording, advice, is_out_of_memory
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
_HEAD_DEVIATION = 0.02
_NOT_HIDDEN = ("mlp.gate.", "trainable_tokens_")  # a router; the embeddings that LoRA trains
_COPY_AGAIN = Wording("Copy the folder again.")
_LOADING_ERRORS = (OSError, ValueError, RuntimeError, ImportError, SafetensorError)
TOKEN_KEYS = ("pad_token_id", "bos_token_id", "eos_token_id")
_NO_OPTIONS = ("vocab_size", "initializer_range", *TOKEN_KEYS)  # the tokenizer and `init` set them

transformers.logging.disable_progress_bar()


def build_model(settings: LmSettings, tokenizer: Tokenizer, block_size: int, seed: int) -> Any:
    """Return a model with random weights that depend on the seed alone."""
    torch.manual_seed(seed)
    if is_plugin(settings.architecture):
        return _from_plugin(settings, tokenizer, block_size)
    model = construct_model(settings, tokenizer, block_size)
    with torch.no_grad():
        _initialise(model, settings.init)
        built_in(settings.architecture).initialise(model)
    return model


def construct_model(settings: LmSettings, tokenizer: Tokenizer, block_size: int) -> Any:
    """Return a built-in architecture, as transformers initialises it."""
    vocabulary = dict(zip(TOKEN_KEYS, special_ids(tokenizer), strict=True))
    vocabulary["vocab_size"] = tokenizer.get_vocab_size()
    config = checked_config(settings, block_size, "model", **vocabulary)
    return built_in(settings.architecture).model_class(config)


def checked_config(settings: LmSettings, block_size: int, key: str, **vocabulary: int) -> Any:
    """Return the config of a built-in architecture, with the user's options checked.

    transformers would take a misspelt option, or one that cannot work, without a word.
    """
    architecture = built_in(settings.architecture)
    config_class = architecture.model_class.config_class
    options = settings.options
    key = f"{key}.options"
    _check_names(options, config_class, key)
    shape = {"hidden_size": settings.shape.hidden, "num_hidden_layers": settings.shape.layers}
    try:
        own = architecture.config(settings, block_size)
        values = {"tie_word_embeddings": False, **vocabulary, **shape, **own}
        config = config_class(**values | copy.deepcopy(options))
        if options:
            with torch.random.fork_rng([]), torch.device("meta"):
                architecture.model_class(copy.deepcopy(config))
    except Exception as error:  # configs and layers raise many types
        if not options:
            raise
        reason = " ".join(str(error).split())
        raise KilnlineError(f"{key}: transformers refuses them ({reason}). Correct them.") from None
    _check_values(settings, config, key)
    return config


def _check_names(options: dict[str, Any], config_class: Any, key: str) -> None:
    reject_unknown(options, _option_names(config_class), key)
    if options.get("hidden_act", "silu") not in list(ACT2FN):
        raise KilnlineError(
            f"{key}.hidden_act: found {options['hidden_act']!r}. Set it to one of "
            f"{', '.join(ACT2FN)}."
        )
    rope = options.get("rope_parameters")
    if isinstance(rope, dict):
        names = transformers.modeling_rope_utils.RopeParameters.__annotations__
        reject_unknown(rope, names, f"{key}.rope_parameters")


def _check_values(settings: LmSettings, config: Any, key: str) -> None:
    """Refuse values with which a model can be built, but fails only once it runs."""
    for name, value in settings.options.items():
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


def _option_names(config_class: Any) -> list[str]:
    general = {field.name for field in dataclasses.fields(transformers.PretrainedConfig)}
    parameters = inspect.signature(config_class.__init__).parameters.values()
    names = {given.name for given in parameters if given.kind is not given.VAR_KEYWORD} - {"self"}
    if "rope_parameters" in names:
        names.add("rope_theta")
    names |= set(config_class.attribute_map)
    return sorted({*names - general, "tie_word_embeddings"} - set(_NO_OPTIONS))


def _from_plugin(settings: LmSettings, tokenizer: Tokenizer, block_size: int) -> Any:
    """Return the user's model, once it is shown to load again as it was built."""
    plugin = load_plugin(settings.architecture, "model.architecture")
    model = call_architecture(plugin, tokenizer.get_vocab_size(), block_size, settings.options)
    for config in filter(None, (model.config, getattr(model, "generation_config", None))):
        for key, token in zip(TOKEN_KEYS, special_ids(tokenizer), strict=True):
            setattr(config, key, token)
    if not is_main_rank():  # ranks would race for transformers' cache of modules
        return model
    with torch.random.fork_rng([]), torch.no_grad(), tempfile.TemporaryDirectory() as scratch:
        with pointing_into_plugins():
            trial, tokens, expected = checked_trial(plugin, model, block_size)
        own_source(trial)
        fault = _reloading_fault(trial, tokens, expected, Path(scratch, "model"))
    if fault:
        raise plugin.error(
            f"returned a model that is not the same once it is saved and loaded: {fault}\nIts "
            "config alone must determine its layers. To change a stock model's layers, subclass "
            "it and change them in __init__, which ends with self.post_init()."
        )
    return model


def _reloading_fault(model: Any, tokens: Any, expected: Any, folder: Path) -> Wording | None:
    """Save a model, load it in both ways that users can, and say what goes wrong, if anything."""
    try:
        with pointing_into_plugins():
            save_model(model, folder)
            for trust in (False, True):
                loaded = load_model(folder, trust_remote_code=trust)
                if not same_logits(logits_of(loaded, tokens), expected):
                    return "it gives other logits"
    except Exception as error:  # transformers raises many types
        if advice(error) and not isinstance(error, KilnlineError):
            raise
        return str(error).replace(f"{folder}: ", "").removesuffix(f" {_COPY_AGAIN}")
    return None


def hidden_matrices(model: Any) -> dict[str, nn.Parameter]:
    """Return every matrix, or stack of expert matrices, between the embedding and the head."""
    modules = list(model.modules())
    vocab_size = model.config.get_text_config().vocab_size
    outside: list[nn.Module] = [
        module for module in modules if isinstance(module, nn.Embedding | nn.Conv1d)
    ]
    linear = [module for module in modules if isinstance(module, nn.Linear)]
    outside += [module for module in linear if module.out_features == vocab_size][-1:]
    others = {id(weight) for module in outside for weight in module.parameters()}
    return {
        name: weight
        for name, weight in model.named_parameters()
        if weight.ndim > 1
        and id(weight) not in others
        and not any(part in name for part in _NOT_HIDDEN)
    }


def _initialise(model: Any, kind: str) -> None:
    model.get_input_embeddings().weight.normal_(std=_EMBEDDING_DEVIATION)
    model.lm_head.weight.normal_(std=_HEAD_DEVIATION)
    for name, weight in hidden_matrices(model).items():
        if kind == "orthogonal":
            for matrix in weight.view(-1, *weight.shape[-2:]):
                nn.init.orthogonal_(matrix)
        elif any(part in name for part in _OUTPUT_PROJECTIONS):
            weight.zero_()
        else:
            weight.normal_(std=1 / math.sqrt(weight.shape[-1]))


def save_model(model: Any, folder: Path) -> None:
    """Save a model, with the source of its class if transformers lacks that."""
    files = own_source(model) if hasattr(model.config, PLUGIN_KEY) else {}
    if not type(model).__module__.startswith("transformers.") and not files:
        source = Path(inspect.getfile(type(model)))  # a built-in one's
        files = {source.name: source.read_bytes()}
        model.config.auto_map = {
            "AutoConfig": f"{source.stem}.{type(model.config).__name__}",
            "AutoModelForCausalLM": f"{source.stem}.{type(model).__name__}",
        }
    try:
        _save_pretrained(model, folder)
    except SafetensorError as error:
        raise KilnlineError(f"{folder}: {error}. Free some disk space and run again.") from None
    for name, content in files.items():
        (folder / name).write_bytes(content)


def _save_pretrained(model: Any, folder: Path) -> None:
    """Save a model with its generation flags as they were published.

    transformers loads flags that do not fit together, such as a temperature without `do_sample`,
    but refuses to save them. Other programs do read them, so they are written beside it.
    """
    flags = getattr(model, "generation_config", None)
    if flags is None or _can_be_saved(flags):
        model.save_pretrained(folder)
        return
    model.generation_config = transformers.GenerationConfig()
    try:
        model.save_pretrained(folder)
    finally:
        model.generation_config = flags
    flags.to_json_file(folder / "generation_config.json")


def _can_be_saved(flags: Any) -> bool:
    try:
        flags.validate(strict=True)
    except ValueError:
        return False
    return True


def load_model(folder: Path, *, trust_remote_code: bool = False, dtype: Any = "auto") -> Any:
    """Load safetensors weights for inference. The folder's code runs only if it is trusted."""
    config = read_json(folder / "config.json")
    loader, runs_its_code = _loader(folder, config, trust_remote_code)
    try:
        model, found = loader.from_pretrained(
            folder,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=runs_its_code,
            local_files_only=True,
            output_loading_info=True,
        )
    except Exception as error:  # configs and loaders raise many types
        if runs_its_code and not isinstance(error, _LOADING_ERRORS):
            raise  # the traceback shows the line of the folder's code
        if is_out_of_memory(error):
            raise
        reason = " ".join(str(error).split())[:300]
        fix = _loading_advice(folder, config, error)
        raise KilnlineError(f"{folder}: cannot load the model ({reason}). {fix}") from None
    missing = sorted(found["missing_keys"])
    if missing:
        raise KilnlineError(f"{folder}: the weights lack {missing[0]}. {_COPY_AGAIN}")
    return model.eval()


def _loader(folder: Path, config: dict[str, Any], trust_remote_code: bool) -> tuple[Any, bool]:
    """Return the class that loads a folder, and whether it is to run the folder's own code."""
    stock = transformers.AutoModelForCausalLM
    model_type = config.get("model_type")
    if "auto_map" not in config:
        if model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
            raise KilnlineError(
                f"{folder}: transformers {transformers.__version__} has no causal language model "
                f"of the type {model_type}. Choose another model."
            )
        return stock, False
    if PLUGIN_KEY in config and not trust_remote_code:
        own_class = project_class(folder, config)
        if own_class is None:
            raise KilnlineError(
                f"{folder}: this model's class is defined by the Python files in its folder, and "
                "no project here has the same code. If you trust them, add --trust-remote-code."
            )
        return own_class, False
    architecture = None if PLUGIN_KEY in config else architecture_of(config)
    if architecture:
        return architecture.model_class, False
    return stock, trust_remote_code


def _loading_advice(folder: Path, config: dict[str, Any], error: Exception) -> Wording:
    if "quantization_config" in config:
        return "Its weights are quantised, so give the model that it was made from."
    if "trust_remote_code" in str(error):
        return "Choose a model whose class transformers has."
    if any(folder.glob("pytorch_model*.bin")) and not any(folder.glob("*.safetensors")):
        return "Pickles are not loaded. If you trust these, save the model anew with transformers."
    if isinstance(error, OSError | SafetensorError | RuntimeError):
        return _COPY_AGAIN
    return "Correct that in its config.json or generation_config.json, or copy the folder again."


def load_with_tokenizer(
    folder: Path, tokenizer_folder: Path | None = None, *, trust_remote_code: bool = False
) -> tuple[Any, Tokenizer]:
    model = load_model(folder, trust_remote_code=trust_remote_code)
    tokenizer = load_tokenizer(tokenizer_folder or folder)
    require_vocabulary(model, tokenizer, folder)
    return model, tokenizer


def require_vocabulary(model: Any, tokenizer: Tokenizer, place: object) -> None:
    """Refuse a tokenizer that is not the model's. A foreign table may have rows to spare."""
    tokens = tokenizer.get_vocab_size()
    rows = model.config.get_text_config().vocab_size
    if tokens > rows or (tokens < rows and not options_of(tokenizer).get(FOREIGN)):
        raise KilnlineError(
            f"{place}: tokenizer.json has {tokens} tokens but the model has {rows}. Use the "
            "tokenizer that was exported with it."
        )
