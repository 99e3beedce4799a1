"""The reference of params.yaml, from the settings classes. docs/params.md is a copy of it."""

import dataclasses
from collections.abc import Iterator
from typing import Any, get_type_hints

from kilnline.config.runtime import Runtime
from kilnline.config.schema import describe, describe_choices, spelt
from kilnline.core.errors import KilnlineError
from kilnline.engine.settings import TrainSettings
from kilnline.lm.settings import LmSettings, LmTrainSettings
from kilnline.project.params import BRANCHES, all_keys, settings_class

INTRODUCTION = """\
# Params

<!-- Written by docs/write_params.py from the settings classes. Edit those. -->

`params.yaml` has a `preset` (smoke, laptop or gpu), a list of `branches` (physics, text, mae,
agent), one block for each branch, and `runtime`. A key takes the first value that it finds: the one
in `params.yaml` unless that is `auto`, the preset's in `presets/BRANCH.yaml`, or the default below.

- `kilnline params` prints this page, and `kilnline params WORD` the keys that mention WORD.
- `kilnline check` validates the file. So does the first stage of every run.
- Keep every section, even as `{}`: DVC refuses a stage whose params are missing.
- The file is YAML 1.2 in UTF-8, as DVC reads it: `1e-3` is a number and `no` is text.
- A relative path starts at the project folder.
- `dvc exp run -S` needs a `+` before a key that the file does not have yet; `kilnline run --set`
  does not.
"""
SHARED = {
    "Every `train` section": TrainSettings,
    "`physics.train` and `text.train`": LmTrainSettings,
    "`physics.model` and `text.model`": LmSettings,
}


def rows(kind: Any, prefix: str, *, skip: Any = None) -> Iterator[str]:
    hints = get_type_hints(kind)
    listed = {field.name: field for field in dataclasses.fields(skip)} if skip else {}
    for field in dataclasses.fields(kind):
        hint = hints[field.name]
        if dataclasses.is_dataclass(hint):
            shared = [one for one in SHARED.values() if issubclass(hint, one)]  # type: ignore[arg-type]
            yield from rows(hint, f"{prefix}{field.name}.", skip=shared[-1] if shared else None)
        elif listed.get(field.name) is not field:
            bounds = field.metadata["bounds"].items()
            allowed = [
                values_cell(hint, field.metadata["plugin_or"]),
                *(f"{name.replace('_', ' ')} {at}" for name, at in bounds),
            ]
            cells = (f"`{prefix}{field.name}`", default_cell(field), ", ".join(allowed))
            yield f"| {' | '.join(cells)} | {field.metadata['doc']} |"


def values_cell(hint: Any, built_in: tuple[str, ...] | None) -> str:
    if built_in is None:
        return describe(hint)
    choices = describe_choices(built_in).replace("MODULE:NAME", "[MODULE:NAME](extending.md)")
    return choices if hint is str else f"a list in brackets, each item {choices}"


def default_cell(field: dataclasses.Field[Any]) -> str:
    value = {} if field.default is dataclasses.MISSING else field.default
    text = f"[{', '.join(map(spelt, value))}]" if isinstance(value, tuple) else spelt(value)
    return f"`{text}`"


def reference() -> str:
    tables = {
        title: rows(kind, "", skip=TrainSettings if kind is LmTrainSettings else None)
        for title, kind in SHARED.items()
    }
    tables |= {f"`{branch}`": rows(settings_class(branch), "") for branch in BRANCHES}
    tables["`runtime`"] = rows(Runtime, "")
    head = "| key | default | values | meaning |\n|---|---|---|---|"
    parts = ["\n".join([f"## {title}\n\n{head}", *lines]) for title, lines in tables.items()]
    return "\n\n".join([INTRODUCTION.strip(), *parts]) + "\n"


def matching_keys(word: str) -> str:
    """Those whose full name or meaning holds `word`."""
    entries = [
        f"{key} (default: {default_cell(field).strip('`')})\n    {field.metadata['doc']}\n"
        for key, field in all_keys(BRANCHES).items()
        if field.metadata and word.lower() in f"{key} {field.metadata['doc']}".lower()
    ]
    if not entries:
        raise KilnlineError(f"no key mentions {word!r}. `kilnline params` lists them all.")
    return "".join(entries)
