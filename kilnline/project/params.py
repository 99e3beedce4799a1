"""params.yaml, merged with its preset and validated."""

import copy
import dataclasses
import difflib
import importlib
import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args, get_type_hints

from kilnline.config.runtime import Runtime
from kilnline.config.schema import DEFAULT, UnknownKey, build, convert, reject_unknown, value_at
from kilnline.core.errors import KilnlineError
from kilnline.core.yaml_files import parse_yaml, read_yaml

Preset = Literal["smoke", "laptop", "gpu"]
Branch = Literal["physics", "text", "mae", "agent"]
BRANCHES: tuple[str, ...] = get_args(Branch)
SECTIONS = ("source", "data", "tokenizer", "tokenize", "model", "train", "evaluate", "export")
DATA_STAGES = ("ingest", "tokenizer", "tokenize")
VERSION = 1
_AUTO = "auto"
_LM_SHAPE = ("hidden", "mlp", "layers", "heads")
_MAE_SHAPE = ("width", "depth", "patch_size", "decoder_width", "decoder_depth", "decoder_heads")
# A key in params.yaml that makes others of the preset void. The preset's architecture may lack
# what a llama has.
_REPLACES = {
    "model.size": ("model", _LM_SHAPE + _MAE_SHAPE),
    "train.steps": ("train", ("max_epochs",)),
    **dict.fromkeys(
        ("model.heads", "model.options", "export.formats"), ("model", ("architecture",))
    ),
}
_TUNING = "with_checkpoint"  # the part of a preset that applies only to trained weights
# What other trainers call our keys.
_SYNONYMS = {
    "learning_rate": "lr",
    "max_iters": "steps",
    "num_train_epochs": "epochs",
    "gradient_accumulation_steps": "accumulation",
    **dict.fromkeys(("n_embd", "d_model", "hidden_size"), "hidden"),
    **dict.fromkeys(("n_layer", "num_hidden_layers"), "layers"),
    **dict.fromkeys(("seq_len", "max_seq_length", "context_length"), "block_size"),
}


@dataclass(frozen=True)
class Params:
    preset: str
    runtime: Runtime
    branches: dict[str, Any]  # the `Settings` of each branch that is switched on
    raw: Any  # as params.yaml holds them


def settings_module(branch: str, stage: str | None = None) -> str:
    """A stage before training loads only its part, so that the others' code cannot rerun it."""
    return (
        f"kilnline.branches.{branch}.data.settings"
        if stage in DATA_STAGES
        else f"kilnline.branches.{branch}.settings"
    )


def settings_class(branch: str, stage: str | None = None) -> Any:
    module = importlib.import_module(settings_module(branch, stage))
    return module.DataStages if stage in DATA_STAGES else module.Settings


def load_params(root: Path, overrides: Iterable[str] = ()) -> Params:
    """Read the project in `root`, with `KEY=VALUE` overrides applied in memory."""
    return resolve(root, with_overrides(read_yaml(root / "params.yaml"), overrides))


def load_stage_params(root: Path, branch: str, stage: str) -> Params:
    """Only what one stage needs. The link stage has checked the rest."""
    return resolve(root, read_yaml(root / "params.yaml"), branch, stage)


def with_overrides(raw: Any, overrides: Iterable[str]) -> Any:
    changed = copy.deepcopy(raw)
    for override in overrides:
        key, has_value, text = override.partition("=")
        if not has_value:
            raise KilnlineError(f"{override!r}: write KEY=VALUE, as in physics.train.lr=0.01.")
        *parents, name = key.strip().split(".")
        section = changed
        for parent in parents:
            if isinstance(section, list):  # as in text.source.0.weight
                section = dict(zip(map(str, itertools.count()), section, strict=False)).get(parent)
            else:
                section = section.setdefault(parent, {}) if isinstance(section, dict) else None
        if not isinstance(section, dict):
            raise KilnlineError(f"{key}: {'.'.join(parents)} has no keys. Check the name.")
        section[name] = parse_yaml(text, f"the value of {key}")
    return changed


def resolve(root: Path, raw: Any, only: str | None = None, stage: str | None = None) -> Params:
    """Validate params.yaml's content. A value there beats the preset's, unless it is `auto`."""
    try:
        return _resolve(root, raw, only, stage)
    except UnknownKey as error:
        raise UnknownKey(error.key, error.known, _meant(error, raw)) from None


def is_chosen(raw: Any, key: str) -> bool:
    """By the user, and not left to the preset."""
    return value_at(raw, key) not in (None, _AUTO, [], {})


def all_keys(branches: Iterable[str]) -> dict[str, dataclasses.Field[Any]]:
    """Sections and settings, by their full names."""

    def under(kind: Any, prefix: str) -> Iterable[tuple[str, dataclasses.Field[Any]]]:
        hints = get_type_hints(kind)
        for field in dataclasses.fields(kind):
            yield f"{prefix}.{field.name}", field
            if dataclasses.is_dataclass(hints[field.name]):
                yield from under(hints[field.name], f"{prefix}.{field.name}")

    kinds = {branch: settings_class(branch) for branch in branches} | {"runtime": Runtime}
    return {key: field for name, kind in kinds.items() for key, field in under(kind, name)}


