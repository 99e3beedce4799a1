"""Reads params.yaml, and turns each branch that is switched on into a `Branch`."""

import dataclasses
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_type_hints

from kilnline.config.layers import branch_layers, merge, with_overrides
from kilnline.config.runtime import Runtime
from kilnline.config.schema import UnknownKey, all_fields, build, convert, reject_unknown, value_at
from kilnline.config.suggestions import meant_key
from kilnline.core.errors import KilnlineError
from kilnline.core.locations import SAVED_STEPS, split_step
from kilnline.core.yaml_files import read_yaml
from kilnline.project.branch import SECTIONS, Branch, Kind
from kilnline.project.kinds import KINDS, load_kind
from kilnline.project.layout import Layout

VERSION = 1
Preset = Literal["smoke", "laptop", "gpu"]
_GENERAL_KEYS = ("version", "preset", "branches", "runtime", "user")  # `user` is never read
_BRANCH_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,63}")


@dataclass(frozen=True)
class Params:
    preset: str
    runtime: Runtime
    branches: dict[str, Branch[Any]]  # those that are switched on, by name
    raw: Any  # as params.yaml holds them

    @property
    def switched_off(self) -> list[str]:
        return [name for name in _kind_names(self.raw) if name not in self.raw["branches"]]


def load_params(root: Path, overrides: Iterable[str] = (), only: str | None = None) -> Params:
    """Read the project in `root`, with `KEY=VALUE` overrides applied in memory.

    A stage asks for `only` its own branch, since the link stage has checked the others.
    """
    raw = with_overrides(read_yaml(root / "params.yaml"), overrides)
    if not isinstance(raw, dict):
        raise KilnlineError("params.yaml: expected keys and values, such as `preset: laptop`.")
    with _suggesting_keys(raw):
        return _validate(root, raw, only)


def check_switched_off(params: Params, name: str) -> None:
    """Check only the names in this branch's block, since its files and extras need not be here."""
    kind = load_kind(_kind_names(params.raw)[name])
    with _suggesting_keys(params.raw):
        _check_keys(kind.settings, _own_values(params.raw, name), name)


@contextmanager
def _suggesting_keys(raw: dict[str, Any]) -> Iterator[None]:
    try:
        yield
    except UnknownKey as error:
        meant = meant_key(error, raw, _likely_keys(raw, error.key))
        raise UnknownKey(error.key, error.known, meant) from None


def _validate(root: Path, raw: dict[str, Any], only: str | None) -> Params:
    _require_version(raw)
    kinds = _kind_names(raw)
    enabled = _enabled_branches(raw, kinds)
    reject_unknown(raw, (*_GENERAL_KEYS, *kinds), "")
    preset = convert(Preset, raw.get("preset"), "preset")
    runtime = build(Runtime, merge([raw.get("runtime", {})]), "runtime")
    if only is not None and only not in enabled:
        raise KilnlineError(f"branches: {only} is switched off. Add it in params.yaml.")

    branches = {}
    for name in enabled if only is None else [only]:
        branch = _build_branch(Layout(root, name), load_kind(kinds[name]), raw, preset)
        runtime.require_fit(branch.settings.train, f"{name}.train")
        branches[name] = branch
    return Params(preset, runtime, branches, raw)


def _require_version(raw: Mapping[str, Any]) -> None:
    if convert(int, raw.get("version", VERSION), "version") != VERSION:
        raise KilnlineError(
            f"version: params.yaml has {raw['version']!r} but this release reads {VERSION}. "
            "Upgrade kilnline."
        )


def _kind_names(raw: Mapping[str, Any]) -> dict[str, str]:
    """Map each possible branch to its kind. A block with `kind` is a branch with its own name."""
    kinds = {name: name for name in KINDS}
    for name, block in raw.items():
        if name in _GENERAL_KEYS or not isinstance(block, dict) or "kind" not in block:
            continue
        if not isinstance(name, str) or not _BRANCH_NAME.fullmatch(name):
            raise KilnlineError(
                f"params.yaml: {name!r} cannot name a branch. Start with a letter, and use only "
                "letters, digits, - and _."
            )
        allowed = [name] if name in KINDS else list(KINDS)
        if block["kind"] not in allowed:
            raise KilnlineError(
                f"{name}.kind: found {block['kind']!r}. Set it to one of {', '.join(allowed)}."
            )
        kinds[name] = block["kind"]
    return kinds


