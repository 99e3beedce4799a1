"""The objects in DVC's cache: finding an output's, and dealing with damaged ones.

DVC never rereads a read-only object, and takes a file that it checked out to have that object's
hash. So it would hand a damaged object to later stages as sound.
"""

import hashlib
import json
import shutil
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from kilnline.core.files import atomic_file
from kilnline.core.hashes import file_hashes
from kilnline.core.yaml_files import read_yaml
from kilnline.project.fingerprint import Fingerprint

Output = Mapping[str, Any]  # an entry of `outs` in dvc.lock


def cache_folder(root: Path) -> Path:
    from dvc.config import Config

    return Path(Config(str(root / ".dvc"))["cache"].get("dir") or root / ".dvc" / "cache")


def locked_stages(root: Path) -> dict[str, Any]:
    """The entries of dvc.lock, by stage."""
    lock = read_yaml(root / "dvc.lock") if (root / "dvc.lock").exists() else None
    return (lock or {}).get("stages", {})


def locked_outputs(root: Path) -> dict[str, list[Output]]:
    return {name: stage.get("outs", []) for name, stage in locked_stages(root).items()}


def cached_files(cache: Path, output: Output) -> dict[Path, Path] | None:
    """Project path -> cache object. None if any object is missing."""
    files = _listed(cache, output)
    return files if files is not None and all(map(Path.is_file, files.values())) else None


def repair_objects(
    root: Path, cache: Path, outputs: Iterable[Output], *, trust_unchanged: bool = False
) -> list[Path]:
    """Replace damaged objects from the workspace, or else remove them so that DVC makes them again.

    Returns the workspace files that were copies of damaged objects, and are removed too. With
    `trust_unchanged`, an object that was sound before is read only if its size or date has moved.
    """
    removed = []
    for output in outputs:
        if "md5" not in output:
            continue
        top = _stored(cache, output["md5"])
        if top.suffix == ".dir" and _md5(top) not in (None, _name(top)):
            print(f"the cached listing of {output['path']} was damaged; removed", file=sys.stderr)
            top.unlink(missing_ok=True)
        objects = _listed(cache, output) or {}
        present = [stored for stored in objects.values() if trust_unchanged and stored.exists()]
        known = dict(zip(present, file_hashes(present, "md5", linked=True), strict=True))
        for path, stored in objects.items():
            found = known.get(stored) or _md5(stored)
            if found in (None, _name(stored)):
                continue
            stored.unlink(missing_ok=True)
            is_replaced = _take_from(root / path, stored)
            outcome = "replaced" if is_replaced else "removed"
            print(f"the cached copy of {path} was damaged; {outcome}", file=sys.stderr)
            if _md5(root / path) == found:
                (root / path).unlink()
                removed.append(path)
    return removed


def recache(root: Path, cache: Path, output: Output) -> None:
    """Cache again what `repair_objects` removed, once the workspace has the same bytes."""
    for path, stored in (_listed(cache, output) or {}).items():
        if not stored.exists():
            _take_from(root / path, stored)


def _take_from(file: Path, stored: Path) -> bool:
    """Copy a workspace file into the cache if it has the object's hash, and say whether it did."""
    if _md5(file) != _name(stored):
        return False
    with atomic_file(stored) as scratch:
        shutil.copyfile(file, scratch)
    return True


def _listed(cache: Path, output: Output) -> dict[Path, Path] | None:
    """Map each file of an output to its object. None if a folder's listing is lost or damaged."""
    path = Path(output["path"])
    top = _stored(cache, output["md5"])
    if top.suffix != ".dir":
        return {path: top}
    if _md5(top) != _name(top):
        return None
    entries = json.loads(top.read_bytes())
    return {path / entry["relpath"]: _stored(cache, entry["md5"]) for entry in entries}


def _stored(cache: Path, md5: str) -> Path:
    return cache / "files" / "md5" / md5[:2] / md5[2:]


def _name(stored: Path) -> str:
    """Return the hash that an object's path claims for it."""
    return stored.parent.name + stored.stem


def _md5(file: Path) -> str | None:
    try:
        with file.open("rb") as stream:
            digest = hashlib.file_digest(stream, lambda: hashlib.md5(usedforsecurity=False))
    except FileNotFoundError:
        return None
    return digest.hexdigest()


def made_with(locked: Any, fingerprint: Fingerprint) -> bool:
    """Whether the stage with this entry of dvc.lock last ran on this fingerprint."""
    digest = hashlib.md5(fingerprint.text().encode(), usedforsecurity=False).hexdigest()
    return any(dep.get("md5") == digest for dep in locked.get("deps", []))
