"""The sentences that say what a text model's scores mean."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from kilnline.branches.text.data.corpus import CORPUS, Conversation
from kilnline.branches.text.held_out import HeldOut
from kilnline.branches.text.likelihood import altered_texts
from kilnline.core.formats import MANIFEST_FILE
from kilnline.scoring.evaluation import Headline
from kilnline.scoring.rounding import decimals_for
from kilnline.tokens.bpe import FOREIGN, options_of


def headline(held: HeldOut, bits: np.ndarray) -> Headline:
    score = held.bits_per_byte(bits)
    decimals = decimals_for(score, *held.interval(bits))
    return Headline("bits per byte", score, lower_is_better=True, decimals=decimals)


def against_baseline(
    held: HeldOut, bits: np.ndarray, name: str, baseline: float, baseline_bits: np.ndarray | None
) -> str:
    """Compare the model with a baseline's bits per byte, document by document if that has any."""
    score = held.bits_per_byte(bits)
    low, high = held.interval(bits)
    if baseline_bits is None:
        least = low - baseline
        most = high - baseline
    else:
        least, most = held.interval(bits - baseline_bits)
    outcome = "better" if score < baseline else "worse"
    if baseline > 0:  # xz may add nothing at all for a little text that it has seen
        outcome = f"{abs(score / baseline - 1):.1%} {outcome}"
    doubt = ", though that could be chance" if least <= 0 <= most or low == high else ""
    decimals = decimals_for(score, low, high)
    bounds = "too little for an interval"
    if low < high:
        bounds = f"95% interval {low:.{decimals}f} to {high:.{decimals}f}"
    return (
        f"The model needs {score:.{decimals}f} bits a byte of {_describe(held)} ({bounds}). "
        f"That is {outcome} than the best baseline, {name} ({baseline:.{decimals}f}){doubt}."
    )


def against_start(held: HeldOut, bits: np.ndarray, starting_bits: np.ndarray) -> str:
    """Say whether training improved on the checkpoint that it started from."""
    low, high = held.interval(bits - starting_bits)
    if low <= 0 <= high or low == high:  # one document shows no spread
        outcome = "made no clear difference"
    elif high < 0:
        outcome = "helped"
    else:
        outcome = "did harm"
    decimals = headline(held, bits).decimals
    return (
        f"The starting model needs {held.bits_per_byte(starting_bits):.{decimals}f}, so training "
        f"{outcome} (a change of {low:+.3f} to {high:+.3f})."
    )


def prepared_start(model_params: Mapping[str, Any]) -> list[str]:
    """Say what the model knew before its first step, if that was more than nothing."""
    if model_params.get("init") != "bigram":
        return []
    return [
        "It did not start at random: its embeddings and head were fitted to pairs of tokens in the "
        "training text, and any attention heads of its first layer were set to look back."
    ]


def caveats(held: HeldOut, tokenizer: Tokenizer, corpus: Path) -> list[str]:
    """Name whatever makes the scores look better than they are."""
    sentences = []
    altered = altered_texts(tokenizer, held.documents) if options_of(tokenizer).get(FOREIGN) else 0
    if altered:
        sentences.append(
            f"Its tokenizer does not give {altered:,} of {len(held.documents):,} documents back "
            "exactly, which flatters every score but that of xz."
        )
    repetitive = CORPUS.read(corpus / MANIFEST_FILE).get("repetitive_documents")
    if repetitive:
        sentences.append(
            f"The source repeats itself so much that {repetitive} held-out documents repeat its "
            "training text, so these scores say nothing of new text. Name some in "
            "text.data.validation."
        )
    return sentences


def _describe(held: HeldOut) -> str:
    sources = held.headline_sources
    if len(sources) > 1:
        return f"held-out text, as a mean over {len(sources)} sources"
    if sources[0]:
        return sources[0]
    is_chat = all(isinstance(document, Conversation) for document in held.documents)
    return "held-out responses" if is_chat else "held-out text"
