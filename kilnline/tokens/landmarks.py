"""Where each turn's words lie in the text that a chat template writes.

A template may trim, move, quote or drop what it is given, so searching its text for the words would
be a guess. Instead a landmark is put after each piece of each turn, the conversation is rendered,
and the landmarks are taken out again, which leaves their places.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kilnline.tokens.turns import ASSISTANT, END_OF_REASONING, Turn

CONTENT = "content"
REASONING = "reasoning"
_CALL = "call"
_LANDMARK = re.compile(r"@kq-(\d+)-(\w+)@|@kq@")
_GUARD = "@kq@"


class Marked(NamedTuple):
    """A rendered conversation without its landmarks. Places count characters."""

    text: str
    ends: dict[int, dict[str, int]]  # by a turn's number, where each of its pieces ends
    guards: list[int]  # places within the spellings of tokens that are to stay text


def call_piece(number: int) -> str:
    return f"{_CALL}{number}"


def with_landmarks(turns: Sequence[Turn], *, responses_only: bool) -> list[Turn]:
    marked = []
    for number, turn in enumerate(turns):
        is_skipped = responses_only and turn.role != ASSISTANT
        marked.append(turn if is_skipped else _marked_turn(turn, number))
    return marked


def _marked_turn(turn: Turn, number: int) -> Turn:
    def ended(text: str, piece: str) -> str:
        """The landmark goes before any last white space, which the template may trim."""
        words = text.rstrip()
        return f"{words}@kq-{number}-{piece}@{text[len(words) :]}"

    content = turn.content
    if has_inline_reasoning(turn):
        reasoning, tag, answer = content.partition(END_OF_REASONING)
        content = ended(reasoning, REASONING) + tag + answer
    if content.strip() or not (turn.calls or turn.reasoning):
        content = ended(content, CONTENT)
    calls = tuple(
        call._replace(name=ended(call.name, call_piece(at))) for at, call in enumerate(turn.calls)
    )
    reasoning = ended(turn.reasoning, REASONING) if turn.reasoning else ""
    return turn._replace(content=content, reasoning=reasoning, calls=calls)


def has_inline_reasoning(turn: Turn) -> bool:
    """Whether a response's content begins with reasoning, in tags that are not empty."""
    reasoning, tag, _ = turn.content.partition(END_OF_REASONING)
    return turn.role == ASSISTANT and bool(tag) and reasoning.strip() not in ("", "<think>")


def guarded(value: Any, spellings: re.Pattern[str]) -> Any:
    """Return turns or variables with a guard inside each of these spellings in their text."""
    return _map_text(value, lambda text: spellings.sub(_with_guard, text))


def _with_guard(spelling: re.Match[str]) -> str:
    return spelling[0][0] + _GUARD + spelling[0][1:]


def _map_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {_map_text(key, change): _map_text(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_map_text(item, change) for item in value]
        build = getattr(value, "_make", type(value))  # a Turn or a Call stays one
        return build(items)
    return value


def without_landmarks(rendered: str) -> Marked:
    """Take the landmarks and guards out. Of a piece that is written twice, the first counts."""
    ends: dict[int, dict[str, int]] = {}
    guards = []
    removed = 0
    for landmark in _LANDMARK.finditer(rendered):
        place = landmark.start() - removed
        removed += len(landmark[0])
        number, piece = landmark.groups()
        if number is None:
            guards.append(place)
        else:
            ends.setdefault(int(number), {}).setdefault(piece, place)
    return Marked(_LANDMARK.sub("", rendered), ends, guards)
