"""A row of the user's data: its prompt for the policy, and its fields for the reward function."""

import ast
import hashlib
import json
import re
import reprlib
from itertools import cycle
from typing import Any, NamedTuple

import msgspec

from kilnline.branches.agent.environment import Prompt
from kilnline.core.errors import KilnlineError
from kilnline.core.table_files import column_name
from kilnline.core.text_files import Corrupt, whole_characters

COLUMN = "prompt"
# A table's cell that holds messages, as JSON or as pandas writes a list.
_SPELLED_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:.*\]\s*""", re.DOTALL)


class Row(NamedTuple):
    place: str  # as in "prompts.jsonl, line 3"
    prompt: Prompt
    fields: dict[str, Any]

    @property
    def text(self) -> str:
        return "\n".join(filter(None, (self.prompt.system, *self.prompt.turns)))

    @property
    def prompt_hash(self) -> bytes:
        """The same for prompts that differ only in case or white space."""
        return hashlib.sha256("".join(self.text.casefold().split()).encode()).digest()


def parse_row(place: str, record: Any, system: str | None) -> Row:
    """`system` is for a prompt that has no system message of its own."""
    if isinstance(record, Corrupt):
        raise record.at(place)
    if not isinstance(record, dict):
        raise KilnlineError(
            f'{place}: found {reprlib.repr(record)}. Write a row as {{"prompt": "..."}}.'
        )
    key = next((key for key in (COLUMN, *record) if key in record and _is_prompt(key)), None)
    if key is None:
        raise KilnlineError(
            f"{place}: no `prompt` among {reprlib.repr(list(record))}. Give that name to the "
            "field that the model is to answer."
        )
    checked = whole_characters(json.dumps(record, ensure_ascii=False, default=str))
    if isinstance(checked, Corrupt):
        raise checked.at(place)
    fields = msgspec.to_builtins(record, enc_hook=str)  # Parquet's decimals become text
    prompt = _parse_prompt(fields[key], place)
    return Row(place, prompt._replace(system=prompt.system or system), fields)


def _is_prompt(key: str) -> bool:
    return column_name(key) == COLUMN


def _parse_prompt(value: Any, place: str) -> Prompt:
    if isinstance(value, str) and _SPELLED_MESSAGES.fullmatch(value):
        value = _parse_cell(value, place)
    if isinstance(value, str) and value.strip():
        return Prompt(None, (value,))
    if not (isinstance(value, list) and value):
        raise KilnlineError(
            f"{place}: `prompt` is {reprlib.repr(value)}. Give text, or a list of messages that "
            "each have a `role` and a `content`."
        )
    texts = [_content(message, place) for message in value]
    roles = [message["role"] for message in value]
    has_system = roles[0] == "system"
    spoken = roles[1:] if has_system else roles
    alternates = all(
        role == due for role, due in zip(spoken, cycle(("user", "assistant")), strict=False)
    )
    if not alternates or roles[-1] != "user":
        raise KilnlineError(
            f"{place}: the prompt's roles are {reprlib.repr(roles)}. After any system message, let "
            "user and assistant take turns, and begin and end with user."
        )
    return Prompt(texts[0], tuple(texts[1:])) if has_system else Prompt(None, tuple(texts))


def _parse_cell(cell: str, place: str) -> Any:
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(cell.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError):
            continue
    raise KilnlineError(
        f"{place}: `prompt` looks like a list of messages, but is not JSON. Correct it."
    )


def _content(message: Any, place: str) -> str:
    """Return a message's text, which may be given in parts."""
    match message:
        case {"role": str(), "content": content} if not message.get("tool_calls"):
            parts = content if isinstance(content, list) else [{"text": content}]
            texts: list[Any] = [isinstance(part, dict) and part.get("text") for part in parts]
            if all(isinstance(text, str) for text in texts):
                return "".join(texts)
    raise KilnlineError(
        f"{place}: cannot read the message {reprlib.repr(message)}. Give it a `role`, and text as "
        "its `content`. Images and tool calls are not supported."
    )
