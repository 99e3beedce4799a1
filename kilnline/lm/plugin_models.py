"""A model that a plug-in builds: checking it, and carrying its source in the saved folder."""

import ast
import copy
import importlib
import importlib.util
import inspect
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers

from kilnline.core.code import Module, imported_from, is_ours, loaded_modules, syntax_hash
from kilnline.core.errors import KilnlineError
from kilnline.core.plugins import Plugin, is_from_project, is_plugin, load_plugin
from kilnline.lm.architectures import PLUGIN_KEY
from kilnline.lm.forward import accepted_inputs, has_routers, perturbed_copy, probe_row, same_logits

_CLASS_KEY = "kilnline_class"  # in the config: MODULE:NAME of a class of the project's own
_AUTO_MODEL = "AutoModelForCausalLM"
_LOSS_TOLERANCE = 2e-6  # relative, which leaves room only for rounding in float32


def call_architecture(plugin: Plugin, vocab_size: int, block_size: int, options: Any) -> Any:
    """Build the plug-in's model, and refuse one that an export could not hold."""
    model = plugin(vocab_size=vocab_size, block_size=block_size, **options)
    if not isinstance(model, transformers.PreTrainedModel):
        raise plugin.error(
            f"returned {type(model).__name__}. Return a transformers causal language model, such "
            "as GPT2LMHeadModel or your own subclass of PreTrainedModel."
        )
    found = getattr(model.config, "vocab_size", None)
    if found != vocab_size:
        raise plugin.error(
            f"returned a model whose config has vocab_size {found}, but the tokenizer has "
            f"{vocab_size} tokens. Pass vocab_size on to the config."
        )
    for kind in (type(model), type(model.config)):
        is_stock = kind.__module__.startswith("transformers.")
        if not is_stock and ("." in kind.__qualname__ or not is_from_project(kind)):
            raise plugin.error(
                f"uses the class {kind.__name__}, which an export could not load. Define it, or a "
                "subclass of it, at the top level of one of the project's files."
            )
    setattr(model.config, PLUGIN_KEY, plugin.name)
    if not getattr(model.config, "max_position_embeddings", None):
        model.config.max_position_embeddings = block_size  # decoding stays within it
    return model.float()


@torch.no_grad()
def checked_trial(plugin: Plugin, model: Any, block_size: int) -> tuple[Any, Any, Any]:
    """Check that the model can be trained. Return a perturbed copy, some tokens and its logits."""
    trial = perturbed_copy(model)
    tokens = probe_row(trial, block_size)[0]
    if "input_ids" not in accepted_inputs(trial, input_ids=tokens):
        raise plugin.error("returned a model whose forward takes no `input_ids`. Name it so.")
    logits = logits_of(trial, tokens)
    if logits is None or logits.shape != (*tokens.shape, model.config.get_text_config().vocab_size):
        raise plugin.error(
            "returned a model whose output has no `logits` of shape (batch, length, vocab_size). "
            "Use a class with a language-modelling head, or return CausalLMOutput(logits=...)."
        )
    if not logits.isfinite().all():
        raise plugin.error("returned a model whose logits are not finite. Check its forward pass.")
    if not is_causal(trial, block_size):
        raise plugin.error(
            "returned a model whose predictions depend on later tokens, or on chance even in eval "
            "mode, so its scores would be false. Make it causal."
        )
    if _has_own_loss(trial, tokens):
        raise plugin.error(
            "returned a model that works out a loss of its own, which training would not use: it "
            "takes only the model's logits. Take that loss out of the model, and name a function "
            "of (logits, targets) in train.loss."
        )
    return trial, tokens, logits


def _has_own_loss(model: Any, tokens: torch.Tensor) -> bool:
    """Whether the model, given labels, returns any loss but their plain cross-entropy."""
    labels = tokens.clamp_min(3)  # no special token, which a model may rightly leave out
    inputs = accepted_inputs(model, input_ids=tokens, labels=labels, use_cache=False)
    if "targets" in inspect.signature(model.forward).parameters:  # as nanoGPT calls them
        inputs["targets"] = labels
    if has_routers(model.config):  # training adds their balance loss itself
        inputs |= accepted_inputs(model, output_router_logits=False)
    # Some add their terms only in training mode, which may also change their buffers.
    training = copy.deepcopy(model).train()
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # it warns when it guesses a subclass's loss
    try:
        output = training(**inputs)
    finally:
        transformers.logging.set_verbosity(verbosity)
    logits = output["logits"][0].float()
    # Most models shift the labels themselves, and some take them shifted.
    plain = [F.cross_entropy(logits[:-1], labels[0, 1:]), F.cross_entropy(logits, labels[0])]
    for name, value in output.items():
        if name.endswith("loss") and torch.is_tensor(value) and value.any():
            mean = value.float().mean()
            if not any(torch.isclose(mean, loss, rtol=_LOSS_TOLERANCE) for loss in plain):
                return True
    return False


