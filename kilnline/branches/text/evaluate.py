"""Bits per byte on the whole validation split, beside the baselines, and any tests of choice."""

import hashlib
import itertools
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from kilnline.branches.text import verdict
from kilnline.branches.text.baselines import unigram_losses, xz_bits
from kilnline.branches.text.choices import (
    accuracy_table,
    against_chance,
    group_tables,
    score_questions,
)
from kilnline.branches.text.data.corpus import (
    Conversation,
    by_source,
    corpus_files,
    documents_in,
    scored_text,
)
from kilnline.branches.text.held_out import HeldOut, read_held_out
from kilnline.branches.text.likelihood import usual_context
from kilnline.branches.text.ngram import ngram_losses
from kilnline.branches.text.questions import Question, read_questions
from kilnline.branches.text.sampling import Sampling, generate, reply
from kilnline.branches.text.settings import CHOICE_KEYS, EvaluateSettings
from kilnline.core.processes import keep_freed_memory
from kilnline.core.progress import Progress
from kilnline.engine.history import TRAINING, TRAINING_FILE
from kilnline.lm.locate import find_model
from kilnline.lm.mixture import Schedule
from kilnline.lm.models import load_with_tokenizer
from kilnline.lm.objective import token_losses
from kilnline.lm.pretrained import starting_model
from kilnline.lm.training import COMMIT
from kilnline.scoring.evaluation import Cell, Chart, Evaluation, Item, Sample, Table
from kilnline.scoring.finite import require_finite_scores
from kilnline.scoring.lineage import read_lineage
from kilnline.scoring.metrics import with_extra_metrics
from kilnline.tokens.bpe import as_transformers
from kilnline.tokens.packed import TokenFile
from kilnline.tokens.turns import ASSISTANT, Turn, turn_text

# The methods that are scored, as tables name them.
MODEL = "model"
BEFORE = "starting model"
NGRAM = "4-gram"
UNIGRAM = "unigram"
XZ = "xz"
_METRIC_KEYS = {BEFORE: "starting_model", NGRAM: "ngram", UNIGRAM: "unigram", XZ: "xz"}
_PROMPT_WORDS = 4
_PROMPT_CHARACTERS = 200  # at most, for text without spaces
_FIRST_TURN = re.compile("(system|user|assistant|tool): ")

Bits = Mapping[str, np.ndarray]  # by method, what each held-out document costs
Scores = Mapping[str, dict[str, Any]]  # by method


