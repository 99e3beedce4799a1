"""A model that a plug-in builds: checking it, and carrying its source in the saved folder."""

import ast
import importlib
import importlib.util
from pathlib import Path
from typing import Any

import torch
import transformers

from kilnline.core.code import Module, imported_from, is_ours, loaded_modules, syntax_hash
from kilnline.core.errors import KilnlineError
from kilnline.core.plugins import Plugin, is_from_project, is_plugin, load_plugin
from kilnline.lm.architectures import PLUGIN_KEY
from kilnline.lm.forward import accepted_inputs, perturbed_copy, probe_row, same_logits

_CLASS_KEY = "kilnline_class"  # in the config: MODULE:NAME of a class of the project's own
_AUTO_MODEL = "AutoModelForCausalLM"


def call_architecture(plugin: Plugin, vocab_size: int, block_size: int, options: Any) -> Any:
    model = plugin(vocab_size=vocab_size, block_size=block_size, **options)
    if not isinstance(model, transformers.PreTrainedModel):
        raise plugin.error(
            f"returned {type(model).__name__}. Return a transformers causal language model, such "
            "as GPT2LMHeadModel or your own subclass of PreTrainedModel."
        )
    if (found := getattr(model.config, "vocab_size", None)) != vocab_size:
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
    """A perturbed copy, some tokens and its logits for them, once it is shown to be causal."""
    trial = perturbed_copy(model)
    tokens = probe_row(trial, block_size)[0]
    if "input_ids" not in accepted_inputs(trial, input_ids=tokens):
        raise plugin.error("returned a model whose forward takes no `input_ids`. Name it so.")
    logits = logits_of(trial, tokens)
    if logits is None or logits.shape != (*tokens.shape, model.config.vocab_size):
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
    return trial, tokens, logits


@torch.no_grad()
def is_causal(model: Any, length: int) -> bool:
    """Whether changing the second half of a row leaves the first half's logits."""
    tokens, half = probe_row(model, length)[0], length // 2
    other = torch.cat([tokens[:, :half], (tokens[:, half:] + 1) % model.config.vocab_size], dim=1)
    return same_logits(*(logits_of(model, one)[:, :half] for one in (other, tokens)))


def logits_of(model: Any, tokens: torch.Tensor) -> Any:
    output = model(**accepted_inputs(model, input_ids=tokens, use_cache=False))
    return output.get("logits") if isinstance(output, dict) else None


def own_source(model: Any) -> dict[str, bytes]:
    """The files that define the model's class, by name. Its config is made to point to them."""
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
    """The project's class that the folder's files define too, or None. Those files are not run."""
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
    """transformers loads only files that lie side by side and import each other with a dot."""
    found = loaded_modules(Path.cwd(), names)
    modules = {name: module for name, module in found.items() if not is_ours(name)}
    return {
        f"{_flat(name)}.py": _with_flat_imports(module, set(modules))
        for name, module in modules.items()
    }


def _flat(module: str) -> str:
    return f"modeling_{module.replace('.', '_')}"


def _with_flat_imports(module: Module, project: set[str]) -> bytes:
    source = importlib.util.decode_source(module.file.read_bytes()).encode()
    lines = source.splitlines(keepends=True)
    nodes = ast.walk(ast.parse(source.decode()))
    statements = [one for one in nodes if isinstance(one, ast.Import | ast.ImportFrom)]
    for one in sorted(statements, key=lambda one: (one.lineno, one.col_offset), reverse=True):
        parts = [_flat_import(one, alias, module, project) for alias in one.names]
        if any(part.startswith("from .modeling_") for part in parts):
            first, last = one.lineno - 1, (one.end_lineno or one.lineno) - 1
            before, after = lines[first][: one.col_offset], lines[last][one.end_col_offset :]
            between = b"; " if before.strip() else b"\n" + before
            lines[first : last + 1] = [before + between.join(map(str.encode, parts)) + after]
    return b"".join(lines)


def _flat_import(
    statement: ast.Import | ast.ImportFrom, alias: ast.alias, module: Module, project: set[str]
) -> str:
    base = imported_from(statement, module) if isinstance(statement, ast.ImportFrom) else ""
    whole, spelt = f"{base}.{alias.name}".lstrip("."), ast.unparse(alias)
    if whole in project:
        if "." in (bound := alias.asname or alias.name):
            raise KilnlineError(
                f"{module.path}, line {statement.lineno}: an export cannot carry `import {whole}`. "
                f"Write `from {whole} import ...`, or add `as NAME`."
            )
        # transformers copies only files that a line of the first form names.
        return f"from .{_flat(whole)} import __name__ as _; from . import {_flat(whole)} as {bound}"
    if base in project:
        return f"from .{_flat(base)} import {spelt}"
    return f"from {base} import {spelt}" if base else f"import {spelt}"