@torch.no_grad()
def is_causal(model: Any, length: int) -> bool:
    """Whether changing the second half of a row leaves the first half's logits."""
    tokens, _ = probe_row(model, length)
    half = length // 2
    vocab_size = model.config.get_text_config().vocab_size
    changed = torch.cat([tokens[:, :half], (tokens[:, half:] + 1) % vocab_size], dim=1)
    return same_logits(logits_of(model, changed)[:, :half], logits_of(model, tokens)[:, :half])


def logits_of(model: Any, tokens: torch.Tensor) -> Any:
    output = model(**accepted_inputs(model, input_ids=tokens, use_cache=False))
    return output.get("logits") if isinstance(output, dict) else None


def own_source(model: Any) -> dict[str, bytes]:
    """Return the files that define the model's class, by name, and point its config to them."""
    kinds = {_AUTO_MODEL: type(model), "AutoConfig": type(model.config)}
    own = {auto: kind for auto, kind in kinds.items() if is_from_project(kind)}
    if not own:
        return {}
    model.config.auto_map = {
        auto: f"{_flat(kind.__module__)}.{kind.__name__}" for auto, kind in own.items()
    }
    setattr(model.config, _CLASS_KEY, f"{type(model).__module__}:{type(model).__name__}")
    return _bundle([kind.__module__ for kind in own.values()])


def project_class(folder: Path, config: dict[str, Any]) -> Any:
    """Return the project's own class if the folder carries the same code, which is not run."""
    name = config.get(_CLASS_KEY)
    if not is_plugin(name):
        return None
    files = _bundle([str(name).partition(":")[0]])
    for file, source in files.items():
        carried = (folder / file).read_bytes() if (folder / file).is_file() else b""
        if syntax_hash(carried, str(folder / file)) != syntax_hash(source, file):
            return None
    return load_plugin(str(name), f"{folder}/config.json").target if files else None


def _bundle(names: list[str]) -> dict[str, bytes]:
    """Return the source of these modules, and of those of the project's that they import.

    transformers loads only files that lie side by side and import each other with a dot, so the
    files are renamed and their imports rewritten.
    """
    found = loaded_modules(Path.cwd(), names)
    modules = {name: module for name, module in found.items() if not is_ours(name)}
    return {
        f"{_flat(name)}.py": _with_flat_imports(module, set(modules))
        for name, module in modules.items()
    }


def _flat(module: str) -> str:
    return f"modeling_{module.replace('.', '_')}"


def _with_flat_imports(module: Module, project: set[str]) -> bytes:
    """Return a module's source, with its imports of the `project`'s modules made relative."""
    source = importlib.util.decode_source(module.file.read_bytes())
    lines = source.encode().splitlines(keepends=True)  # as bytes, which ast's columns count
    nodes = ast.walk(ast.parse(source))
    statements = [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    # From the end, so that the places of those still to come stay right.
    statements.sort(key=lambda node: (node.lineno, node.col_offset), reverse=True)
    for statement in statements:
        imports = [_flat_import(statement, alias, module, project) for alias in statement.names]
        if not any(text.startswith("from .modeling_") for text in imports):
            continue
        first = statement.lineno - 1
        last = (statement.end_lineno or statement.lineno) - 1
        before = lines[first][: statement.col_offset]
        after = lines[last][statement.end_col_offset :]
        separator = b"; " if before.strip() else b"\n" + before
        lines[first : last + 1] = [before + separator.join(map(str.encode, imports)) + after]
    return b"".join(lines)


def _flat_import(
    statement: ast.Import | ast.ImportFrom, alias: ast.alias, module: Module, project: set[str]
) -> str:
    """Return the statement that imports one name of `statement` among the bundled files."""
    base = imported_from(statement, module) if isinstance(statement, ast.ImportFrom) else ""
    whole = f"{base}.{alias.name}".lstrip(".")
    clause = ast.unparse(alias)  # NAME, or NAME as OTHER
    if whole in project:
        bound = alias.asname or alias.name
        if "." in bound:
            raise KilnlineError(
                f"{module.path}, line {statement.lineno}: an export cannot carry `import {whole}`. "
                f"Write `from {whole} import ...`, or add `as NAME`."
            )
        # transformers copies only files that a line of the first form names.
        return f"from .{_flat(whole)} import __name__ as _; from . import {_flat(whole)} as {bound}"
    if base in project:
        return f"from .{_flat(base)} import {clause}"
    return f"from {base} import {clause}" if base else f"import {clause}"
