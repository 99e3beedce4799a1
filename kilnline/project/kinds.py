"""The list of the kinds of branch."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kilnline.project.branch import Kind

# Each module defines KIND, and presets/NAME.yaml holds its presets.
KINDS = {
    "physics": "kilnline.branches.physics.kind",
    "text": "kilnline.branches.text.kind",
    "mae": "kilnline.branches.mae.kind",
    "agent": "kilnline.branches.agent.kind",
}


def load_kind(name: str) -> "Kind[Any]":
    return importlib.import_module(KINDS[name]).KIND
