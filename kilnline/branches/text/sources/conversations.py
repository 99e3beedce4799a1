"""Conversations in a source's rows: a list of turns, or a prompt and its response."""

from collections.abc import Callable
from typing import Any, NamedTuple

from kilnline.branches.text.data.corpus import Conversation, stored_line
from kilnline.branches.text.data.settings import DataSettings
from kilnline.branches.text.sources.keyed import BadRow, Keyed, from_json, is_structure, usual_name
from kilnline.branches.text.sources.messages import (
    CALL_KEYS,
    CONTENT_KEYS,
    OR_AS_TEXT,
    REASONING_KEYS,
    ROLE_KEYS,
    as_flag,
    read_messages,
    text_of,
)
from kilnline.branches.text.sources.tool_use import TOOL_KEYS, flattened, is_schemas, read_tools
from kilnline.core.text_files import Corrupt, whole_characters
from kilnline.tokens.turns import ASSISTANT, SYSTEM, TOOL, USER, Turn, Variables, turn_text

CHAT_KEYS = ("messages", "conversations", "conversation")
CHOICES_KEYS = ("choices", "options", "endings")
_PAIR_KEYS = (
    ("prompt", "response"),
    ("prompt", "completion"),
    ("question", "answer"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("input", "output"),
    ("question", "response"),
    ("query", "response"),
    ("prompt", "chosen"),  # of a pair of preferences, only the better response is trained on
    ("instruction", "chosen"),
)
_DETAIL_KEYS = ("input", "context")  # what a prompt is about, in Alpaca's and Dolly's rows
_SYSTEM_KEYS = ("system", "system_prompt")
_LABEL_KEYS = ("label", "kto_tag", "weight", "train")  # false marks a response that is not wanted
_OPTIONS_KEY = "chat_template_kwargs"
_METADATA = ("tool_choice", "parallel_tool_calls")
# These are for apply_chat_template itself, and a row must not set them.
_NO_OPTIONS = frozenset(
    {
        *("self", "conversation", "conversations", "messages", "chat_template", "tokenize"),
        *("add_generation_prompt", "continue_final_message", "sanitize_control_tokens"),
        *("padding", "truncation", "max_length", "tokenizer_kwargs", "return_tensors"),
        *("return_dict", "return_assistant_tokens_mask", "tools", "documents"),
    }
)
_TO_READ_IT = "text.data.rename can give it a usual name, such as system, context or reasoning"
_ALL_CONTEXT = "conversations dropped, since each response is marked as not to be trained on"
_SOME_CONTEXT = "conversations with responses that are only context, and get no loss"
_TURNS_DROPPED = "conversations that lose blank turns, or turns after the last response"


class Reading(NamedTuple):
    """What a row that holds a conversation gives."""

    documents: list[str | Corrupt | None]  # None: a null. Empty: the row is dropped on purpose
    notes: list[str]  # in their final wording, to be counted


def read_row(record: Any, settings: DataSettings) -> Reading | None:
    """Return None unless the row as a whole is a conversation, or a prompt and its response."""
    if not isinstance(record, dict):
        return read_turns(record, {}, settings) if is_turn_list(record, settings) else None
    if not settings.prompt_field and (settings.field != "text" or record.get("text") is not None):
        return None
    row = Keyed(record, settings.rename)
    key = None if settings.prompt_field else row.first(*CHAT_KEYS)
    if key and _holds_messages(row.peek(key)):
        return _read(row, settings, lambda notes: _listed_turns(row, key, settings, notes))
    pair = _pair_of(row, settings)
    if pair:
        return _read(row, settings, lambda notes: _paired_turns(row, pair, settings, notes))
    if settings.prompt_field:
        names = f"{settings.prompt_field!r} and {settings.response_field!r}"
        fix = f"Set text.data.prompt_field and response_field to two of {row.described()}"
        return Reading([Corrupt(f"no text under {names}", fix)], [])
    chosen = row.peek("chosen")
    if is_turn_list(chosen, settings) and len(chosen) > 1:  # TRL's may hold its own prompt
        return _read(row, settings, lambda notes: _listed_turns(row, "chosen", settings, notes))
    is_null = not key and any(map(row.has, CHAT_KEYS))
    return Reading([None], []) if is_null else None


def read_turns(value: Any, record: Any, settings: DataSettings) -> Reading:
    """Read a list of turns that lies somewhere in `record`, such as under text.data.field."""
    row = Keyed(record if isinstance(record, dict) else {}, settings.rename)
    row.take(usual_name(settings.field), usual_name(settings.field.partition(".")[0]))
    return _read(row, settings, lambda notes: read_messages(value, settings, settings.field, notes))


def is_turn_list(value: Any, settings: DataSettings | None = None) -> bool:
    """Whether a value is a list of messages. One is enough, so that a faulty one is named."""
    if not isinstance(value, list):
        return False
    rename = settings.rename if settings else {}
    messages = (Keyed(item, rename) for item in value if isinstance(item, dict))
    return any(
        message.first(*ROLE_KEYS) and any(map(message.has, (*CONTENT_KEYS, *CALL_KEYS)))
        for message in messages
    )


def pair_keys(settings: DataSettings) -> tuple[tuple[str, str], ...]:
    """Return the names that a prompt and its response may have in a table, in small letters."""
    if settings.prompt_field and settings.response_field:
        return ((settings.prompt_field.lower(), settings.response_field.lower()),)
    if settings.field != "text":
        return ()
    own = {usual_name(usual): key.lower() for key, usual in settings.rename.items()}
    return tuple((own.get(asked, asked), own.get(said, said)) for asked, said in _PAIR_KEYS)


def chat_columns(names: list[str], settings: DataSettings) -> list[str]:
    """Return those of a table's columns that reading conversations may need."""
    wanted = {*CHAT_KEYS, *CHOICES_KEYS, *_DETAIL_KEYS, *_SYSTEM_KEYS, *TOOL_KEYS, *_LABEL_KEYS}
    wanted |= {*REASONING_KEYS, _OPTIONS_KEY, "documents", "history", "a", "b"}
    wanted |= {usual_name(key) for pair in pair_keys(settings) for key in pair}
    wanted |= {usual_name(key) for key in settings.rename}
    return [name for name in names if usual_name(name) in wanted]


def missing_half(record: Any, settings: DataSettings) -> str | None:
    """Return the usual name of what a row lacks, if it has only a prompt or only a response."""
    keys = {str(key).lower() for key in record} if isinstance(record, dict) else set()
    lacking = [set(pair) - keys for pair in pair_keys(settings)]
    if not all(lacking):
        return None
    return next((names.pop() for names in lacking if len(names) == 1), None)


def _holds_messages(value: Any) -> bool:
    """Whether the value of a key such as `messages` is meant as turns, readable or not."""
    if isinstance(value, str):
        return value.lstrip().startswith("[")
    if isinstance(value, dict):  # `datasets` may store a list of records as a record of lists
        return bool(value) and all(isinstance(column, list) for column in value.values())
    return isinstance(value, list) and (not value or any(isinstance(item, dict) for item in value))


def _pair_of(row: Keyed, settings: DataSettings) -> tuple[str, str] | None:
    """Return the keys of a row's prompt and of its response, if it has both."""
    if settings.prompt_field and settings.response_field:
        pair = (usual_name(settings.prompt_field), usual_name(settings.response_field))
        return pair if row.has(*pair) else None
    # The answer to a multiple-choice question is a letter or a position, and no response.
    if row.has("answer") and (row.has("a", "b") or any(map(row.has, CHOICES_KEYS))):
        return None
    pairs = [pair for pair in _PAIR_KEYS if row.has(*pair)]
    filled = [pair for pair in pairs if all(row.peek(key) is not None for key in pair)]
    return next(iter(filled + pairs), None)


def _read(
    row: Keyed, settings: DataSettings, turns_of: Callable[[list[str]], list[Turn]]
) -> Reading:
    """Make a document of a row's turns and of what the row says beside them."""
    for key in _LABEL_KEYS:
        flag = as_flag(row.peek(key))
        if flag is False:
            return Reading([], [f"rows dropped, since their {key} is false or 0"])
        if flag:
            row.take(key)
    notes: list[str] = []
    try:
        turns = _with_row_keys(turns_of(notes), row)
        documents = _documents(turns, _variables(row), settings, notes)
    except BadRow as error:
        return Reading([Corrupt(error.problem, error.fix)], [])
    notes += row.unread(_METADATA, _TO_READ_IT)
    return Reading(documents, list(dict.fromkeys(notes)))


def _listed_turns(row: Keyed, key: str, settings: DataSettings, notes: list[str]) -> list[Turn]:
    messages = from_json(row.take(key), key)
    if isinstance(messages, dict):
        if len({len(column) for column in messages.values()}) > 1:
            raise BadRow(f"the lists under {key} differ in length", "Correct them")
        rows = zip(*messages.values(), strict=True)
        messages = [dict(zip(messages, values, strict=True)) for values in rows]
    turns = read_messages(messages, settings, key, notes)
    # LLaMA-Factory keeps the last response of a pair of preferences apart from the turns.
    if turns and turns[-1].role != ASSISTANT and key != "chosen" and row.first("chosen"):
        turns += _side(row.take("chosen"), "chosen", ASSISTANT, settings, notes)
    return turns


def _paired_turns(
    row: Keyed, pair: tuple[str, str], settings: DataSettings, notes: list[str]
) -> list[Turn]:
    asked = _parsed_turns(row.take(pair[0]), settings)
    said = row.take(pair[1])
    if isinstance(asked, list):  # beside a prompt of text, a response may well be JSON itself
        said = _parsed_turns(said, settings)
    prompt = _side(asked, pair[0], USER, settings, notes)
    response = _side(said, pair[1], ASSISTANT, settings, notes)
    if response[0].role in (SYSTEM, USER):  # it is the whole conversation, with the prompt again
        return response
    if prompt[-1].role == USER:
        prompt[-1] = _with_details(prompt[-1], row, pair, notes)
    # As in TRL, only the completion has a loss, even if the prompt holds earlier responses.
    prompt = [turn._replace(is_context=turn.role == ASSISTANT, masked=()) for turn in prompt]
    if prompt[-1].role == response[0].role == ASSISTANT and not prompt[-1].calls:
        response[0] = _continued(prompt.pop().content, response[0])
    return [*_history(row, settings, notes), *prompt, *response]


def _parsed_turns(value: Any, settings: DataSettings) -> Any:
    """Return the turns that a table's cell holds as JSON, and any other value as it is."""
    try:
        parsed = from_json(value, "") if is_structure(value) else None
    except BadRow:
        return value
    return parsed if is_turn_list(parsed, settings) else value


def _side(value: Any, key: str, role: str, settings: DataSettings, notes: list[str]) -> list[Turn]:
    """Read a prompt or a response. Each may be text, a message or a list of messages."""
    messages = [value] if isinstance(value, dict) else value
    if not is_turn_list(messages, settings):
        if isinstance(value, list) and not all(isinstance(part, dict) for part in value):
            raise BadRow(f"{key} is a list, but not of turns", "Give one text a row")
        messages = [{"role": role, "content": value}]
    return read_messages(messages, settings, key, notes)


def _with_details(prompt: Turn, row: Keyed, pair: tuple[str, str], notes: list[str]) -> Turn:
    parts = [prompt.content]
    for key in _DETAIL_KEYS:
        if key in pair or type(row.peek(key)) not in (str, int, float):
            continue
        detail = str(row.take(key))
        parts.append(detail)
        if detail and pair[0] != "instruction":
            notes.append(f"rows whose {key!r} is added to their prompt")
    return prompt._replace(content="\n\n".join(filter(None, parts)))


def _continued(beginning: str, response: Turn) -> Turn:
    """Return a response that the prompt has begun. That beginning gets no loss."""
    shift = len(beginning)
    masked = [(0, shift), *((start + shift, end + shift) for start, end in response.masked)]
    return response._replace(content=beginning + response.content, masked=tuple(masked))


def _history(row: Keyed, settings: DataSettings, notes: list[str]) -> list[Turn]:
    """Read Alpaca's earlier exchanges, whose responses LLaMA-Factory trains on too."""
    if not is_structure(row.peek("history")):
        return []
    history = from_json(row.take("history"), "history")
    if is_turn_list(history, settings):
        return read_messages(history, settings, "history", notes)
    is_pairs = isinstance(history, list) and all(
        isinstance(exchange, list) and len(exchange) == 2 for exchange in history
    )
    if not is_pairs:
        raise BadRow(
            "history is no list of [prompt, response]",
            "Correct it, or set text.data.rename to {history: metadata}",
        )
    turns = []
    for asked, said in history:
        turns += [Turn(USER, text_of(asked, "history")), Turn(ASSISTANT, text_of(said, "history"))]
    return turns


def _with_row_keys(turns: list[Turn], row: Keyed) -> list[Turn]:
    """Add a system message, and the last response's reasoning, that lie beside the turns."""
    if not turns:
        return turns
    key = row.first(*_SYSTEM_KEYS)
    if key and turns[0].role != SYSTEM:
        system = text_of(row.take(key), key)
        turns = [Turn(SYSTEM, system), *turns] if system.strip() else turns
    elif key and row.peek(key) == turns[0].content:
        row.take(key)
    key = row.first(*REASONING_KEYS)
    last = turns[-1]
    if key and isinstance(row.peek(key), str) and last.role == ASSISTANT and not last.reasoning:
        reasoning = row.take(key)
        turns = [*turns[:-1], last._replace(reasoning=reasoning if reasoning.strip() else "")]
    return turns


def _variables(row: Keyed) -> Variables:
    """Return what a row gives the chat template beside its turns."""
    options = from_json(row.take(_OPTIONS_KEY), _OPTIONS_KEY) or {}
    if not isinstance(options, dict):
        raise BadRow(f"{_OPTIONS_KEY} holds no keys and values", "Correct it")
    variables = {key: value for key, value in options.items() if value is not None}
    reserved = sorted(_NO_OPTIONS & set(variables))
    if reserved:
        raise BadRow(f"{_OPTIONS_KEY} sets {reserved[0]}, which is no option", "Remove that key")
    tools = read_tools(row.take(*(key for key in TOOL_KEYS if is_schemas(row.peek(key)))))
    if tools:
        variables["tools"] = tools
    documents = row.peek("documents")
    if documents and isinstance(documents, list) and all(isinstance(d, dict) for d in documents):
        variables["documents"] = row.take("documents")
    return variables


def _documents(
    turns: list[Turn], variables: Variables, settings: DataSettings, notes: list[str]
) -> list[str | Corrupt | None]:
    """Return a conversation's document, which is None if a prompt or every response is blank."""
    if not turns:
        return [None]
    if not settings.chat:
        said = [turn for turn in turns if turn_text(turn)]
        return [whole_characters(str(Conversation(said, variables)))]
    if all(turn.role != ASSISTANT for turn in turns):
        raise BadRow(f"no turn has the role {ASSISTANT}", f"Add one, {OR_AS_TEXT}")
    said = _said(turns)
    if not said:
        return [None]
    if not any(turn.is_trained for turn in said):
        notes.append(_ALL_CONTEXT)
        return []
    if len(said) < len(turns):
        notes.append(_TURNS_DROPPED)
    if any(turn.is_context for turn in said):
        notes.append(_SOME_CONTEXT)
    if settings.flatten_turns:
        said, variables = flattened(said, variables)
    conversation = Conversation(said, variables)
    try:
        whole = whole_characters(stored_line(conversation))
    except TypeError:  # Parquet can hold dates and bytes
        raise BadRow("its tools or calls hold what JSON cannot", "Store them as JSON") from None
    return [whole if isinstance(whole, Corrupt) else conversation]


def _said(turns: list[Turn]) -> list[Turn]:
    """Return the turns up to the last response, without blank ones. A tool's result may be blank.

    Nothing is returned if a prompt is blank, or if no response has a prompt.
    """
    turns = list(turns)
    while turns and not (turns[-1].role == ASSISTANT and turn_text(turns[-1]).strip()):
        turns.pop()
    if any(turn.role == USER and not turn.content.strip() for turn in turns):
        return []
    said = [turn for turn in turns if turn.role == TOOL or turn_text(turn).strip()]
    return said if len(said) > 1 else []
