"""What `kilnline params` prints: every key from the settings classes, and a project's layers.

docs/params.md is a copy of the first part.
"""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, get_type_hints

from kilnline.config.layers import is_chosen
from kilnline.config.runtime import Runtime
from kilnline.config.schema import (
    Field,
    all_fields,
    describe,
    describe_bounds,
    describe_choices,
    dotted,
    spelt,
    value_at,
)
from kilnline.core.errors import KilnlineError
from kilnline.engine.settings import TrainSettings
from kilnline.lm.settings import LmSettings, LmTrainSettings
from kilnline.project.branch import Branch
from kilnline.project.kinds import KINDS, load_kind

_INTRODUCTION = """\
# Params

<!-- Written by docs/write_params.py from the settings classes. Edit those. -->

`params.yaml` has a `preset` (smoke, laptop or gpu), a list of `branches`, one block for each
branch, `runtime`, and [`user`](extending.md), which is free for stages of your own. A key's value
comes from the last of these layers that sets it:

1. The default, which the tables below give.
2. The preset, in `presets/KIND.yaml`.
3. The preset's `with_checkpoint`, if `model.checkpoint` is set, or its `with_chat_model`, if
   `model.chat_model` is. The preset's own `train.lr` is then left out, since it is meant for random
   weights.
4. `params.yaml`, where `auto` leaves a key to the layers before.
5. Overrides, such as `--set text.train.lr=0.01`.

Sections merge key by key, so `--set 'text.train={lr: 0.01}'` keeps the section's other keys. A
preset never overrules you: if you set `size` or `steps`, its values for the keys that these replace
are left out, and the run says so.

- `kilnline params` prints this page, and then what each layer sets in your project.
  `kilnline params WORD` prints only the keys that mention WORD.
- `kilnline check` validates the file. So does the first stage of every run.
- Keep every section, even as `{}`: DVC refuses a stage whose params are missing.
- The file is YAML 1.2 in UTF-8, as DVC reads it: `1e-3` is a number and `no` is text.
- A relative path starts at the project folder.
- `dvc exp run -S` needs a `+` before a key that the file does not have yet; `kilnline run --set`
  does not.
"""
_TABLE_HEAD = "| key | default | values | meaning |\n|---|---|---|---|"
# Sections that several kinds share get one table.
_SHARED = {
    "Every `train` section": TrainSettings,
    "`physics.train` and `text.train`": LmTrainSettings,
    "`physics.model` and `text.model`": LmSettings,
}


def reference() -> str:
    sections: dict[str, type] = dict(_SHARED)
    sections |= {f"`{name}`": load_kind(name).settings for name in KINDS}
    sections["`runtime`"] = Runtime
    listed: list[Field] = []
    parts = [_INTRODUCTION.strip()]
    for title, section in sections.items():
        rows = _rows(section, "", listed)
        parts.append("\n".join([f"## {title}\n", _TABLE_HEAD, *rows]))
        if title in _SHARED:
            listed += dataclasses.fields(section)
    return "\n\n".join(parts) + "\n"


def project_layers(branches: Iterable[Branch[Any]]) -> str:
    """List what each layer sets in each branch, from the weakest layer to the strongest."""
    lines = ["", "## In this project"]
    for branch in branches:
        lines += ["", f"{branch.name}:"]
        for layer in branch.layers:
            keys = [key for key in dotted(layer.values) if is_chosen(layer.values, key)]
            values = [f"{key}={_spell(value_at(layer.values, key))}" for key in keys]
            lines.append(f"- {layer.name}: {', '.join(values) or 'nothing'}")
        lines += [f"- {note}" for note in branch.left_out_notes()]
    return "\n".join(lines) + "\n"


def matching_keys(word: str, branches: Iterable[Branch[Any]]) -> str:
    """List the keys whose name or help holds `word`, with their layers in these branches."""
    by_name = {branch.name: branch for branch in branches}
    sections = {name: load_kind(name).settings for name in KINDS}
    sections |= {name: branch.kind.settings for name, branch in by_name.items()}
    sections["runtime"] = Runtime
    lines = []
    for name, section in sections.items():
        for key, field in all_fields(section, name):
            if not field.metadata or word.lower() not in f"{key} {_meaning(field)}".lower():
                continue
            lines += [f"{key} (default: {_default(field)})", f"    {_meaning(field)}"]
            if name in by_name:
                lines += _layer_lines(by_name[name], key.partition(".")[2])
    if not lines:
        raise KilnlineError(f"no key mentions {word!r}. `kilnline params` lists them all.")
    return "\n".join(lines) + "\n"


def _layer_lines(branch: Branch[Any], key: str) -> Iterator[str]:
    for layer in branch.layers:
        if key in layer.left_out:
            yield f"    {layer.name}: left out, since {layer.left_out[key]} is set"
        elif is_chosen(layer.values, key):
            yield f"    {layer.name}: {_spell(value_at(layer.values, key))}"


def _rows(section: Any, prefix: str, listed: list[Field]) -> Iterator[str]:
    """Yield a table row for each setting that is not `listed` already."""
    hints = get_type_hints(section)
    for field in dataclasses.fields(section):
        hint = hints[field.name]
        if dataclasses.is_dataclass(hint):
            yield from _rows(hint, f"{prefix}{field.name}.", listed)
        elif field not in listed:
            allowed = ", ".join([_values(hint, field), *describe_bounds(field.metadata["bounds"])])
            cells = [f"`{prefix}{field.name}`", f"`{_default(field)}`", allowed, _meaning(field)]
            yield f"| {' | '.join(cells)} |"


def _values(hint: Any, field: Field) -> str:
    built_in = field.metadata["plugin_or"]
    if built_in is None:
        return describe(hint)
    choices = describe_choices(built_in).replace("MODULE:NAME", "[MODULE:NAME](extending.md)")
    if isinstance(field.default, tuple):
        return f"a list in brackets, each item {choices}"
    return choices


def _meaning(field: Field) -> str:
    replaced = field.metadata["replaces"]
    if replaced:
        return f"{field.metadata['doc']}; replaces the preset's {', '.join(replaced)}"
    return field.metadata["doc"]


def _default(field: Field) -> str:
    return _spell({} if field.default is dataclasses.MISSING else field.default)


def _spell(value: Any) -> str:
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(spelt, value))}]"
    return spelt(value)