def _enabled_branches(raw: Mapping[str, Any], kinds: Mapping[str, str]) -> tuple[str, ...]:
    enabled = convert(tuple[str, ...], raw.get("branches"), "branches")
    if not enabled or len(set(enabled)) < len(enabled):
        raise KilnlineError("branches: list at least one branch and each once, as in [physics].")
    for name in enabled:
        if name not in kinds:
            raise KilnlineError(
                f"branches: found {name!r}. Set it to one of {', '.join(kinds)}, or give it a "
                f"block that says its kind, as in `{name}: {{kind: text}}`."
            )
    return enabled


def _own_values(raw: Mapping[str, Any], name: str) -> Any:
    block = raw.get(name, {})
    if not isinstance(block, dict):
        return block
    return {key: value for key, value in block.items() if key != "kind"}


def _build_branch(paths: Layout, kind: Kind[Any], raw: dict[str, Any], preset: str) -> Branch[Any]:
    name = paths.branch
    own = _own_values(raw, name)
    if isinstance(own, dict):
        reject_unknown(own, SECTIONS, name)
    if name in KINDS:  # `chains` adds the sections that a branch with its own name lacks
        _require_sections(own, name)
    layers = branch_layers(kind.settings, preset, _read_preset(paths.root, kind.name, preset), own)
    values = merge(layer.values for layer in layers)
    after = _follow_branch(values, kind, name, raw)
    settings = build(kind.settings, values, name)
    return Branch(kind, settings, paths, tuple(layers), after)


def _require_sections(own: Any, name: str) -> None:
    if not own:
        raise KilnlineError(
            f"params.yaml has no block for {name}. Copy it from a new project, which "
            f"`kilnline init --branch {name} DIR` writes."
        )
    for section in SECTIONS:
        if not isinstance(own, dict) or section not in own:
            empty = "builtin" if section == "source" else "{}"
            raise KilnlineError(
                f"params.yaml: {name}.{section} is missing, and DVC tracks it. "
                f"Add `{section}: {empty}`."
            )


def _read_preset(root: Path, kind: str, preset: str) -> dict[str, Any]:
    file = root / "presets" / f"{kind}.yaml"
    if not file.exists():
        raise KilnlineError(f"presets/{kind}.yaml is missing. `kilnline init .` adds it.")
    presets = read_yaml(file)
    values = presets.get(preset) if isinstance(presets, dict) else None
    if not isinstance(values, dict):
        raise KilnlineError(f"presets/{kind}.yaml has no preset {preset}. Add `{preset}: {{}}`.")
    return values


def _follow_branch(values: Any, kind: Kind[Any], name: str, raw: dict[str, Any]) -> str | None:
    """If the starting model is another branch, write that model's path in and return its name."""
    kinds = _kind_names(raw)
    enabled = raw["branches"]
    for key, field in all_fields(kind.settings, ""):
        start = value_at(values, key)
        if field.metadata.get("path") != "model" or not isinstance(start, str):
            continue
        start, step = split_step(start)
        if start not in kinds or (start in KINDS and (start == name or start not in enabled)):
            continue  # a folder, a run or a Hub model
        if start not in enabled[: enabled.index(name)]:
            raise KilnlineError(
                f"{name}.{key}: {start} is a branch that does not come before {name}. List it "
                f"first, as in `branches: [{start}, {name}]`, or start from another model."
            )
        if kinds[start] != kind.start_kind:
            raise KilnlineError(
                f"{name}.{key}: {start} is a {kinds[start]} branch. Name a {kind.start_kind} one."
            )
        section, _, setting = key.rpartition(".")
        paths = Layout(Path(), start)
        folder = paths.export if step is None else paths.model / SAVED_STEPS / str(step)
        value_at(values, section)[setting] = folder.as_posix()
        return start
    return None


def _check_keys(section: Any, values: Any, key: str) -> None:
    if dataclasses.is_dataclass(section) and isinstance(values, dict):
        hints = get_type_hints(section)
        reject_unknown(values, hints, key)
        for name, value in values.items():
            _check_keys(hints[name], value, f"{key}.{name}")


def _likely_keys(raw: Mapping[str, Any], typed: str) -> list[str]:
    """Return the keys of the branch that `typed` starts with, or else of all that are on."""
    kinds = _kind_names(raw)
    first = typed.partition(".")[0]
    names = [first] if first in kinds else raw["branches"]
    sections = {name: load_kind(kinds[name]).settings for name in names} | {"runtime": Runtime}
    keys = [key for name, section in sections.items() for key, _ in all_fields(section, name)]
    return ["preset", "branches", *keys]
