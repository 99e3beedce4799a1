"""From any source to a stored corpus with a training and a validation split.

The steps are `inputs` (which files), `corpora` (reading them in shards), `selection` and
`splitting` (which documents are held out), the user's `transform`, and the manifest here.
"""

import sys
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from kilnline.branches.text.data.corpus import CORPUS, ENDING, SPLITS, CorpusFile
from kilnline.branches.text.data.settings import DataSettings, WeightedSource
from kilnline.branches.text.sources import notes as noted
from kilnline.branches.text.sources.corpora import Corpus, read_corpus, read_shared_validation
from kilnline.branches.text.sources.reading import MOST_LISTED
from kilnline.branches.text.sources.splitting import Splits, split_corpus
from kilnline.branches.text.sources.transform import transformed
from kilnline.core.code import is_ours
from kilnline.core.errors import KilnlineError
from kilnline.core.formats import write_manifest
from kilnline.core.unread import print_notes, shortened
from kilnline.shards.cache import Shards, link_or_copy


def ingest(
    source: str | Sequence[WeightedSource], settings: DataSettings, shards: Shards, folder: Path
) -> dict[str, int]:
    """Return the number of documents in each split. A mixture's weights play no part here."""
    is_mixture = not isinstance(source, str)
    # Reading and splitting run none of the user's code, so an edit to it finds their shards done.
    own_code = {path: digest for path, digest in shards.code.items() if is_ours(path.split("/")[0])}
    own_shards = replace(shards, code=own_code)
    corpora = _read_corpora(source, settings, own_shards)
    prefixes = [f"{number}-" if is_mixture else "" for number in range(len(corpora))]
    all_splits = []
    for corpus, prefix in zip(corpora, prefixes, strict=True):
        others = [part for other in corpora if other is not corpus for part in other.parts]
        val_path = folder / f"{prefix}val{ENDING}"
        all_splits.append(split_corpus(corpus, others, own_shards, val_path))
    held_out = [splits.val for splits in all_splits]

    files: dict[str, list[dict[str, Any]]] = {split: [] for split in SPLITS}
    notes: dict[str, int] = {}
    for corpus, splits, prefix in zip(corpora, all_splits, prefixes, strict=True):
        if corpus.settings.transform:
            splits = splits._replace(train=transformed(splits.train, corpus, held_out, shards))
        label = f"{corpus.source}: " if is_mixture else ""
        _print_notes(corpus, label)
        notes |= {label + note: count for note, count in shortened(corpus.notes).items()}
        _require_both(corpus, splits)
        name = corpus.source if is_mixture else None
        files["train"] += [_entry(file, name) for file in _link_training(splits, folder, prefix)]
        files["val"].append(_entry(splits.val, name))

    counts = {split: sum(entry["documents"] for entry in files[split]) for split in SPLITS}
    write_manifest(
        folder,
        CORPUS,
        source=" + ".join(corpus.source for corpus in corpora if corpus.is_trained),
        description=" ".join(corpus.description for corpus in corpora),
        params=asdict(settings),
        counts={split: {"documents": count} for split, count in counts.items()},
        blank_documents_dropped=sum(corpus.notes[noted.BLANK] for corpus in corpora),
        conversations=sum(corpus.notes[noted.CONVERSATIONS] for corpus in corpora),
        repetitive_documents=sum(corpus.notes[noted.REPETITIVE] for corpus in corpora),
        notes=notes,
        skipped=[place for corpus in corpora for place, _ in corpus.skipped[:MOST_LISTED]],
        files=files,
    )
    return counts


def _read_corpora(
    source: str | Sequence[WeightedSource], settings: DataSettings, shards: Shards
) -> list[Corpus]:
    if isinstance(source, str):
        return [read_corpus(source, settings, shards)]
    corpora = [read_corpus(entry.path, entry.settings(settings), shards) for entry in source]
    if settings.validation:
        corpora.append(read_shared_validation(settings, shards))
    return corpora


def _link_training(splits: Splits, folder: Path, prefix: str) -> list[CorpusFile]:
    linked = []
    for number, (file, _) in enumerate(splits.train):
        path = folder / f"{prefix}train-{number:05d}{ENDING}"
        link_or_copy(file.path, path)
        linked.append(file._replace(path=path))
    return linked


def _entry(file: CorpusFile, source: str | None) -> dict[str, Any]:
    """Describe a file for the manifest. Only a mixture's name their `source`."""
    entry = {"name": file.path.name, "documents": file.documents, "bytes": file.size}
    if source:
        entry["source"] = source
    return entry


def _print_notes(corpus: Corpus, label: str) -> None:
    for place, problem in corpus.skipped[:MOST_LISTED]:
        print(f"skipped {place}: {problem}", file=sys.stderr)
    print_notes(corpus.notes, label)
    if corpus.is_trained and corpus.settings.options and not corpus.settings.transform:
        print(f"{label}text.data.options is not used, as there is no transform", file=sys.stderr)
    if corpus.notes[noted.SEPARATOR_AS_TEXT]:
        print(
            f"warning: if {noted.USUAL_SEPARATOR} ends a document, set text.data.separator to "
            f"{noted.USUAL_SEPARATOR}",
            file=sys.stderr,
        )


def _require_both(corpus: Corpus, splits: Splits) -> None:
    trained = sum(file.documents for file, _ in splits.train)
    has_training = trained > 0 or not corpus.is_trained
    if has_training and splits.val.documents:
        return
    if not trained and corpus.notes[noted.TRANSFORM_LEAKED]:
        fix = "text.data.transform put held-out text into training documents. Make it add none."
    elif not trained and corpus.notes[noted.TRANSFORM_DROPPED]:
        fix = "text.data.transform dropped every one. Make it return the text of those to keep."
    elif has_training and corpus.notes[noted.LEAKED]:
        fix = "All validation documents repeat training text. Give text that the source lacks."
    elif corpus.notes[noted.NULL] or corpus.notes[noted.BLANK]:
        fix = "Give more text, or set text.data.field to the one that holds it."
    elif trained and not corpus.has_validation:
        fix = "Give more text, or name another file in text.data.validation."
    else:
        fix = "Give more text."
    raise KilnlineError(
        f"text.source: {corpus.source} gave {trained} training and {splits.val.documents} "
        f"validation documents. {fix}"
    )
