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
_USER, _ASSISTANT = "@user-text@", "@assistant-text@"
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


def messages(template_of: Any, system: str | None, turns: Sequence[str]) -> list[dict[str, str]]:
    """The system message joins the first turn where a template has no such role."""
    roles = cycle(("user", "assistant"))
    first, *later = ({"role": next(roles), "content": text} for text in turns)
    if not system:
        return [first, *later]
    opening = [{"role": "system", "content": system}, first]
    with suppress(jinja2.TemplateError):
        if system.strip() in template_of.apply_chat_template(opening, tokenize=False):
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
        self.end: int = next((one for one in closing if one in special), tokenizer.eos_token_id)
        self._frames: dict[tuple[str | None, int], str] = {}

    def prompts(self, prompts: Sequence[Prompt]) -> list[Tokens]:
        return self._encode(list(map(self._text, prompts)))

    def choices(self, prompts: Sequence[Prompt]) -> list[Choices]:
        """In the order of `Prompt.legal`."""
        actions, found = iter(self.actions([one for prompt in prompts for one in prompt.legal])), []
        for prompt in prompts:
            own = list(islice(actions, len(prompt.legal)))
            # The first and the last in order share what all share. A tail has at least its end.
            pairs = enumerate(zip(min(own), max(own), strict=False))
            shared = next((at for at, (a, b) in pairs if a != b), len(own[0]) - 1)
            found.append(Choices(own[0][:shared], tuple(tokens[shared:] for tokens in own)))
        return found

    def actions(self, texts: Sequence[str]) -> list[Tokens]:
        """Each with the token that ends the turn."""
        return [(*one, self.end) for one in self._encode(list(map(self._as_plain_text, texts)))]

    def decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode([token for token in tokens if token != self.end])

    def _text(self, prompt: Prompt) -> str:
        """Rendering is slow, so it is done once for each number of turns."""
        if (key := (prompt.system, len(prompt.turns))) not in self._frames:
            slots = [f"@turn-{at}@" for at in range(len(prompt.turns))]
            conversation = messages(self.tokenizer, prompt.system, slots)
            self._frames[key] = self._render(conversation, add_generation_prompt=True)
        return _SLOT.sub(
            lambda at: self._as_plain_text(prompt.turns[int(at[1])]), self._frames[key]
        )

    def _as_plain_text(self, text: str) -> str:
        """A space breaks up a special token's spelling, so that data cannot end a turn."""
        return self._special.sub(lambda found: f"{found[0][0]} {found[0][1:]}", text)

    def _render(self, conversation: list[dict[str, str]], **options: bool) -> str:
        return self.tokenizer.apply_chat_template(
            conversation, tokenize=False, enable_thinking=False, **options
        )

    def _encode(self, texts: list[str]) -> list[Tokens]:
        encoded = self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False)
        return [tuple(tokens) for tokens in encoded["input_ids"]]
