"""Whether a user's codec is still the code that an export was made with."""

import hashlib
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kilnline.branches.physics.data.settings import CODEC_FILE
from kilnline.core.code import is_ours, loaded_modules
from kilnline.core.errors import Wording
from kilnline.core.files import read_json, write_json

CODEC_KEY = "physics.tokenizer.codec"


def record_code(export: Path) -> None:
    """Add a hash of the codec's code to the export's codec file.

    The tokenizer's copy has none, or an edit to the codec's rollout would retrain the model.
    """
    stored = read_json(export / CODEC_FILE)
    write_json(export / CODEC_FILE, stored | {"code": _code_hash(stored["name"])})


def warn_if_changed(stored: Mapping[str, Any], folder: Path) -> None:
    if "code" in stored and stored["code"] != _code_hash(stored["name"]):
        print(f"warning: {stored['name']} has changed since {folder} was made", file=sys.stderr)


def needed_by(folder: Path) -> Wording:
    """Return the start of the error for a folder whose codec cannot be imported."""
    return f"{folder} needs the codec of the project that trained it"


def _code_hash(name: str) -> str:
    modules = loaded_modules(Path.cwd(), [name.partition(":")[0]]).values()
    own = [module.hash for module in modules if not is_ours(module.name)]
    return hashlib.sha256("".join(own).encode()).hexdigest()[:16]
