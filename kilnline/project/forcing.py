"""Whether the user has asked for finished training to be done again."""

import hashlib
import json
import os

from kilnline.config.runtime import RUN_VARIABLE
from kilnline.config.schema import value_at
from kilnline.core.yaml_files import read_yaml
from kilnline.project.cache import cache_folder, cached_files
from kilnline.project.checkpoint_notes import Notes
from kilnline.project.fingerprint import Fingerprint
from kilnline.project.inputs import Declared

FORCE_VARIABLE = "KILNLINE_FORCE"  # how a named run tells its stages of --force


def request_digest(inputs: Fingerprint, declared: Declared) -> str:
    """Of all that DVC compares. Unlike a fingerprint, that includes how the params are written."""
    written = {key: value_at(read_yaml(declared.root / file), key) for file, key in declared.params}
    text = inputs.text() + json.dumps(written, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def is_forced(notes: Notes, inputs: Fingerprint, declared: Declared) -> bool:
    """DVC does not tell a stage of `-f`, but nothing else makes it run one that it has cached.

    If the model never reached the cache, as after a kill or a full disk, the stage is run to
    recover it, and the last checkpoint must be used.
    """
    if RUN_VARIABLE in os.environ:
        return bool(os.environ.get(FORCE_VARIABLE))
    files = notes.results.get(request_digest(inputs, declared))
    if "DVC_STAGE" not in os.environ or not files:
        return False
    cache = cache_folder(declared.root)
    return all(cached_files(cache, {"path": "", "md5": md5}) for md5 in files)
