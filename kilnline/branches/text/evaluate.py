"""Bits per byte on the whole validation split, beside the baselines, and any tests of choice."""

import hashlib
import itertools
import math
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from kilnline.branches.text.baselines import unigram_losses, xz_bits
from kilnline.branches.text.choices import (
    accuracy_table,
    against_chance,
    group_tables,
    score_questions,
)
from kilnline.branches.text.data.corpus import (
    CORPUS,
    Conversation,
    by_source,
    corpus_files,
    documents_in,
    scored_text,
)
from kilnline.branches.text.data.unseen import unseen_in
from kilnline.branches.text.likelihood import altered_texts, usual_context
from kilnline.branches.text.ngram import ngram_losses
from kilnline.branches.text.questions import read_questions
from kilnline.branches.text.sampling import Sampling, generate, reply
from kilnline.branches.text.settings import CHOICE_KEYS, EvaluateSettings
from kilnline.branches.text.tokenize import as_written
from kilnline.core.formats import MANIFEST_FILE
from kilnline.core.processes import keep_freed_memory
from kilnline.core.progress import Progress
from kilnline.engine.history import TRAINING, TRAINING_FILE
from kilnline.lm.locate import find_model
from kilnline.lm.mixture import Schedule
from kilnline.lm.models import load_with_tokenizer
from kilnline.lm.objective import token_losses
from kilnline.lm.pretrained import starting_model
from kilnline.lm.training import COMMIT
from kilnline.scoring.bootstrap import interval, resampled_means
from kilnline.scoring.evaluation import Cell, Chart, Evaluation, Headline, Item, Sample, Table
from kilnline.scoring.finite import perplexity, require_finite_scores
from kilnline.scoring.lineage import Lineage, read_lineage
from kilnline.scoring.metrics import with_extra_metrics
from kilnline.tokens.bpe import FOREIGN, as_transformers, options_of
from kilnline.tokens.packed import TARGET, TokenFile, document_starts
from kilnline.tokens.turns import ASSISTANT, Turn, turn_text

MODEL, BEFORE, NGRAM = "model", "starting model", "4-gram"
_METRIC_KEYS = {BEFORE: "starting_model", NGRAM: "ngram"}
_PROMPT_WORDS = 4
_FIRST_TURN = re.compile("(system|user|assistant|tool): ")


@dataclass(frozen=True)
class _HeldOut:
    """The validation documents that no earlier run trained on. Arrays have an entry for each."""

    documents: list[str]
    sources: np.ndarray  # empty names, unless this is a mixture
    sizes: np.ndarray  # in bytes
    targets: np.ndarray  # how many of its tokens are scored
    headed: list[str]  # the sources that the headline is the mean of
    dropped: int  # the other validation documents

    def mean(self, totals: np.ndarray, amounts: np.ndarray, sources: list[str]) -> float:
        """Each source counts equally, so that the weights of a mixture do not move the goal."""
        chosen = [self.sources == name for name in sources]
        return float(np.mean([totals[own].sum() / amounts[own].sum() for own in chosen]))

    def scores(self, bits: np.ndarray, sources: list[str]) -> dict[str, Any]:
        loss = self.mean(bits, self.targets, sources) * math.log(2)
        bits_per_byte = self.mean(bits, self.sizes, sources)
        return {"bits_per_byte": bits_per_byte, "loss": loss, "perplexity": perplexity(loss)}

    def interval(self, bits: np.ndarray, sources: list[str]) -> tuple[float, float]:
        chosen = enumerate(self.sources == name for name in sources)
        values = bits / self.sizes
        means = [resampled_means(values[own], self.sizes[own], seed) for seed, own in chosen]
        return interval(np.mean(means, axis=0))


