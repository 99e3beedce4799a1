"""What any causal model makes of texts of any length, each read on its own."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from tokenizers import Tokenizer

from kilnline.core.errors import KilnlineError
from kilnline.core.progress import Progress
from kilnline.lm.plugin_models import logits_of
from kilnline.lm.pretrained import context_length
from kilnline.scoring.finite import DIVERGED
from kilnline.tokens.bpe import special_ids
from kilnline.tokens.chat import Encoded

LONGEST_CONTEXT = 2048  # unless more is asked for: the logits of a window are held at once
_TOKENS_AT_ONCE = {"cpu": 1024, "cuda": 8192}
_TOKENS_AT_ONCE_ELSEWHERE = 2048


class _Window(NamedTuple):
    """As much of a text as the model reads at once."""

    owner: int  # the number of its text
    ids: list[int]
    is_scored: list[bool]


def usual_context(model: Any) -> int:
    return min(context_length(model) or LONGEST_CONTEXT, LONGEST_CONTEXT)


def continuations(tokenizer: Tokenizer, pairs: Sequence[tuple[str, str]]) -> list[Encoded]:
    """Encode pairs of a context, which may be empty, and the text after it that is scored.

    The two are encoded as one text, and the start token stands for an empty context.
    """
    bos = special_ids(tokenizer)[1]
    starts_with_bos = tokenizer.encode("a").ids[0] == bos
    start = [bos] if starts_with_bos else []
    contexts = _encode(tokenizer, [context.rstrip() for context, _ in pairs])
    wholes = _encode(tokenizer, [context + text for context, text in pairs])
    encoded = []
    for context, whole in zip(contexts, wholes, strict=True):
        given = min(len(context), max(0, len(whole) - 1))  # at least one token is scored
        before = [*start, *context[:given]] or [bos]
        scored = whole[given:]
        encoded.append(Encoded([*before, *scored], [False] * len(before) + [True] * len(scored)))
    return encoded


@torch.no_grad()
def total_losses(
    model: Any, texts: Sequence[Encoded], context: int, label: str, *, shown: bool
) -> np.ndarray:
    """Return for each text the nats that its scored tokens cost."""
    windows: list[_Window] = []
    for number, text in enumerate(texts):
        windows += _windows(number, text, context)
    totals = np.zeros(len(texts))
    batch_tokens = _TOKENS_AT_ONCE.get(model.device.type, _TOKENS_AT_ONCE_ELSEWHERE)
    with Progress(label, _count_tokens(windows), "token", shown=shown) as progress:
        for batch in _batches(windows, batch_tokens):
            np.add.at(totals, [window.owner for window in batch], _window_losses(model, batch))
            progress.advance(_count_tokens(batch))
    if not np.isfinite(totals).all():
        raise KilnlineError(f"{label}: a loss is not finite. {DIVERGED}")
    return totals


def altered_texts(tokenizer: Tokenizer, texts: Sequence[str]) -> int:
    """Count the texts that do not come back from their tokens. What is lost costs nothing."""
    ids = _encode(tokenizer, [str(text) for text in texts])
    decoded = tokenizer.decode_batch(ids, skip_special_tokens=False)
    return sum(text != back for text, back in zip(texts, decoded, strict=True))


def _encode(tokenizer: Tokenizer, texts: list[str]) -> list[list[int]]:
    encodings = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
    return [encoding.ids for encoding in encodings]


def _windows(owner: int, text: Encoded, context: int) -> Iterator[_Window]:
    """Each scores the next `context` tokens, and the last reaches back as far as it can.

    These are the windows of lm-evaluation-harness (Gao et al., 2023).
    """
    if not any(text.is_scored):
        return
    for start in range(text.is_scored.index(True), len(text.ids), context):
        end = min(start + context, len(text.ids))
        begin = max(0, end - context - 1)
        is_scored = text.is_scored[start:end]
        if any(is_scored):
            yield _Window(owner, text.ids[begin:end], [False] * (start - begin) + is_scored)


def _batches(windows: list[_Window], batch_tokens: int) -> Iterator[list[_Window]]:
    """Yield windows of like length together, so that little is padding. The longest come first."""
    ordered = sorted(windows, key=lambda window: -len(window.ids))
    start = 0
    while start < len(ordered):
        rows = max(1, batch_tokens // len(ordered[start].ids))
        yield ordered[start : start + rows]
        start += rows


def _window_losses(model: Any, batch: list[_Window]) -> np.ndarray:
    length = len(batch[0].ids)
    padded_ids = []
    padded_is_scored = []
    for window in batch:  # padding follows the text, where it changes nothing
        missing = length - len(window.ids)
        padded_ids.append(window.ids + window.ids[:1] * missing)
        padded_is_scored.append(window.is_scored + [False] * missing)
    ids = torch.tensor(padded_ids, device=model.device)  # (windows, length)
    is_scored = torch.tensor(padded_is_scored, device=model.device)
    logits = logits_of(model, ids[:, :-1]).flatten(0, 1).float()
    losses = F.cross_entropy(logits, ids[:, 1:].flatten(), reduction="none")
    losses = losses.view(len(batch), -1).where(is_scored[:, 1:], 0)
    return losses.cpu().double().sum(1).numpy()


def _count_tokens(windows: list[_Window]) -> int:
    return sum(len(window.ids) for window in windows)