def _meant(error: UnknownKey, raw: Mapping[str, Any]) -> str | None:
    """The full name of a key that is misspelt, in the wrong section, or both."""
    section, typed, value = error.key.rpartition(".")[0], error.key, value_at(raw, error.key)
    beside = error.meant and f"{section}.{error.meant}".lstrip(".")
    while isinstance(value, dict) and value:
        if beside:  # a misspelt section
            return beside
        name, value = next(iter(value.items()))
        typed += f".{name}"
    branches = [name for name in BRANCHES if section.partition(".")[0] == name]
    branches = branches or [name for name in BRANCHES if name in str(raw.get("branches"))]
    keys = ["preset", "branches", *all_keys(branches)]
    name = typed.rpartition(".")[2].lower().replace("-", "_")
    name = _SYNONYMS.get(name, name)
    names = [key.rpartition(".")[2] for key in keys]
    if beside and name not in names:
        return beside
    close = difflib.get_close_matches(name, names, n=1, cutoff=0.8)
    alike = [key for key, own in zip(keys, names, strict=True) if own in close]
    return next(iter(difflib.get_close_matches(typed, alike, n=1, cutoff=0)), None)


def _resolve(root: Path, raw: Any, only: str | None, stage: str | None) -> Params:
    if not isinstance(raw, dict):
        raise KilnlineError("params.yaml: expected keys and values, such as `preset: laptop`.")
    reject_unknown(raw, ("version", "preset", "branches", "runtime", *BRANCHES), "")
    if convert(int, raw.get("version", VERSION), "version") != VERSION:
        raise KilnlineError(
            f"version: params.yaml has {raw['version']!r} but this release reads {VERSION}. "
            "Upgrade kilnline."
        )
    preset = convert(Preset, raw.get("preset"), "preset")
    enabled = convert(tuple[Branch, ...], raw.get("branches"), "branches")
    if not enabled or len(set(enabled)) < len(enabled):
        raise KilnlineError("branches: list at least one branch and each once, as in [physics].")
    runtime = build(Runtime, _merged({}, raw.get("runtime", {})), "runtime")
    if only is not None and only not in enabled:
        raise KilnlineError(f"branches: {only} is switched off. Add it in params.yaml.")
    for name in BRANCHES:
        if only is None and name in raw and name not in enabled:
            _check_keys(settings_class(name), raw[name], name)
    branches = {
        name: _resolve_branch(root, raw, preset, name, stage)
        for name in enabled
        if only in (None, name)
    }
    for name, settings in () if stage in DATA_STAGES else branches.items():
        runtime.require_fit(settings.train, f"{name}.train")
    return Params(preset, runtime, branches, raw)


def _resolve_branch(
    root: Path, raw: Mapping[str, Any], preset: str, branch: str, stage: str | None
) -> Any:
    own = raw.get(branch)
    presets = read_yaml(root / "presets" / f"{branch}.yaml")
    chosen = presets.get(preset) if isinstance(presets, dict) else None
    if isinstance(own, dict):
        reject_unknown(own, SECTIONS, branch)
    for section in SECTIONS:
        if not isinstance(own, dict) or section not in own:
            empty = "builtin" if section == "source" else "{}"
            raise KilnlineError(
                f"params.yaml: {branch}.{section} is missing, and DVC tracks it. "
                f"Add `{section}: {empty}`."
            )
    if not isinstance(chosen, dict):
        raise KilnlineError(f"presets/{branch}.yaml has no preset {preset}. Add `{preset}: {{}}`.")
    kind, preset_values = settings_class(branch, stage), _merged({}, chosen)
    tuning = preset_values.pop(_TUNING, {})
    if is_chosen(own, "model.checkpoint"):  # the preset's own rate is meant for random weights
        _drop(preset_values, "train", ("lr",))
        preset_values = _merged(preset_values, tuning)
    for key, (section, names) in _REPLACES.items():
        if is_chosen(own, key):
            _drop(preset_values, section, names)
    values, hints = _merged(preset_values, own), get_type_hints(kind)
    if stage in DATA_STAGES and "model" in hints:  # only its keys that these stages read
        early = get_type_hints(hints["model"])
        values["model"] = {key: values["model"][key] for key in early if key in values["model"]}
    later = set(SECTIONS) - set(hints)
    return build(kind, {key: values[key] for key in values if key not in later}, branch)


def _drop(values: dict[str, Any], section: str, names: Iterable[str]) -> None:
    if isinstance(values.get(section), dict):
        for name in names:
            values[section].pop(name, None)


def _check_keys(kind: Any, values: Any, key: str) -> None:
    """For a branch that is switched off, whose files and extras need not be there."""
    if dataclasses.is_dataclass(kind) and isinstance(values, dict):
        hints = get_type_hints(kind)
        reject_unknown(values, hints, key)
        for name, value in values.items():
            _check_keys(hints[name], value, f"{key}.{name}")


def _merged(base: Any, own: Any) -> Any:
    if not isinstance(own, dict):
        return own
    merged = dict(base) if isinstance(base, dict) else {}
    for key, value in own.items():
        if value == _AUTO or value is None:
            merged.setdefault(key, DEFAULT)  # kept, so that a misspelt key is still refused
        elif key == "options" and isinstance(value, dict):  # where `auto` and null are values
            merged[key] = (merged[key] if isinstance(merged.get(key), dict) else {}) | value
        else:
            merged[key] = _merged(merged.get(key), value)
    return merged
