"""What every export holds beside its weights: provenance, scores and a model card."""

import hashlib
import json
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kilnline.config.schema import dotted, spelt
from kilnline.core.errors import RESTORE, KilnlineError
from kilnline.core.files import content_hash, list_files, read_json, write_text
from kilnline.core.formats import EXPORT_FILE, MANIFEST_FILE, Format
from kilnline.core.hashes import output_hash
from kilnline.core.packages import describe_versions, versions
from kilnline.engine.history import TRAINING, TRAINING_FILE
from kilnline.export.card import front_matter, without_local_paths
from kilnline.scoring.evaluation import EVALUATION_FILE, Table, read_evaluation
from kilnline.scoring.tables import escape_markdown, markdown_table

EXPORT = Format("kilnline-export", 1)


def copy_files(source: Path, folder: Path) -> None:
    """Copy the files directly in `source`, without the read-only bits of DVC's cache."""
    for file in list_files(source):
        if file.parent == source:
            shutil.copyfile(file, folder / file.name)


def describe_export(
    folder: Path, branch: str, data: Path, *, about: str, usage: str, task: str | None = None
) -> None:
    """Add the manifest, scores and card. `data` is data/BRANCH; `usage` is Python to run in it.

    `task` is the Hub's pipeline tag, for a model that is no language model.
    """
    dataset = read_json(data / "dataset" / MANIFEST_FILE)
    training = TRAINING.read(data / "model" / TRAINING_FILE)
    weight_files = sorted(folder.glob("*.safetensors"))
    manifest: dict[str, Any] = {
        "branch": branch,
        "versions": versions(),
        "dataset": {key: dataset[key] for key in ("source", "description", "counts")},
        "params": {"data": dataset["params"], **training["params"]},
        "hashes": {name: output_hash(data / name) for name in ("dataset", "tokenizer", "tokens")},
        "tokenizer_sha256": _tokenizer_hash(folder),
        "weights_sha256": {file.name: content_hash(file) for file in weight_files},
    }
    EXPORT.write(folder / EXPORT_FILE, manifest)
    shutil.copyfile(data / "evaluation" / EVALUATION_FILE, folder / EVALUATION_FILE)
    evaluation = read_evaluation(folder)
    params = _pairs_table("key", "value", flattened(manifest["params"]))
    hashes = _pairs_table("stage output", "SHA-256", manifest["hashes"])
    opening = [
        f"# kilnline {branch} model",
        about,
        f"It has {training['weights']:,} weights and trained for {training['steps']:,} steps.",
        f"It was trained with {describe_versions(training.get('versions', {})) or 'release 0.1'}.",
        f"It was exported with {describe_versions(manifest['versions'])}.",
        "## Scores",
        escape_markdown(evaluation.verdict),
        markdown_table(evaluation.tables[0]),
    ]
    closing = [
        "## Data",
        escape_markdown(dataset["description"]),
        markdown_table(hashes),
        "## Params",
        markdown_table(params),
    ]
    card = [
        front_matter(folder, manifest, evaluation.headline, task),
        without_local_paths("\n\n".join(opening), manifest),
        f"## Usage\n\nRun this in the model's folder.\n\n```python\n{usage.strip()}\n```",
        without_local_paths("\n\n".join(closing), manifest),
    ]
    write_text(folder / "README.md", "\n\n".join(card) + "\n")


def _pairs_table(left: str, right: str, pairs: Mapping[str, str]) -> Table:
    return Table("", [left, right], [[key, value] for key, value in pairs.items()])


def read_export(folder: Path, *branches: str) -> dict[str, Any]:
    """Return the manifest of an export of one of these branches, after checking its files."""
    if not (folder / EXPORT_FILE).is_file():
        raise KilnlineError(
            f"{folder} is no export: it has no {EXPORT_FILE}. Give a folder such as "
            f"data/{branches[0]}/export, which `dvc repro` writes."
        )
    manifest = EXPORT.read(folder / EXPORT_FILE)
    if manifest["branch"] not in branches:
        raise KilnlineError(
            f"{folder} holds a {manifest['branch']} model. Give one from the {branches[0]} branch."
        )
    expected = manifest["tokenizer_sha256"]
    if expected is not None and _tokenizer_hash(folder) != expected:
        raise KilnlineError(
            f"{folder}: tokenizer.json is not the one that this model was trained with. "
            "Put the exported one back."
        )
    # Only a warning, since weights that were tuned elsewhere may rightly be put here.
    exported = manifest.get("weights_sha256", {})
    for file in folder.glob("*.safetensors"):
        if file.name in exported and content_hash(file) != exported[file.name]:
            print(
                f"warning: {file} was changed or damaged after export. {RESTORE}", file=sys.stderr
            )
    return manifest


def _tokenizer_hash(folder: Path) -> str | None:
    """Hash only the vocabulary and merges, so that saving the file again changes nothing."""
    if not (folder / "tokenizer.json").exists():
        return None
    model = read_json(folder / "tokenizer.json").get("model", {})
    tokens = json.dumps([model.get("vocab"), model.get("merges")], sort_keys=True)
    return hashlib.sha256(tokens.encode()).hexdigest()


def flattened(values: Mapping[str, Any]) -> dict[str, str]:
    """Nested params as dotted keys and the text that params.yaml would hold."""
    return {key: spelt(value) for key, value in dotted(values).items()}
