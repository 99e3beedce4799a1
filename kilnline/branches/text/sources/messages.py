"""One message of a conversation, as OpenAI, TRL, axolotl, LLaMA-Factory and ShareGPT write it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from kilnline.branches.text.data.settings import DataSettings
from kilnline.branches.text.sources.keyed import BadRow, Keyed, usual_name
from kilnline.branches.text.sources.tool_use import ARGUMENT_KEYS, read_calls
from kilnline.core.errors import Wording
from kilnline.core.unread import holds_text, unread_note
from kilnline.tokens.turns import ASSISTANT, SYSTEM, TOOL, USER, Call, Turn, as_json

ROLE_KEYS = ("role", "from")
CONTENT_KEYS = ("content", "value", "text", "refusal")
CALL_KEYS = ("tool_calls", "function_call", "function_calls")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
OR_AS_TEXT = Wording("or set text.data.chat to false to train on conversations as plain text")
_WEIGHT_KEYS = ("weight", "loss_weight", "train", "training", "trainable", "loss", "loss_mask")
_DETAIL_KEYS = ("train_detail", "training_detail")  # axolotl's ranges of characters
_CALLING_ROLES = ("function_call", "tool_call")  # such a message's text is the call, as JSON
_ROLES = {
    **dict.fromkeys((SYSTEM, "developer"), SYSTEM),
    **dict.fromkeys((USER, "human", "prompter"), USER),
    **dict.fromkeys((ASSISTANT, "gpt", "chatgpt", "ai", "bot", "model"), ASSISTANT),
    **dict.fromkeys(_CALLING_ROLES, ASSISTANT),
    **dict.fromkeys((TOOL, "function", "observation", "ipython"), TOOL),
    **dict.fromkeys(("tool_response", "function_response"), TOOL),
}
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal", "tool_response")
_REASONING_PARTS = ("reasoning", "thinking")
_CALL_PARTS = ("tool_call", "tool_use")
_METADATA = ("type", "status", "annotations", "signature", "cache_control")
_TO_READ_IT = "text.data.rename can give it a usual name, such as content or reasoning_content"
_TO_FOLLOW_IT = "if false or 0 there means no loss, text.data.rename can give it the name train"
_FLAGS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


@dataclass
class _Content:
    """What the parts of a message's content add up to."""

    text: str = ""
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    masked: list[tuple[int, int]] = field(default_factory=list)


def read_messages(
    messages: list[Any], settings: DataSettings, inside: str, notes: list[str]
) -> list[Turn]:
    """Return the turns of the messages under the key `inside`, and add unread keys to `notes`."""
    separate = (own for message in messages for own in _with_results_apart(message))
    return [_turn(message, settings, inside, notes) for message in separate]


def _with_results_apart(message: Any) -> list[Any]:
    """Make a message of each tool's result. Anthropic's API has them as parts of a prompt."""
    parts = message.get("content") if isinstance(message, dict) else None
    if not isinstance(parts, list) or "tool_result" not in map(_part_type, parts):
        return [message]
    results = []
    others = []
    for part in parts:
        if _part_type(part) == "tool_result":
            results.append(part | {"role": TOOL, "tool_call_id": part.get("tool_use_id")})
        else:
            others.append(part)
    return [*results, message | {"content": others}] if others else results


