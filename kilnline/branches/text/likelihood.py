"""What any causal model makes of texts of any length, each read on its own."""

from collections.abc import Iterator, Sequence
from typing import Any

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


def usual_context(model: Any) -> int:
    return min(context_length(model) or LONGEST_CONTEXT, LONGEST_CONTEXT)


def continuations(tokenizer: Tokenizer, pairs: Sequence[tuple[str, str]]) -> list[Encoded]:
    """Each pair is a context, which may be empty, and the text after it that is scored.

    The two are encoded as one text, and the start token stands for an empty context.
    """
    bos = special_ids(tokenizer)[1]
    start = [bos] * (tokenizer.encode("a").ids[0] == bos)  # if this tokenizer's texts have one
    contexts, wholes = (
        tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        for texts in ([one.rstrip() for one, _ in pairs], ["".join(pair) for pair in pairs])
    )
    found = []
    for context, whole in zip(contexts, wholes, strict=True):
        given = min(len(context.ids), max(0, len(whole.ids) - 1))
        before, scored = [*start, *context.ids[:given]] or [bos], whole.ids[given:]
        found.append(Encoded([*before, *scored], [False] * len(before) + [True] * len(scored)))
    return found


@torch.no_grad()
def total_losses(
    model: Any, texts: Sequence[Encoded], context: int, label: str, *, shown: bool
) -> np.ndarray:
    """For each text, the nats that its scored tokens cost."""
    windows = [(at, one) for at, text in enumerate(texts) for one in _windows(text, context)]
    windows.sort(key=lambda pair: -len(pair[1].ids))
    totals, most, done = np.zeros(len(texts)), _TOKENS_AT_ONCE.get(model.device.type, 2048), 0
    size = sum(len(one.ids) for _, one in windows)
    with Progress(label, size, "token", shown=shown) as progress:
        while done < len(windows):
            length = len(windows[done][1].ids)
            owners, rows = zip(*windows[done : done + max(1, most // length)], strict=True)
            # Padding follows the text, where it changes nothing.
            ids, is_scored = (
                torch.tensor([one + one[:1] * (length - len(one)) for one in part]).to(model.device)
                for part in zip(*rows, strict=True)
            )
            logits = logits_of(model, ids[:, :-1]).flatten(0, 1).float()
            losses = F.cross_entropy(logits, ids[:, 1:].flatten(), reduction="none")
            losses = losses.view(len(rows), -1).where(is_scored[:, 1:], 0)
            np.add.at(totals, [*owners], losses.cpu().double().sum(1).numpy())
            done += len(rows)
            progress.advance(sum(len(one.ids) for one in rows))
    if not np.isfinite(totals).all():
        raise KilnlineError(f"{label}: a loss is not finite. {DIVERGED}")
    return totals


def _windows(text: Encoded, context: int) -> Iterator[Encoded]:
    """Each scores the next `context` tokens, and the last reaches back as far as it can.

    These are the windows of lm-evaluation-harness (Gao et al., 2023).
    """
    first = text.is_scored.index(True) if any(text.is_scored) else len(text.ids)
    for start in range(first, len(text.ids), context):
        end = min(start + context, len(text.ids))
        begin = max(0, end - context - 1)
        if any(scored := text.is_scored[start:end]):
            yield Encoded(text.ids[begin:end], [False] * (start - begin) + scored)


def altered_texts(tokenizer: Tokenizer, texts: Sequence[str]) -> int:
    """How many do not come back from their tokens. What is lost costs the model nothing."""
    encodings = tokenizer.encode_batch_fast([*map(str, texts)], add_special_tokens=False)
    decoded = tokenizer.decode_batch([one.ids for one in encodings], skip_special_tokens=False)
    return sum(text != back for text, back in zip(texts, decoded, strict=True))
