"""The small policy's tokenizer, and the warm start's examples as tokens."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from random import Random

import numpy as np
from tokenizers import AddedToken, Tokenizer

from kilnline.branches.agent.audit.cases import Action
from kilnline.branches.agent.audit.environment import prompt_of
from kilnline.branches.agent.audit.varied import whole_tokens
from kilnline.branches.agent.chat import ChatEncoder, load_chat_tokenizer
from kilnline.branches.agent.data.settings import AUDIT, PROMPTS, VARIED
from kilnline.branches.agent.data.store import (
    Task,
    copy_rows,
    prompt_params,
    read_cases,
    read_episodes,
    read_rows,
    read_task,
    write_task,
)
from kilnline.branches.agent.environment import Prompt, words_of
from kilnline.tokens import bpe
from kilnline.tokens.bpe import length_statistics
from kilnline.tokens.packed import START, TARGET, Span, write_token_files

_CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\\n' }}{% endfor %}"
)
_RECURRING = 0.1  # the share of prompts that a phrase must be in
_VALIDATION_ONE_IN = 20
_ACTIONS_ONE_IN = 10  # of the examples, whose legal actions the BPE reads
Example = tuple[Prompt, str]  # with an action that was drawn uniformly, so it holds no answer


def write_tokenizer(
    dataset: Path, vocab_size: int, folder: Path, *, has_drills: bool = False
) -> dict[str, int]:
    """Train the small policy's tokenizer, and return its statistics. A chat model has its own."""
    examples = random_examples(dataset)
    tokenizer = train_tokenizer(examples, _whole_tokens(read_task(dataset), has_drills), vocab_size)
    save_chat_tokenizer(tokenizer, folder)
    prompts = ChatEncoder(load_chat_tokenizer(folder)).prompts([prompt for prompt, _ in examples])
    return length_statistics(map(len, prompts), tokenizer.get_vocab_size(), "prompt")


def write_tokens(dataset: Path, tokenizer_folder: Path, folder: Path) -> None:
    encoder = ChatEncoder(load_chat_tokenizer(tokenizer_folder))
    write_rows(folder, encoder, random_examples(dataset))
    task = read_task(dataset)
    write_task(folder, task)
    if task.task == PROMPTS:  # the train stage reads only this folder and the tokenizer's
        copy_rows(dataset, folder)


def random_examples(dataset: Path) -> list[Example]:
    """Return each stored training case, turn or row, with a random action."""
    task = read_task(dataset)
    examples: list[Example] = []
    if task.task == AUDIT:
        rng = np.random.default_rng(0)
        for case in read_cases(dataset, "train"):
            prompt = prompt_of(case, task.questions)
            examples.append((prompt, prompt.legal[rng.integers(len(prompt.legal))]))
    elif task.task == PROMPTS:
        count = prompt_params(dataset)["warm_cases"]
        for number, row in enumerate(read_rows(dataset, "train")[:count]):
            examples.append((row.prompt, Random(number).choice(words_of(row.prompt.turns[-1]))))
    else:
        for episode in read_episodes(dataset, "train"):
            examples += zip(episode.prompts(task.system), episode.actions, strict=True)
    return examples


def _whole_tokens(task: Task, has_drills: bool) -> list[str]:
    """Return the texts of the audit that each become one token, such as an action's JSON keys."""
    if task.task != AUDIT:
        return []
    between_values = Action("|", "|", "|").text().split("|")
    return between_values + (whole_tokens() if has_drills and task.level == VARIED else [])


def train_tokenizer(
    examples: Sequence[Example], whole: Sequence[str], vocab_size: int
) -> Tokenizer:
    """Make one token of each of `whole` and of each recurring line, and a BPE of the rest."""
    prompts = [_last_turn(prompt) for prompt, _ in examples]
    actions: list[str] = []
    for prompt, action in examples[::_ACTIONS_ONE_IN]:
        actions += prompt.legal or [action]
    phrases = list(dict.fromkeys([*whole, *_recurring_phrases(prompts)]))
    longest_first = sorted(phrases, key=len, reverse=True)
    any_phrase = re.compile("|".join(map(re.escape, longest_first)) or "$^")
    between = (part for text in (*prompts, *actions) for part in any_phrase.split(text))
    tokenizer = bpe.train_bpe(between, vocab_size)
    tokenizer.add_tokens([AddedToken(phrase, normalized=False) for phrase in phrases])
    bpe.begin_with_bos(tokenizer)
    return tokenizer


def _last_turn(prompt: Prompt) -> str:
    """Return the system message and the last turn. Earlier turns are other examples' last."""
    text = f"{prompt.turns[-1]}\n"
    return f"{prompt.system}\n{text}" if prompt.system else text


def _recurring_phrases(prompts: Sequence[str]) -> list[str]:
    """Find the whole lines, and the starts of lines up to a colon, that many prompts share."""
    counts: Counter[str] = Counter()
    for prompt in prompts:
        lines = prompt.splitlines(keepends=True)
        counts.update({line[: end.end()] for line in lines for end in re.finditer("[:\n]", line)})
    # A phrase is cut out wherever it occurs, so one word would be too little to go by.
    common = (phrase for phrase, count in counts.items() if count >= _RECURRING * len(prompts))
    return sorted(phrase for phrase in common if " " in phrase.strip() or phrase.endswith(":\n"))


def save_chat_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    """Save it with a chat template, so that the small policy is prompted like any chat model."""
    bpe.set_options(tokenizer, chat_template=_CHAT_TEMPLATE)
    bpe.save_tokenizer(tokenizer, folder)


def write_rows(folder: Path, encoder: ChatEncoder, turns: Sequence[Example]) -> None:
    """Write one turn a row, since a cut would part an action from what it copies."""
    prompts, texts = zip(*turns, strict=True)
    examples = list(zip(encoder.prompts(prompts), encoder.actions(texts), strict=True))
    size = max(len(prompt) + len(action) for prompt, action in examples)
    pad = encoder.tokenizer.pad_token_id
    rows = []
    for prompt, action in examples:
        padding = size - len(prompt) - len(action)
        flags = [START] + [0] * (len(prompt) - 1) + [TARGET] * len(action) + [START] * padding
        rows.append(Span(np.array([*prompt, *action, *[pad] * padding]), np.array(flags)))
    held_out = max(len(rows) // _VALIDATION_ONE_IN, 1)
    splits = {"train": rows[held_out:] or rows, "val": rows[:held_out]}
    write_token_files(folder, splits, size, len(encoder.tokenizer), pad)