def _turn(message: Any, settings: DataSettings, inside: str, notes: list[str]) -> Turn:
    keyed = Keyed(message if isinstance(message, dict) else {}, settings.rename)
    given_role = keyed.take(*ROLE_KEYS)
    if given_role is None:
        raise BadRow(
            f"a turn has no role, but {keyed.described()}",
            "Add one, or name its keys in text.data.rename, as in {speaker: role, said: content}",
        )
    role = _role(str(given_role), settings)
    said = keyed.take(*CONTENT_KEYS)
    if usual_name(str(given_role)) in _CALLING_ROLES and not isinstance(said, list):
        content = _calling_content(said, settings, notes)
    elif role == TOOL and _is_data(said):
        content = _Content(as_json(said))
    else:
        content = _content(said, settings, f"{inside}.content", notes)
    turn = Turn(role, content.text, name=text_of(keyed.take("name"), "a turn's name"))
    if role == TOOL:
        turn = turn._replace(call_id=text_of(keyed.take("tool_call_id"), "tool_call_id"))
    if role == ASSISTANT:
        turn = _response(turn, keyed, content, settings, notes)
        if turn.is_trained:
            notes += _unread_flags(keyed, inside)
    elif content.calls or content.reasoning:
        raise BadRow(f"a turn of the role {role} has reasoning or a call", "Move it to a response")
    elif any(as_flag(keyed.peek(key)) for key in _WEIGHT_KEYS[2:]):
        notes.append("conversations that ask for a loss on a prompt, which only responses get")
    if not (any(map(keyed.has, CONTENT_KEYS)) or turn.calls or turn.reasoning):
        _refuse_unread_words(keyed)
    notes += keyed.unread(_METADATA, _TO_READ_IT, inside)
    return turn


def _refuse_unread_words(keyed: Keyed) -> None:
    """A turn without content would pass for a blank one, though another key has its words."""
    for key, value in keyed.rest(_METADATA).items():
        if holds_text(value):
            raise BadRow(
                f"a turn has no content, but {keyed.described()}",
                f"Name its key in text.data.rename, as in {{{key}: content}}",
            )


def _unread_flags(keyed: Keyed, inside: str) -> list[str]:
    """Trainers have many names for the flag that takes a response out of the loss."""
    return [
        unread_note(f"{inside}.{key}", _TO_FOLLOW_IT, "rows with a response's flag under")
        for key, value in keyed.rest(_METADATA).items()
        if isinstance(value, bool) or value == 0
    ]


def text_of(value: Any, name: str) -> str:
    """Return a string or a number as text. A null is empty."""
    if value is None:
        return ""
    if type(value) not in (str, int, float):
        raise BadRow(f"{name} holds no text, but {value!r:.60}", "Correct it")
    return str(value)


def as_flag(value: Any) -> bool | None:
    """Read true or false, 1 or 0, also from a table's cell. Return None for anything else."""
    return _FLAGS.get(str(value).strip().lower())


def is_role(value: Any) -> bool:
    return isinstance(value, str) and usual_name(value) in _ROLES


def _role(given: str, settings: DataSettings) -> str:
    renamed = {usual_name(own): usual for own, usual in settings.rename.items()}
    name = usual_name(renamed.get(usual_name(given), given))
    if name in _ROLES:
        return _ROLES[name]
    if not settings.chat:
        return given
    # Under a misspelt role, a response would be left out of the loss without a word.
    raise BadRow(
        f"a turn has the role {given[:80]!r}",
        f"Make it {SYSTEM}, {USER}, {ASSISTANT} or {TOOL}, there or in text.data.rename, "
        f"{OR_AS_TEXT}",
    )


def _response(
    turn: Turn, keyed: Keyed, content: _Content, settings: DataSettings, notes: list[str]
) -> Turn:
    """Add what only a response has: its reasoning, its calls, and what of it gets no loss."""
    reasoning = content.reasoning or text_of(keyed.take(*REASONING_KEYS), "the reasoning")
    calls = (*content.calls, *read_calls(keyed.take(*CALL_KEYS), settings.rename, notes))
    turn = turn._replace(reasoning=reasoning if reasoning.strip() else "", calls=calls)
    if not _is_trained(keyed):
        return turn._replace(is_context=True)
    details = keyed.take(*_DETAIL_KEYS)
    masked = content.masked if details is None else _outside_details(details, len(turn.content))
    is_all_masked = masked and sum(end - start for start, end in masked) == len(turn.content)
    if is_all_masked and not (turn.reasoning or calls):
        return turn._replace(is_context=True)
    return turn._replace(masked=tuple(masked))