def evaluate(
    data: Path, settings: EvaluateSettings, device: Any, *, shown: bool
) -> tuple[Evaluation, dict[str, Any]]:
    """Return the evaluation and the content of metrics.json. `data` is the branch's folder."""
    questions = {  # first, so that a bad file stops the stage at once
        (key, location): read_questions(location, pairs=key == "minimal_pairs", settings=settings)
        for key in CHOICE_KEYS
        for location in settings.locations(key)
    }
    corpus = data / "dataset"
    train = TokenFile(data / "tokens", "train")
    val = TokenFile(data / "tokens", "val")
    training = TRAINING.read(data / "model" / TRAINING_FILE)
    model_params = training["params"]["model"]
    model, tokenizer = load_with_tokenizer(data / "model", data / "tokenizer")
    models = {MODEL: model}
    if model_params.get("checkpoint"):
        models[BEFORE] = _starting_model(model_params, tokenizer, val.block_size)
    keep_freed_memory()
    lineage = read_lineage(data / "tokenizer", model_params.get("checkpoint"))
    held = read_held_out(corpus, train, val, lineage, tokenizer)

    bits = {}
    for name, network in models.items():
        network.to(device)
        bits[name] = held.bits_of(_losses(network, val, name, shown))
    losses, ngram_tokens = ngram_losses(train, val, settings.ngram_tokens)
    bits[NGRAM] = held.bits_of(losses)
    bits[UNIGRAM] = held.bits_of(unigram_losses(train, val))
    scores = {name: held.scores(costs) for name, costs in bits.items()}
    require_finite_scores(scores)  # before sampling, which such a model cannot do
    scores[XZ] = {"bits_per_byte": _xz_bits_per_byte(corpus, held)}

    metrics = _metrics(held, bits, scores, ngram_tokens) | lineage.metrics(held.dropped)
    sentences = _comparisons(held, bits, scores, ngram_tokens, train)
    sentences += verdict.prepared_start(model_params)
    sentences += verdict.caveats(held, tokenizer, corpus)
    sentences += lineage.sentences(held.dropped, len(held.documents) + held.dropped, "documents")
    tables = [_methods_table(scores)]
    if train.sources:
        metrics["sources"], table = _mixture(held, bits, train, training)
        tables.append(table)
    for (key, location), asked in questions.items():
        title = f"{key.replace('_', ' ').capitalize()}: {location}"
        accuracies = _accuracies(models, tokenizer, asked, shown)
        before = {_METRIC_KEYS[BEFORE]: accuracies[BEFORE]} if BEFORE in accuracies else {}
        metrics.setdefault(key, {})[location] = accuracies[MODEL] | before
        tables += [accuracy_table(title, accuracies), *group_tables(title, accuracies)]
        sentences.append(against_chance(location, accuracies[MODEL]))

    costs_by_method = {"bits": [score["bits_per_byte"] for score in scores.values()]}
    chart = Chart("Cost of held-out text", "method", "bits per byte", [*scores], costs_by_method)
    evaluation = Evaluation(
        headline=verdict.headline(held, bits[MODEL]),
        verdict=" ".join(sentences),
        tables=tables,
        charts=[chart],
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


def _starting_model(params: Mapping[str, Any], tokenizer: Tokenizer, block_size: int) -> Any:
    """Load the model that training started from, at the commit that it had then."""
    name = params["checkpoint"]
    if COMMIT in params:
        name = f"{name.partition('@')[0]}@{params[COMMIT]}"
    folder = find_model(name, "text", "text.model.checkpoint").folder
    return starting_model(folder, tokenizer, block_size, "text")


def _losses(model: Any, val: TokenFile, label: str, shown: bool) -> np.ndarray:
    """Return the loss of each label of the token file, in nats."""
    batches = []
    tokens = 0
    started = time.monotonic()
    with Progress(f"evaluate the {label}", val.rows, "row", shown=shown) as progress:
        for losses, _ in token_losses(model, val):
            batches.append(losses)
            tokens += len(losses)
            speed = tokens / (time.monotonic() - started)
            progress.advance(len(losses) // val.block_size, f"{speed:,.0f} tokens/s")
    return np.concatenate(batches)


def _xz_bits_per_byte(corpus: Path, held: HeldOut) -> float:
    """Each source is compressed after training text of its own, if it has any."""
    files = corpus_files(corpus, "train")
    rates = []
    for name in held.headline_sources:
        is_own = held.sources == name
        training = documents_in(by_source(files).get(name, files))
        validation = itertools.compress(held.documents, is_own)
        cost = xz_bits(map(scored_text, training), map(scored_text, validation))
        rates.append(cost / held.sizes[is_own].sum())
    return float(np.mean(rates))


def _metrics(held: HeldOut, bits: Bits, scores: Scores, ngram_tokens: int) -> dict[str, Any]:
    metrics = _estimate(held, bits[MODEL]) | scores[MODEL]
    metrics |= {_METRIC_KEYS[name]: score for name, score in scores.items() if name != MODEL}
    metrics[_METRIC_KEYS[NGRAM]] = scores[NGRAM] | {"tokens": ngram_tokens}
    return metrics


def _estimate(held: HeldOut, bits: np.ndarray, *sources: str) -> dict[str, Any]:
    low, high = held.interval(bits, sources)
    score = held.bits_per_byte(bits, sources)
    return {"bits_per_byte": score, "bits_per_byte_low": low, "bits_per_byte_high": high}


def _comparisons(
    held: HeldOut, bits: Bits, scores: Scores, ngram_tokens: int, train: TokenFile
) -> list[str]:
    """Compare the model in words with the best baseline, and with the model that it started as."""
    counted = "all" if ngram_tokens == train.targets else f"{ngram_tokens:,} tokens"
    baselines = {
        NGRAM: f"a 4-gram model of {counted} of the training text",
        UNIGRAM: "a unigram model",
        XZ: "xz",
    }
    best = min(baselines, key=lambda name: scores[name]["bits_per_byte"])
    score = scores[best]["bits_per_byte"]
    best_bits = bits.get(best)  # xz has no cost for each document
    sentences = [verdict.against_baseline(held, bits[MODEL], baselines[best], score, best_bits)]
    if BEFORE in bits:
        sentences.append(verdict.against_start(held, bits[MODEL], bits[BEFORE]))
    return sentences


def _methods_table(scores: Scores) -> Table:
    rows: list[list[Cell]] = [
        [name, score["bits_per_byte"], score.get("loss"), score.get("perplexity")]
        for name, score in scores.items()
    ]
    return Table("Held-out text", ["method", "bits per byte", "loss", "perplexity"], rows)


def _mixture(
    held: HeldOut, bits: Bits, train: TokenFile, training: Mapping[str, Any]
) -> tuple[dict[str, Any], Table]:
    """Return, as metrics and as a table, what training drew from each source and how it scores."""
    weights = training["params"]["mixture"]
    rows_drawn = Schedule([*weights.values()]).counts(training["tokens"] // train.block_size)
    epochs = {}
    tokens = {}
    for name, drawn in zip(weights, rows_drawn, strict=True):
        epochs[name] = drawn / train.sources[name].rows
        tokens[name] = round(epochs[name] * train.sources[name].tokens)
    baselines = [method for method in bits if method != MODEL]
    metrics = {}
    rows: list[list[Cell]] = []
    for name, weight in weights.items():
        used = {
            "weight": weight,
            "tokens": tokens[name],
            "token_share": tokens[name] / sum(tokens.values()),
            "epochs": epochs[name],
        }
        estimate = _estimate(held, bits[MODEL], name)
        metrics[name] = used | estimate
        score, low, high = estimate.values()
        others = [held.bits_per_byte(bits[method], [name]) for method in baselines]
        rows.append([name, *used.values(), score, f"{low:.3f} to {high:.3f}", *others])
    columns = ["source", "weight", "tokens", "token share", "epochs", "bits per byte"]
    return metrics, Table("Sources", [*columns, "95% interval", *baselines], rows)


def _accuracies(
    models: Mapping[str, Any], tokenizer: Tokenizer, questions: list[Question], shown: bool
) -> dict[str, Any]:
    return {
        name: score_questions(model, tokenizer, questions, usual_context(model), shown=shown)
        for name, model in models.items()
    }


def _items(held: HeldOut, bits: np.ndarray) -> list[Item]:
    """Return each document's score, by which a diff pairs two runs."""
    found = zip(held.documents, held.sources.tolist(), bits, held.sizes.tolist(), strict=True)
    return [
        Item(_identity(text), source or "documents", cost / size, size)
        for text, source, cost, size in found
        if source in held.headline_sources
    ]


def _identity(document: str) -> str:
    """A conversation that is read as plain text is another example, since all of it is scored."""
    is_transcript = not isinstance(document, Conversation) and _FIRST_TURN.match(document)
    text = f"as text\0{document}" if is_transcript else document
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _samples(
    model: Any, tokenizer: Tokenizer, held: HeldOut, settings: EvaluateSettings
) -> list[Sample]:
    """Let the model continue or answer the first documents, from each source in turn."""
    counts = [len(list(group)) for _, group in itertools.groupby(held.sources)]
    places_in_source = np.concatenate([np.arange(count) for count in counts])
    chosen = places_in_source.argsort(kind="stable")[: settings.samples]
    samples = []
    for seed, number in enumerate(chosen):
        document = held.documents[number]
        sampling = Sampling(settings.sample_tokens, seed=seed)
        if isinstance(document, Conversation):
            samples.append(_answered(model, tokenizer, document, sampling))
        else:
            prompt = " ".join(document[:_PROMPT_CHARACTERS].split(" ")[:_PROMPT_WORDS])
            written = "".join(generate(model, tokenizer, prompt, sampling))
            samples.append(Sample(f"Prompt: {prompt.strip()}", prompt + written))
    return samples


def _answered(
    model: Any, tokenizer: Tokenizer, conversation: Conversation, sampling: Sampling
) -> Sample:
    *asked, expected = conversation.turns
    written = "".join(reply(model, tokenizer, asked, sampling, conversation.variables))
    transcript = Conversation([*asked, Turn(ASSISTANT, written)])
    text = f"{transcript}\n\nThe held-out response: {turn_text(expected)}"
    return Sample("A held-out conversation", text)
