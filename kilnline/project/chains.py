"""Keeps dvc.yaml in step with branches that have names of their own, or start from each other.

Every stage is `foreach: ${branches}`, and DVC cannot look up anything by a branch's name. So in
such a project the link stage lists the branches itself, each with its kind and what it waits for:

    foreach:
      base: {kind: text, after: presets/text.yaml}
      tuned: {kind: text, after: data/base/export}

Other projects keep their dvc.yaml as it is.
"""

from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.representer import RoundTripRepresenter, SafeRepresenter

from kilnline.config.schema import value_at
from kilnline.core.files import atomic_file
from kilnline.core.user_stages import PIPELINE_FILE, chained_branches
from kilnline.core.yaml_files import read_yaml
from kilnline.project.branch import SECTIONS
from kilnline.project.layout import Layout
from kilnline.project.params import Params

_AFTER = "${item.after}"
# How the link stage's templates change when it lists the branches itself.
_CHAINED_TEMPLATES = [("presets/${item}.yaml", "presets/${item.kind}.yaml"), ("${item}", "${key}")]


class _Representer(RoundTripRepresenter):
    """Writes `null`, where ruamel would leave the value empty."""


_Representer.add_representer(type(None), SafeRepresenter.represent_none)


def is_in_step(root: Path, params: Params) -> bool:
    return not _link_is_outdated(root, params) and not _incomplete_blocks(params)


def follow_branches(root: Path, params: Params) -> list[str]:
    """Bring dvc.yaml and params.yaml into the shape that DVC needs, and say what was changed."""
    notes = []
    if _link_is_outdated(root, params):
        _rewrite_link(root / PIPELINE_FILE, _link_items(params))
        notes.append(f"dvc.yaml now follows the branches {', '.join(params.branches)}.")
    incomplete = _incomplete_blocks(params)
    if incomplete:
        _add_sections(root / "params.yaml", incomplete)
        notes.append(f"params.yaml now has every section of {', '.join(incomplete)}, for DVC.")
    return notes


def _link_is_outdated(root: Path, params: Params) -> bool:
    items = _link_items(params)
    if not items and _AFTER.encode() not in (root / PIPELINE_FILE).read_bytes():
        return False  # which spares most projects from parsing the file in every run
    has_link = value_at(read_yaml(root / PIPELINE_FILE), "stages.link.do") is not None
    return has_link and items != chained_branches(root)


def _incomplete_blocks(params: Params) -> list[str]:
    return [name for name in params.branches if set(SECTIONS) - set(params.raw[name])]


def _link_items(params: Params) -> dict[str, dict[str, str]]:
    """Return nothing if `${branches}` says it all."""
    branches = params.branches.values()
    if all(branch.name == branch.kind.name and not branch.after for branch in branches):
        return {}
    items = {}
    for branch in branches:
        # Each item needs a dependency, so a branch that waits for nothing names its presets.
        after = f"presets/{branch.kind.name}.yaml"
        if branch.after:
            after = Layout(Path(), branch.after).export.as_posix()
        items[branch.name] = {"kind": branch.kind.name, "after": after}
    return items


def _rewrite_link(file: Path, items: dict[str, dict[str, str]]) -> None:
    pipeline = _editor().load(file.read_text("utf-8-sig"))
    link = pipeline["stages"]["link"]
    stage = link["do"]
    deps = [dep for dep in stage.pop("deps", []) if dep != _AFTER]
    if items:
        deps.append(_AFTER)
    if deps:
        stage.insert(list(stage).index("cmd") + 1, "deps", deps)
    for plain, chained in _CHAINED_TEMPLATES:
        if items:
            _replace_text(stage, plain, chained)
        else:
            _replace_text(stage, chained, plain)
    link["foreach"] = items or "${branches}"
    _save(file, pipeline)


def _add_sections(file: Path, branches: list[str]) -> None:
    """DVC refuses a stage whose params are missing. These values leave all to the preset."""
    content = _editor().load(file.read_text("utf-8-sig"))
    for name in branches:
        block = content[name]
        block.fa.set_block_style()
        for section in SECTIONS:
            if section not in block:
                # Before the user's last key, which the blank line and comments below belong to.
                block.insert(len(block) - 1, section, "auto" if section == "source" else {})
    _save(file, content)


def _replace_text(value: Any, old: str, new: str) -> Any:
    """Replace text in all keys and values. Containers change in place, to keep their comments."""
    if isinstance(value, str):
        return value.replace(old, new) if old in value else value
    if isinstance(value, list):
        for at, item in enumerate(value):
            value[at] = _replace_text(item, old, new)
    if isinstance(value, dict):
        for key in list(value):
            value[key] = _replace_text(value[key], old, new)
            if old in str(key):
                value[key.replace(old, new)] = value.pop(key)
    return value


def _editor() -> YAML:
    """Return a reader and writer that keeps comments, quotes and our way of indenting."""
    editor = YAML()
    editor.preserve_quotes = True
    editor.width = 1000
    editor.indent(mapping=2, sequence=4, offset=2)
    editor.Representer = _Representer
    return editor


def _save(file: Path, content: Any) -> None:
    with atomic_file(file) as scratch:
        _editor().dump(content, scratch)