def _is_trained(keyed: Keyed) -> bool:
    if as_flag(keyed.take("masked")):  # torchtune's flag is the other way round
        return False
    for key in _WEIGHT_KEYS:
        weight = keyed.take(key)
        if weight is not None and as_flag(weight) is None:
            raise BadRow(
                f"a turn's {key} is {weight!r:.40}, but a response either has a loss or has none",
                "Make it 1 or 0",
            )
        if as_flag(weight) is False:
            return False
    return True


def _outside_details(details: Any, length: int) -> list[tuple[int, int]]:
    """Return the ranges that axolotl's `train_detail` leaves out. Its ranges include their ends."""
    try:
        trained = sorted(
            (int(detail["begin_offset"]), int(detail["end_offset"]) + 1)
            for detail in details
            if detail["train"]
        )
    except (TypeError, KeyError, ValueError, OverflowError):
        raise BadRow(
            "a turn's train_detail cannot be read",
            "Give each range a begin_offset, an end_offset and train",
        ) from None
    masked = []
    position = 0
    for start, end in [*trained, (length, length)]:
        if position < min(start, length):
            masked.append((position, min(start, length)))
        position = max(position, end)
    return masked


def _is_data(said: Any) -> bool:
    """Whether a tool's result is JSON of its own, and not text or a list of parts."""
    if isinstance(said, list):
        return not said or not all(_part_type(part) in _TEXT_PARTS for part in said)
    return isinstance(said, dict | bool)


def _part_type(part: Any) -> str | None:
    return str(part["type"]) if isinstance(part, Mapping) and part.get("type") else None


def _calling_content(said: Any, settings: DataSettings, notes: list[str]) -> _Content:
    """LLaMA-Factory lets a block of reasoning stand before the JSON of a call."""
    reasoning = ""
    if isinstance(said, str) and said.lstrip().startswith("<think>"):
        reasoning, _, said = said.lstrip().removeprefix("<think>").partition("</think>")
    return _Content(reasoning=reasoning.strip(), calls=read_calls(said, settings.rename, notes))


def _content(said: Any, settings: DataSettings, inside: str, notes: list[str]) -> _Content:
    if not isinstance(said, list | dict):
        return _Content(text_of(said, "a turn's content"))
    content = _Content()
    for part in said if isinstance(said, list) else [said]:
        if isinstance(part, str):
            content.text += part
            continue
        keyed = Keyed(part if isinstance(part, dict) else {}, settings.rename)
        _add_part(content, keyed, settings, notes)
        notes += keyed.unread(_METADATA, _TO_READ_IT, inside)
    return content


def _add_part(content: _Content, part: Keyed, settings: DataSettings, notes: list[str]) -> None:
    kind = str(part.take("type") or "text")
    if kind in _CALL_PARTS:
        call = part.take("value", "text", "function")
        if call is None:
            call = {key: part.take(key) for key in ("id", "name", *ARGUMENT_KEYS)}
        content.calls += read_calls(call, settings.rename, notes)
        return
    if kind not in (*_TEXT_PARTS, *_REASONING_PARTS):
        raise BadRow(
            f"a turn has a part of the type {kind[:40]!r}, and only text can be trained on",
            "Remove such parts",
        )
    keys = (*CONTENT_KEYS, *_REASONING_PARTS)
    if not any(map(part.has, keys)):
        raise BadRow(
            f"a part of a turn has no text, but {part.described()}",
            "Name its key in text.data.rename, as in {body: text}",
        )
    said = part.take(*keys)
    text = as_json(said) if isinstance(said, dict) else text_of(said, Wording("a part of a turn"))
    if kind in _REASONING_PARTS:
        content.reasoning += text
        return
    if not _is_trained(part):
        content.masked.append((len(content.text), len(content.text) + len(text)))
    content.text += text
