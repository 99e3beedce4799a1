"""Conversations in a source's rows: a list of turns, or a prompt and its response."""

from typing import Any, NamedTuple

from kilnline.branches.text.data.corpus import Conversation
from kilnline.branches.text.data.settings import DataSettings
from kilnline.core.text_files import Corrupt, whole_characters
from kilnline.tokens.chat import ASSISTANT, SYSTEM, USER, Turn

CHAT_KEYS = ("messages", "conversations", "conversation")
CHOICES_KEYS = ("choices", "options", "endings")
_TURN_KEYS = (("role", "content"), ("from", "value"))
_PAIR_KEYS = (
    *(("prompt", "response"), ("prompt", "completion"), ("question", "answer")),
    *(("instruction", "output"), ("instruction", "response"), ("input", "output")),
)
_DETAIL_KEYS = ("input", "context")  # what an instruction is about, in Alpaca's and Dolly's rows
_ROLES = {
    **dict.fromkeys((SYSTEM, "developer"), SYSTEM),
    **dict.fromkeys((USER, "human", "prompter"), USER),
    **dict.fromkeys((ASSISTANT, "gpt", "chatgpt", "ai", "bot", "model"), ASSISTANT),
    **dict.fromkeys(("tool", "function", "observation"), "tool"),
}
_OR_AS_TEXT = "or set text.data.chat to false to train on conversations as plain text"


class Reading(NamedTuple):
    """What a row that holds a conversation gives."""

    documents: list[str | Corrupt | None]  # None: a null. Empty: the row is dropped on purpose
    notes: list[str]  # in their final wording, to be counted


def read_row(record: Any, settings: DataSettings) -> Reading | None:
    """Return None unless the row as a whole is a conversation, or a prompt and its response."""
    if not isinstance(record, dict):
        return read_turns(record, {}, settings) if is_turn_list(record) else None
    if not settings.prompt_field and (settings.field != "text" or "text" in record):
        return None
    key = next((key for key in CHAT_KEYS if record.get(key) is not None), None)
    if key and not settings.prompt_field:
        return read_turns(record[key], record, settings) if is_turn_list(record[key]) else None
    if turns := paired_turns(record, settings):
        return Reading([as_document(turns, settings)], [])
    if settings.prompt_field:
        names = f"{settings.prompt_field!r} and {settings.response_field!r}"
        fix = f"Set text.data.prompt_field and response_field to two of {', '.join(record)}"
        return Reading([Corrupt(f"no text under {names}", fix)], [])
    return Reading([None], []) if any(key in record for key in CHAT_KEYS) else None


def is_turn_list(value: Any) -> bool:
    return bool(listed_turns(value))


def read_turns(value: Any, record: Any, settings: DataSettings) -> Reading:
    """Read a list of turns that lies somewhere in `record`, such as under text.data.field."""
    return Reading([as_document(listed_turns(value) or [], settings)], [])


def chat_columns(names: list[str], settings: DataSettings) -> list[str]:
    """Return those of a table's columns that reading conversations may need."""
    pairs = [key for pair in pair_keys(settings) for key in pair]
    wanted = {*CHAT_KEYS, *CHOICES_KEYS, *pairs, *_DETAIL_KEYS, SYSTEM, "a", "b"}
    return [name for name in names if name.lower() in wanted]


def pair_keys(settings: DataSettings) -> tuple[tuple[str, str], ...]:
    """The names that a prompt and its response may have, in small letters."""
    if settings.prompt_field and settings.response_field:
        return ((settings.prompt_field.lower(), settings.response_field.lower()),)
    return _PAIR_KEYS if settings.field == "text" else ()


def listed_turns(value: Any) -> list[Turn] | None:
    """None unless the value is a list of messages that hold only text."""
    for role, content in _TURN_KEYS if isinstance(value, list) and value else ():
        if all(isinstance(one, dict) and role in one for one in value):
            said = [(str(one[role]), _text(one.get(content))) for one in value]
            turns = [Turn(who, text) for who, text in said if text is not None]
            return turns if len(turns) == len(said) else None
    return None


def paired_turns(record: dict[Any, Any], settings: DataSettings) -> list[Turn] | None:
    """None unless the row has a prompt and a response. Each may be text, or a list of messages."""
    row = {str(key).lower(): value for key, value in record.items()}
    keys = next((pair for pair in pair_keys(settings) if set(pair) <= set(row)), None)
    # The answer to a multiple-choice question is a letter or a position, and no response.
    if keys is None or (not settings.prompt_field and _has_choices(row)):
        return None
    if keys[0] == "instruction":
        parts = (_text(row.get(key)) for key in (keys[0], *_DETAIL_KEYS))
        row[keys[0]] = "\n\n".join(filter(None, parts))
    turns = []
    for key, role in ((SYSTEM, SYSTEM), (keys[0], USER), (keys[1], ASSISTANT)):
        if listed := listed_turns(row.get(key)):
            turns += listed
        elif (text := _text(row.get(key))) is not None:
            turns.append(Turn(role, text))
        else:
            return None
    return turns


def _has_choices(row: dict[str, Any]) -> bool:
    return "answer" in row and ({"a", "b"} <= set(row) or any(key in row for key in CHOICES_KEYS))


def as_document(turns: list[Turn], settings: DataSettings) -> str | Corrupt | None:
    """None if a prompt or every response is blank."""
    if not settings.chat:
        return whole_characters("\n".join(f"{who}: {text}" for who, text in turns if text))
    # Under a misspelt role, a response would be left out of the loss without a word.
    if unknown := [who for who, _ in turns if who.strip().lower() not in _ROLES]:
        return Corrupt(
            f"a turn has the role {unknown[0][:80]!r}",
            f"Make it {SYSTEM}, {USER}, {ASSISTANT} or tool, {_OR_AS_TEXT}",
        )
    named = [Turn(_ROLES[who.strip().lower()], text) for who, text in turns]
    if all(turn.role != ASSISTANT for turn in named):
        return Corrupt(f"no turn has the role {ASSISTANT}", f"Add one, {_OR_AS_TEXT}")
    while named and not (named[-1].role == ASSISTANT and named[-1].content.strip()):
        named.pop()
    said = [turn for turn in named if turn.content.strip()]
    has_blank_prompt = any(turn.role == USER and not turn.content.strip() for turn in named)
    return None if has_blank_prompt or len(said) < 2 else whole_characters(Conversation(said))


def missing_half(record: Any, settings: DataSettings) -> str | None:
    """The usual name of what a row lacks, if it has only a prompt or only a response."""
    keys = {str(key).lower() for key in record} if isinstance(record, dict) else set()
    lacking = [set(pair) - keys for pair in pair_keys(settings)]
    return next((one.pop() for one in lacking if len(one) == 1), None) if all(lacking) else None


def _text(content: Any) -> str | None:
    """Empty for a null, and None for what is no text."""
    if content is None or content != content:  # pandas writes a null as NaN
        return ""
    if isinstance(content, list):  # parts, as in OpenAI's API
        parts = [part.get("text") if isinstance(part, dict) else None for part in content]
        return "".join(map(str, parts)) if all(isinstance(one, str) for one in parts) else None
    return str(content) if type(content) in (str, int, float) else None
