"""Clears the damage that DVC stops at, or overlooks."""

import json
import sys
from pathlib import Path

from kilnline.core.errors import KilnlineError
from kilnline.core.locations import STATE
from kilnline.core.yaml_files import read_yaml
from kilnline.project.cache import cache_folder, locked_outputs, repair_objects
from kilnline.runs.repository import open_repository


def repair_records(root: Path) -> None:
    """Clear dvc.lock and DVC's list of busy paths, if they are damaged.

    DVC rewrites both in place, so a kill or a full disk can cut them short.
    """
    from dvc.schema import COMPILED_LOCKFILE_SCHEMA
    from voluptuous import Invalid

    with open_repository(root) as repo:
        busy_paths = Path(repo.tmp_dir, "rwlock")
        try:
            json.loads(busy_paths.read_bytes())
        except FileNotFoundError:
            pass
        except ValueError:
            busy_paths.unlink()
        lock = root / "dvc.lock"
        kept = STATE / "damaged.dvc.lock"
        try:
            if lock.exists():
                COMPILED_LOCKFILE_SCHEMA(read_yaml(lock))
        except (KilnlineError, Invalid):
            (root / STATE).mkdir(exist_ok=True)
            lock.replace(root / kept)
            print(f"dvc.lock was damaged; moved to {kept}. Results stay cached.", file=sys.stderr)


def repair(root: Path) -> None:
    """Repair DVC's records, and check every cached object that dvc.lock names."""
    repair_records(root)
    cache = cache_folder(root)
    with open_repository(root):
        for outputs in locked_outputs(root).values():
            repair_objects(root, cache, outputs)
