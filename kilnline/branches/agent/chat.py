"""Prompts and actions as tokens, through a tokenizer's chat template."""

import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import transformers

from kilnline.branches.agent.environment import Prompt
from kilnline.core.errors import RESTORE, KilnlineError

Tokens = tuple[int, ...]
_USER = "@user-text@"
_ASSISTANT = "@assistant-text@"
_SLOT = re.compile(r"@turn-(\d+)@")


class Choices(NamedTuple):
    """A prompt's legal actions as tokens: all begin with `head`, and each has one of `tails`."""

    head: Tokens
    tails: tuple[Tokens, ...]


def load_chat_tokenizer(folder: Path) -> Any:
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            folder, trust_remote_code=False, local_files_only=True
        )
    except Exception as error:  # tokenizers raises bare Exceptions
        reason = str(error).strip().partition("\n")[0]
        raise KilnlineError(f"{folder}: cannot load a tokenizer ({reason}). Copy it.") from None
    if not tokenizer.chat_template or tokenizer.eos_token_id is None:
        raise KilnlineError(
            f"{folder}: the tokenizer has no chat template or no end token. Choose a chat or "
            "instruct model, or a text run that was trained on conversations."
        )
    try:
        asked = tokenizer.apply_chat_template([{"role": "user", "content": _USER}], tokenize=False)
    except jinja2.TemplateError:
        asked = ""
    if _USER not in asked:
        raise KilnlineError(f"{folder}: the chat template is damaged. {RESTORE}")
    return tokenizer


def messages(tokenizer: Any, system: str | None, turns: Sequence[str]) -> list[dict[str, str]]:
    """Build a conversation from turns that alternate between the user and the assistant.

    The system message joins the first turn where the tokenizer's template has no such role.
    """
    roles = cycle(("user", "assistant"))
    first, *later = (
        {"role": role, "content": text} for text, role in zip(turns, roles, strict=False)
    )
    if not system:
        return [first, *later]
    opening = [{"role": "system", "content": system}, first]
    with suppress(jinja2.TemplateError):
        if system.strip() in tokenizer.apply_chat_template(opening, tokenize=False):
            return [*opening, *later]
    return [first | {"content": f"{system}\n{turns[0]}"}, *later]


class ChatEncoder:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        special = {number: token.content for number, token in added.items() if token.special}
        self._special = re.compile("|".join(map(re.escape, special.values())))
        answered = self._render(messages(tokenizer, None, (_USER, _ASSISTANT)))
        closing = self._encode([answered.partition(_ASSISTANT)[2]])[0]
        # The token that ends a turn is the first special one that the template puts after it.
        closers = [token for token in closing if token in special]
        self.end: int = closers[0] if closers else tokenizer.eos_token_id
        self._skeletons: dict[tuple[str | None, int], str] = {}

    def prompts(self, prompts: Sequence[Prompt]) -> list[Tokens]:
        return self._encode(list(map(self._text, prompts)))

    def choices(self, prompts: Sequence[Prompt]) -> list[Choices]:
        """Encode each prompt's legal actions, in the order of `Prompt.legal`."""
        encoded = iter(self.actions([text for prompt in prompts for text in prompt.legal]))
        choices = []
        for prompt in prompts:
            actions = list(islice(encoded, len(prompt.legal)))
            size = _shared_length(actions)
            choices.append(Choices(actions[0][:size], tuple(tokens[size:] for tokens in actions)))
        return choices

    def actions(self, texts: Sequence[str]) -> list[Tokens]:
        """Encode each text, followed by the token that ends the turn."""
        encoded = self._encode([self._as_plain_text(text) for text in texts])
        return [(*tokens, self.end) for tokens in encoded]

    def decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode([token for token in tokens if token != self.end])

    def _text(self, prompt: Prompt) -> str:
        """Render a prompt. Templates are slow, so each runs once with slots for the turns."""
        key = (prompt.system, len(prompt.turns))
        if key not in self._skeletons:
            slots = [f"@turn-{number}@" for number in range(len(prompt.turns))]
            system = self._as_plain_text(prompt.system or "")
            conversation = messages(self.tokenizer, system, slots)
            self._skeletons[key] = self._render(conversation, add_generation_prompt=True)

        def turn(slot: re.Match[str]) -> str:
            return self._as_plain_text(prompt.turns[int(slot[1])])

        return _SLOT.sub(turn, self._skeletons[key])

    def _as_plain_text(self, text: str) -> str:
        """Put a space inside any special token's text, so that data cannot end a turn."""
        return self._special.sub(lambda found: f"{found[0][0]} {found[0][1:]}", text)

    def _render(self, conversation: list[dict[str, str]], **options: bool) -> str:
        return self.tokenizer.apply_chat_template(
            conversation, tokenize=False, enable_thinking=False, **options
        )

    def _encode(self, texts: list[str]) -> list[Tokens]:
        encoded = self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False)
        return [tuple(tokens) for tokens in encoded["input_ids"]]


def _shared_length(actions: Sequence[Tokens]) -> int:
    """Count the tokens that all these actions begin with, leaving each at least its end token."""
    # What the first and the last in sorted order share, all share.
    for at, (first, last) in enumerate(zip(min(actions), max(actions), strict=False)):
        if first != last:
            return at
    return len(actions[0]) - 1
