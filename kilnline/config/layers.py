"""The one rule for params: a value in a later layer beats one in an earlier layer.

The layers are the schema's defaults, the preset, the preset's values for a starting model,
params.yaml and the overrides. Sections merge key by key, and `auto` or null leaves a key to the
earlier layers.
"""

import copy
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from kilnline.config.schema import DEFAULT, all_fields, value_at
from kilnline.core.errors import KilnlineError
from kilnline.core.yaml_files import parse_yaml

AUTO = "auto"
_WITH = "with_"  # a preset's `with_KEY` applies when `model.KEY` is set
_RATE = "train.lr"


class Layer(NamedTuple):
    name: str
    values: dict[str, Any]
    left_out: dict[str, str]  # a key of the preset -> the user's key that takes its place


def branch_layers(settings: type, name: str, preset: dict[str, Any], own: Any) -> list[Layer]:
    """Return the layers above one branch's defaults, from the weakest to the strongest.

    `preset` holds the values of the preset called `name`, and `own` those of params.yaml.
    """
    base = {key: value for key, value in preset.items() if not str(key).startswith(_WITH)}
    replaced = _replaced_keys(settings, own)
    users = Layer("params.yaml", own, {})
    chosen = merge([base, own])
    start_keys = ["checkpoint", *(key.removeprefix(_WITH) for key in preset if key not in base)]
    start = next((key for key in start_keys if is_chosen(chosen, f"model.{key}")), None)
    if start is None:
        return [_without(f"preset {name}", base, replaced), users]
    # The preset's rate is meant for random weights, and would wreck trained ones.
    untuned = _without(f"preset {name}", base, {_RATE: f"model.{start}"} | replaced)
    tuning = _without(_WITH + start, preset.get(_WITH + start) or {}, replaced)
    return [untuned, tuning, users]


def merge(layers: Iterable[Any]) -> Any:
    """Merge values from the weakest to the strongest. A key that all leave open is DEFAULT."""
    merged: Any = {}
    for values in layers:
        merged = _merge_two(merged, values)
    return merged


def is_chosen(values: Any, key: str) -> bool:
    """Whether these values set the dotted key, instead of leaving it to an earlier layer."""
    return value_at(values, key) not in (None, AUTO, DEFAULT, [], {})


def with_overrides(raw: Any, overrides: Iterable[str]) -> Any:
    """Return params.yaml's content with each `KEY=VALUE` written into it."""
    changed = copy.deepcopy(raw)
    for override in overrides:
        key, has_value, text = override.partition("=")
        if not has_value:
            raise KilnlineError(f"{override!r}: write KEY=VALUE, as in physics.train.lr=0.01.")
        *parents, name = key.strip().split(".")
        section = changed
        for parent in parents:
            section = _child(section, parent)
        if not isinstance(section, dict):
            raise KilnlineError(f"{key}: {'.'.join(parents)} has no keys. Check the name.")
        value = parse_yaml(text, f"the value of {key}")
        section[name] = _overwrite(section.get(name), value)
    return changed


def _child(section: Any, name: str) -> Any:
    """Step into a section, making it if need be, or into a list as in text.source.0.weight."""
    if isinstance(section, dict):
        return section.setdefault(name, {})
    if isinstance(section, list) and name.isdecimal() and int(name) < len(section):
        return section[int(name)]
    return None


def _overwrite(old: Any, new: Any) -> Any:
    """Here `auto` is written like any value, so an override can hand a key back to the preset."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return old | {key: _overwrite(old.get(key), value) for key, value in new.items()}


def _merge_two(weaker: Any, stronger: Any) -> Any:
    if not isinstance(stronger, dict):
        return stronger
    merged = dict(weaker) if isinstance(weaker, dict) else {}
    for key, value in stronger.items():
        if value is None or value == AUTO:
            merged.setdefault(key, DEFAULT)  # kept, so that a misspelt key is still refused
        elif key == "options":  # passed on to a library, for which `auto` and null are values
            merged[key] = _overwrite(merged.get(key), value)
        else:
            merged[key] = _merge_two(merged.get(key), value)
    return merged


def _replaced_keys(settings: type, own: Any) -> dict[str, str]:
    """Map each key that one of the user's keys replaces to that key."""
    replaced = {}
    for key, field in all_fields(settings, ""):
        section = key.rpartition(".")[0]
        if is_chosen(own, key):
            for name in field.metadata.get("replaces", ()):
                replaced[f"{section}.{name}"] = key
    return replaced


def _without(name: str, values: dict[str, Any], replaced: Mapping[str, str]) -> Layer:
    kept = copy.deepcopy(values)
    left_out = {key: cause for key, cause in replaced.items() if is_chosen(values, key)}
    for key in left_out:
        section, _, setting = key.rpartition(".")
        del value_at(kept, section)[setting]
    return Layer(name, kept, left_out)