def evaluate(
    data: Path, settings: EvaluateSettings, device: Any, *, shown: bool
) -> tuple[Evaluation, dict[str, Any]]:
    """`data` is data/text."""
    questions = {
        (key, location): read_questions(location, pairs=key == "minimal_pairs", settings=settings)
        for key in CHOICE_KEYS
        for location in settings.locations(key)
    }
    train, val = (TokenFile(data / "tokens", split) for split in ("train", "val"))
    training = TRAINING.read(data / "model" / TRAINING_FILE)
    model, tokenizer = load_with_tokenizer(data / "model", data / "tokenizer")
    models = {MODEL: model} | _before(training["params"]["model"], tokenizer, val.block_size)
    keep_freed_memory()
    owners = np.cumsum(document_starts(val.flags)[1:])  # the document of each label
    targets = np.bincount(owners, val.flags[1:] & TARGET > 0)
    lineage = read_lineage(data / "tokenizer", training["params"]["model"].get("checkpoint"))
    held = _held_out(data / "dataset", train, targets, lineage, tokenizer)
    losses = {name: _losses(one.to(device), val, name, shown) for name, one in models.items()}
    losses[NGRAM], counted = ngram_losses(train, val, settings.ngram_tokens)
    losses["unigram"] = unigram_losses(train, val)
    bits = {name: np.bincount(owners, one) / math.log(2) for name, one in losses.items()}
    scores = {name: held.scores(one, held.headed) for name, one in bits.items()}
    require_finite_scores(scores)  # before sampling, which such a model cannot do
    scores["xz"] = {"bits_per_byte": _xz(data / "dataset", held)}
    low, high = held.interval(bits[MODEL], held.headed)
    own = scores[MODEL]["bits_per_byte"]
    metrics: dict[str, Any] = {"bits_per_byte": own, "bits_per_byte_low": low}
    metrics |= {"bits_per_byte_high": high, **scores[MODEL]}
    metrics |= {_METRIC_KEYS.get(name, name): one for name, one in scores.items() if name != MODEL}
    metrics["ngram"] = scores[NGRAM] | {"tokens": counted}
    metrics |= lineage.metrics(held.dropped)
    part = "all" if counted == train.targets else f"{counted:,} tokens"
    baselines = {NGRAM: f"a 4-gram model of {part} of the training text"}
    sentences = [
        _verdict(held, bits, scores, baselines | {"unigram": "a unigram model", "xz": "xz"}),
        *_on_checkpoint(held, bits, scores, tokenizer),
        *_on_repeats(data / "dataset"),
        *lineage.sentences(held.dropped, len(held.documents) + held.dropped, "documents"),
    ]
    keys = ("bits_per_byte", "loss", "perplexity")
    rows: list[list[Cell]] = [[name, *map(one.get, keys)] for name, one in scores.items()]
    tables = [Table("Held-out text", ["method", "bits per byte", "loss", "perplexity"], rows)]
    if train.sources:
        metrics["sources"], table = _mixture(held, bits, train, training)
        tables.append(table)
    for (key, location), asked in questions.items():
        found = {
            name: score_questions(one, tokenizer, asked, usual_context(one), shown=shown)
            for name, one in models.items()
        }
        before = {"starting_model": found[BEFORE]} if BEFORE in found else {}
        metrics.setdefault(key, {})[location] = found[MODEL] | before
        title = f"{key.replace('_', ' ').capitalize()}: {location}"
        tables += [accuracy_table(title, found), *group_tables(title, found)]
        sentences.append(against_chance(location, found[MODEL]))
    costs = {"bits": [one["bits_per_byte"] for one in scores.values()]}
    evaluation = Evaluation(
        headline=Headline("bits per byte", own, lower_is_better=True),
        verdict=" ".join(sentences),
        tables=tables,
        charts=[Chart("Cost of held-out text", "method", "bits per byte", [*scores], costs)],
        item_metric="bits per byte",
        items=_items(held, bits[MODEL]),
        samples=_samples(model, tokenizer, held, settings),
    )
    return with_extra_metrics(
        evaluation,
        metrics,
        settings.metrics,
        model=lambda: model,
        tokenizer=lambda: as_transformers(tokenizer),
        documents=lambda: list(held.documents),
    )


