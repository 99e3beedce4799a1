"""The small policy's tokenizer, and the warm start's examples as tokens."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from tokenizers import AddedToken, Tokenizer

from kilnline.branches.agent.audit.cases import Action
from kilnline.branches.agent.audit.environment import prompt_of
from kilnline.branches.agent.audit.varied import whole_pieces
from kilnline.branches.agent.chat import ChatEncoder, load_chat_tokenizer
from kilnline.branches.agent.data.settings import AUDIT, VARIED
from kilnline.branches.agent.data.store import (
    Task,
    read_cases,
    read_episodes,
    read_task,
    write_task,
)
from kilnline.branches.agent.environment import Prompt
from kilnline.tokens import bpe
from kilnline.tokens.bpe import length_statistics
from kilnline.tokens.packed import START, TARGET, Span, write_token_files

_CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\\n' }}{% endfor %}"
)
_RECURRING = 0.1  # the share of prompts that a phrase must be in
Example = tuple[Prompt, str]  # with an action that was drawn uniformly, so it holds no answer


def write_tokenizer(dataset: Path, vocab_size: int, folder: Path) -> dict[str, int]:
    """Return its statistics. A chat model brings a tokenizer of its own."""
    examples = [one for episode in random_episodes(dataset) for one in episode]
    tokenizer = train_tokenizer(examples, _whole_pieces(read_task(dataset)), vocab_size)
    save_chat_tokenizer(tokenizer, folder)
    prompts = ChatEncoder(load_chat_tokenizer(folder)).prompts([prompt for prompt, _ in examples])
    return length_statistics(map(len, prompts), tokenizer.get_vocab_size(), "prompt")


def write_tokens(dataset: Path, tokenizer_folder: Path, folder: Path) -> None:
    episodes, encoder = random_episodes(dataset), ChatEncoder(load_chat_tokenizer(tokenizer_folder))
    write_rows(folder, encoder, [one for episode in episodes for one in episode])
    write_task(folder, read_task(dataset))


def random_episodes(dataset: Path) -> list[list[Example]]:
    """The turns of each training episode."""
    task = read_task(dataset)
    if task.task == AUDIT:
        prompts = (prompt_of(case, task.questions) for case in read_cases(dataset, "train"))
        rng = np.random.default_rng(0)
        return [[(one, one.legal[rng.integers(len(one.legal))])] for one in prompts]
    episodes = read_episodes(dataset, "train")
    return [list(zip(one.prompts(task.system), one.actions, strict=True)) for one in episodes]


def _whole_pieces(task: Task) -> list[str]:
    if task.task != AUDIT:
        return []
    between_values = Action("|", "|", "|").text().split("|")
    return between_values + (whole_pieces() if task.level == VARIED else [])


def train_tokenizer(
    examples: Sequence[Example], whole: Sequence[str], vocab_size: int
) -> Tokenizer:
    """Each of `whole` becomes one token, as does each line that keeps recurring."""
    prompts = [f"{one.system}\n" * bool(one.system) + f"{one.turns[-1]}\n" for one, _ in examples]
    phrases = list(dict.fromkeys([*whole, *_recurring_phrases(prompts)]))
    between = re.compile("|".join(map(re.escape, sorted(phrases, key=len, reverse=True))) or "$^")
    actions = (text for prompt, action in examples[::10] for text in prompt.legal or [action])
    pieces = (piece for text in (*prompts, *actions) for piece in between.split(text))
    tokenizer = bpe.train_bpe(pieces, vocab_size)
    tokenizer.add_tokens([AddedToken(phrase, normalized=False) for phrase in phrases])
    bpe.begin_with_bos(tokenizer)
    return tokenizer


def _recurring_phrases(prompts: Sequence[str]) -> list[str]:
    """Whole lines, and beginnings of lines up to a colon. The longest that matches is used."""
    counts: Counter[str] = Counter()
    for prompt in prompts:
        lines = prompt.splitlines(keepends=True)
        counts.update({line[: end.end()] for line in lines for end in re.finditer("[:\n]", line)})
    # A phrase is cut out wherever it occurs, so one word would be too little to go by.
    common = (phrase for phrase, count in counts.items() if count >= _RECURRING * len(prompts))
    return sorted(phrase for phrase in common if " " in phrase.strip() or phrase.endswith(":\n"))


def save_chat_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    """With a chat template, so that the small policy is prompted like any chat model."""
    bpe.set_options(tokenizer, chat_template=_CHAT_TEMPLATE)
    bpe.save_tokenizer(tokenizer, folder)


_ONE_IN = 20


def write_rows(folder: Path, encoder: ChatEncoder, turns: Sequence[Example]) -> None:
    """One turn a row, since a cut would part an action from what it copies."""
    prompts, texts = zip(*turns, strict=True)
    examples = list(zip(encoder.prompts(prompts), encoder.actions(texts), strict=True))
    size = max(len(prompt) + len(action) for prompt, action in examples)
    pad, rows = encoder.tokenizer.pad_token_id, []
    for prompt, action in examples:
        padding = size - len(prompt) - len(action)
        flags = [START] + [0] * (len(prompt) - 1) + [TARGET] * len(action) + [START] * padding
        rows.append(Span(np.array([*prompt, *action, *[pad] * padding]), np.array(flags)))
    kept = max(len(rows) // _ONE_IN, 1)
    splits = {"train": rows[kept:] or rows, "val": rows[:kept]}
    write_token_files(folder, splits, size, len(encoder.tokenizer), pad)