def _before(params: Mapping[str, Any], tokenizer: Tokenizer, block_size: int) -> dict[str, Any]:
    """The model that training started from, at the commit that it had then."""
    if not (name := params.get("checkpoint")):
        return {}
    name = f"{name.partition('@')[0]}@{params[COMMIT]}" if COMMIT in params else name
    folder = find_model(name, "text", "text.model.checkpoint").folder
    return {BEFORE: starting_model(folder, tokenizer, block_size, "text")}


def _held_out(
    corpus: Path, train: TokenFile, targets: np.ndarray, lineage: Lineage, tokenizer: Tokenizer
) -> _HeldOut:
    files = corpus_files(corpus, "val")
    by_file = [list(file.read(unseen_in(file, lineage))) for file in files]
    documents = [as_written(tokenizer, document) for own in by_file for document in own]
    dropped = sum(file.documents for file in files) - len(documents)
    names = list(by_source(files))
    sources = np.repeat([file.source for file in files], [len(own) for own in by_file])
    # The end token stands for the line break that ends a document.
    sizes = np.array([len(scored_text(one).encode()) + 1 for one in documents])
    given = [name for name in names if name not in train.sources]  # for the whole mixture
    return _HeldOut(documents, sources, sizes, targets, given or names, dropped)


def _losses(model: Any, val: TokenFile, label: str, shown: bool) -> np.ndarray:
    parts, started = [], time.monotonic()
    with Progress(f"evaluate the {label}", val.rows, "row", shown=shown) as progress:
        for part, _ in token_losses(model, val):
            parts.append(part)
            speed = len(parts) * len(parts[0]) / (time.monotonic() - started)
            progress.advance(len(part) // val.block_size, f"{speed:,.0f} tokens/s")
    return np.concatenate(parts)


def _xz(corpus: Path, held: _HeldOut) -> float:
    """Each source is compressed after training text of its own, if it has any."""
    files, costs = corpus_files(corpus, "train"), []
    for name in held.headed:
        own = held.sources == name
        texts = (
            documents_in(by_source(files).get(name, files)),
            itertools.compress(held.documents, own),
        )
        costs.append(xz_bits(*(map(scored_text, one) for one in texts)) / held.sizes[own].sum())
    return float(np.mean(costs))


def _verdict(
    held: _HeldOut,
    bits: Mapping[str, np.ndarray],
    scores: Mapping[str, Any],
    baselines: Mapping[str, str],
) -> str:
    """`baselines` describes each one."""
    best = min(baselines, key=lambda name: scores[name]["bits_per_byte"])
    own, theirs = (scores[name]["bits_per_byte"] for name in (MODEL, best))
    low, high = held.interval(bits[MODEL], held.headed)
    least, most = low - theirs, high - theirs  # xz has no cost for each document to pair with
    if best in bits:
        least, most = held.interval(bits[MODEL] - bits[best], held.headed)
    outcome = "better" if own < theirs else "worse"
    if theirs > 0:  # xz may add nothing at all for a little text that it has seen
        outcome = f"{abs(own / theirs - 1):.1%} {outcome}"
    doubt = ", though that could be chance" * (least <= 0 <= most or low == high)
    bounds = f"95% interval {low:.3f} to {high:.3f}" if low < high else "too little for an interval"
    is_chat = all(isinstance(one, Conversation) for one in held.documents)
    text = held.headed[0] or ("held-out responses" if is_chat else "held-out text")
    if len(held.headed) > 1:
        text = f"held-out text, as a mean over {len(held.headed)} sources"
    return (
        f"The model needs {own:.3f} bits a byte of {text} ({bounds}). "
        f"That is {outcome} than the best baseline, {baselines[best]} ({theirs:.3f}){doubt}."
    )


def _on_checkpoint(
    held: _HeldOut, bits: Mapping[str, np.ndarray], scores: Mapping[str, Any], tokenizer: Tokenizer
) -> list[str]:
    """What there is to say of a model that started from a checkpoint."""
    sentences = []
    if BEFORE in bits:
        low, high = held.interval(bits[MODEL] - bits[BEFORE], held.headed)
        outcome = "helped" if high < 0 else "did harm"
        if low <= 0 <= high or low == high:  # one document shows no spread
            outcome = "made no clear difference"
        sentences.append(
            f"The starting model needs {scores[BEFORE]['bits_per_byte']:.3f}, so training "
            f"{outcome} (a change of {low:+.3f} to {high:+.3f})."
        )
    if options_of(tokenizer).get(FOREIGN) and (count := altered_texts(tokenizer, held.documents)):
        sentences.append(
            f"Its tokenizer does not give {count:,} of {len(held.documents):,} documents back "
            "exactly, which flatters every score but that of xz."
        )
    return sentences


def _on_repeats(corpus: Path) -> list[str]:
    count = CORPUS.read(corpus / MANIFEST_FILE).get("repetitive_documents")
    sentence = (
        f"The source repeats itself so much that {count} held-out documents repeat its training "
        "text, so these scores say nothing of new text. Name some in text.data.validation."
    )
    return [sentence] if count else []


def _mixture(
    held: _HeldOut, bits: Mapping[str, np.ndarray], train: TokenFile, training: Mapping[str, Any]
) -> tuple[dict[str, Any], Table]:
    """What training drew from each source, and how the model does on it."""
    weights = training["params"]["mixture"]
    drawn = Schedule([*weights.values()]).counts(training["tokens"] // train.block_size)
    epochs = {
        name: rows / train.sources[name].rows for name, rows in zip(weights, drawn, strict=True)
    }
    tokens = {name: round(epochs[name] * train.sources[name].tokens) for name in weights}
    baselines = [name for name in bits if name != MODEL]
    metrics, rows = {}, []
    for name, weight in weights.items():
        low, high = held.interval(bits[MODEL], [name])
        own, *others = (held.mean(one, held.sizes, [name]) for one in bits.values())
        used = {"weight": weight, "tokens": tokens[name]}
        used |= {"token_share": tokens[name] / sum(tokens.values()), "epochs": epochs[name]}
        metrics[name] = used | {
            "bits_per_byte": own,
            "bits_per_byte_low": low,
            "bits_per_byte_high": high,
        }
        rows.append([name, *used.values(), own, f"{low:.3f} to {high:.3f}", *others])
    columns = [
        "source",
        "weight",
        "tokens",
        "token share",
        "epochs",
        "bits per byte",
        "95% interval",
    ]
    return metrics, Table("Sources", [*columns, *baselines], rows)


def _items(held: _HeldOut, bits: np.ndarray) -> list[Item]:
    found = zip(held.documents, held.sources.tolist(), bits, held.sizes.tolist(), strict=True)
    return [
        Item(_identity(text), source or "documents", cost / size, size)
        for text, source, cost, size in found
        if source in held.headed
    ]


def _identity(document: str) -> str:
    """A conversation that is read as plain text is another example, since all of it is scored."""
    is_transcript = not isinstance(document, Conversation) and _FIRST_TURN.match(document)
    text = f"as text\0{document}" if is_transcript else document
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _samples(
    model: Any, tokenizer: Tokenizer, held: _HeldOut, settings: EvaluateSettings
) -> list[Sample]:
    """From each source in turn."""
    ranks = np.concatenate([np.arange(len([*own])) for _, own in itertools.groupby(held.sources)])
    samples = []
    for seed, at in enumerate(ranks.argsort(kind="stable")[: settings.samples]):
        document, sampling = held.documents[at], Sampling(settings.sample_tokens, seed=seed)
        if isinstance(document, Conversation):
            *asked, expected = document.turns
            written = "".join(reply(model, tokenizer, asked, sampling, document.variables))
            text = str(Conversation([*asked, Turn(ASSISTANT, written)]))
            text += f"\n\nThe held-out response: {turn_text(expected)}"
            samples.append(Sample("A held-out conversation", text))
        else:
            prompt = " ".join(document[:200].split(" ")[:_PROMPT_WORDS])
            written = "".join(generate(model, tokenizer, prompt, sampling))
            samples.append(Sample(f"Prompt: {prompt.strip()}", prompt + written))
    return samples
