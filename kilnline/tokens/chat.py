"""Conversations as tokens. The tokenizer's chat template decides what they are.

The tokens are those of `apply_chat_template` for the whole conversation. This module only works
out which of them get a loss: what follows the template's prompt for a response, up to the token
that ends the turn.
"""

import bisect
import os
import re
from collections import Counter
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

from tokenizers import Tokenizer

from kilnline.core.errors import KilnlineError, Wording
from kilnline.tokens.bpe import options_of, special_ids
from kilnline.tokens.chat_template import (
    ANSWERED,
    ARGUMENT,
    ASKED,
    CALLED,
    FLATTEN,
    INSTRUCTED,
    RETURNED,
    ChatTemplate,
    described,
)
from kilnline.tokens.landmarks import (
    CONTENT,
    REASONING,
    Marked,
    call_piece,
    guarded,
    has_inline_reasoning,
    with_landmarks,
    without_landmarks,
)
from kilnline.tokens.turns import END_OF_REASONING, TOOL, Turn, Variables

_UNFINISHED_TAG = re.compile(r"<[^<>\s]*\Z")
_TO_KEEP_IT = Wording(f"to keep it as text, set {FLATTEN} to true")
_SPELLINGS_NOTE = Wording(
    "conversations that spell a token which delimits turns, kept as ordinary text"
)

_TWO_BLOCKS_NOTE = Wording(
    "responses that get a second think block, since the chat template does not look for one in "
    "their content (move the reasoning to the turn's reasoning_content)"
)


class Encoded(NamedTuple):
    ids: list[int]
    is_scored: list[bool]  # in a conversation: the responses, each with the token that ends it


class _Layout(NamedTuple):
    """A rendered conversation: its tokens, and where they and its turns lie in its text."""

    turns: list[Turn]
    marked_turns: list[Turn]  # with their landmarks
    variables: Variables
    marked: Marked
    ids: list[int]
    starts: list[int]  # of each token, in characters
    stops: list[int]


class ChatFormat:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._template = ChatTemplate(tokenizer)
        self._plain = tokenizer  # which reads the spelling of a special token as text
        self._whole = Tokenizer.from_str(tokenizer.to_str())  # which reads it as that token
        self._whole.post_processor = None  # it may trim offsets
        self._added = tokenizer.get_added_tokens_decoder()
        self._eos = special_ids(tokenizer)[2]

        last = self._tokens_between([ASKED, ANSWERED], ANSWERED.content)
        again = Turn(ASKED.role, RETURNED.content)
        earlier = self._tokens_between([ASKED, ANSWERED, again], ANSWERED.content, again.content)
        is_eos_in_both = self._eos in last and self._eos in earlier
        # The token that ends the last response. A few templates end earlier ones with another.
        self.end = self._eos if is_eos_in_both else self._first_control(last)
        self._ends = {self.end} if self.end in earlier else {self.end, self._first_control(earlier)}

    @cached_property
    def ends(self) -> set[int]:
        """The tokens that end a response, be it text or a call."""
        before_result = self._tokens_between(
            self._template.adapted([ASKED, CALLED, RETURNED]), ARGUMENT, RETURNED.content
        )
        if not self._ends.isdisjoint(before_result):
            return self._ends
        closing = self._tokens_between(self._template.adapted([ASKED, CALLED]), ARGUMENT)
        if not self._ends.isdisjoint(closing):
            return self._ends
        candidates = [*reversed(closing), *before_result]
        return self._ends | {next(filter(self._is_special, candidates), self.end)}

    @cached_property
    def delimiters(self) -> set[int]:
        """The special tokens that begin and end turns. In a turn's words, they are only text.

        Otherwise a message could end its own turn. Tags for reasoning are not among them, since a
        response may well write those itself.
        """
        turns = self._template.adapted([INSTRUCTED, ASKED, ANSWERED, ASKED])
        written = self._token_ids(self._template.trial(turns, is_open=True))
        if self._template.is_plain:  # no special token has a meaning in its turns
            written = list(self._added)
        tokens = filter(self._is_special, {*written, *self.ends, *special_ids(self._plain)})
        return {token for token in tokens if "think" not in self._added[token].content.lower()}

    def encode(
        self,
        turns: Sequence[Turn],
        variables: Variables | None = None,
        notes: Counter[str] | None = None,
    ) -> Encoded:
        """Return a conversation's tokens, and count in `notes` what the template leaves out."""
        layout = self._laid_out(turns, variables or {})
        if notes is not None:
            notes.update(self._notes(layout))
        is_scored = [False] * len(layout.ids)
        is_closed = True
        for number, turn in enumerate(layout.turns):
            if turn.is_trained:
                first = self._first_token(layout, number)
                stop, has_end = self._stop_token(layout, number)
                is_scored[first:stop] = [True] * (stop - first)
                for at in _masked_tokens(layout, number):
                    is_scored[at] = False
                is_closed = has_end or number < len(layout.turns) - 1
        encoded = self._with_spellings_as_text(layout, is_scored)
        if is_closed:
            return encoded
        # This template ends the last response with no token, so nothing would tell it to stop.
        return Encoded([*encoded.ids, self._eos], [*encoded.is_scored, True])

    def prompt(self, turns: Sequence[Turn], variables: Variables | None = None) -> list[int]:
        """Return the tokens that the model continues with its next response."""
        layout = self._laid_out(turns, variables or {}, is_open=True)
        return self._with_spellings_as_text(layout, [False] * len(layout.ids)).ids

    def as_written(self, turns: Sequence[Turn], variables: Variables) -> list[Turn]:
        """Return the turns without the pieces that the template leaves out.

        Many drop the reasoning of earlier responses. Its bytes must not count in bits per byte.
        """
        layout = self._laid_out(turns, variables)
        ends = layout.marked.ends
        return [
            _as_written(turn, ends[number]) if turn.is_trained else turn
            for number, turn in enumerate(layout.turns)
        ]

    def _laid_out(
        self, turns: Sequence[Turn], variables: Variables, *, is_open: bool = False
    ) -> _Layout:
        """Render a conversation with landmarks, and check that they have changed no token."""
        turns = self._template.adapted(turns)
        expected = self._template.tokenize(turns, variables, is_open=is_open)
        guarded_turns, guarded_variables = guarded((turns, variables), self._spellings)
        # A template may look for words at the end of a prompt, which a landmark there would hide.
        for responses_only in (False, True):
            marked_turns = with_landmarks(guarded_turns, responses_only=responses_only)
            rendered = self._template.render(marked_turns, guarded_variables, is_open=is_open)
            marked = without_landmarks(rendered)
            if not responses_only:
                _require_every_turn(turns, marked)
            encoding = self._whole.encode(marked.text, add_special_tokens=False)
            if encoding.ids == expected:
                offsets = encoding.offsets
                starts = [start for start, _ in offsets]
                stops = [stop for _, stop in offsets]
                return _Layout(
                    turns, marked_turns, guarded_variables, marked, expected, starts, stops
                )
        raise KilnlineError(
            f"the responses cannot be found among the tokens that apply_chat_template gives for "
            f"{described(turns)}, since the model's chat template rewrites them. Remove such "
            "conversations, or set text.data.chat to false to train on them as plain text."
        )

    def _first_token(self, layout: _Layout, number: int) -> int:
        """Return the place of a response's first token."""
        start = self._response_start(layout, number)
        at = bisect.bisect_right(layout.stops, start)
        # The last token of the prompt may swallow white space that the response begins with.
        rest = layout.marked.text[start : layout.stops[at]]
        return at + 1 if layout.ids[at] in self._added and rest.isspace() else at

    def _response_start(self, layout: _Layout, number: int) -> int:
        """Return the character at which the template's prompt for this response ends.

        Templates write earlier turns differently once later ones follow, so the prompt is compared
        with the whole text only from the last landmark that both have.
        """
        text = layout.marked.text
        own_end = min(layout.marked.ends[number].values())
        if number == 0:  # a greeting has no prompt
            return max(0, own_end - len(layout.turns[0].content.strip()))
        earlier = layout.marked_turns[:number]
        prompt = without_landmarks(self._template.render(earlier, layout.variables, is_open=True))
        shared = [
            (place, prompt.ends[turn][piece])
            for turn in prompt.ends
            for piece, place in layout.marked.ends.get(turn, {}).items()
            if piece in prompt.ends[turn] and place <= own_end
        ]
        in_text, in_prompt = max(shared, default=(0, 0))
        opening = prompt.text[in_prompt:]
        matched = os.path.commonprefix([opening, text[in_text:own_end]])  # noqa: RUF071
        if matched != opening:  # such as a prompt that ends in <think>, before another tag
            matched = _UNFINISHED_TAG.sub("", matched)
        return in_text + len(matched)

    def _stop_token(self, layout: _Layout, number: int) -> tuple[int, bool]:
        """Return the place after a response's last token, and whether that token ends a turn."""
        marked = layout.marked
        words_end = max(marked.ends[number].values())
        following = marked.ends.get(number + 1)
        limit = min(following.values()) if following else len(marked.text)
        after_words = bisect.bisect_right(layout.stops, words_end)
        for at in range(after_words, bisect.bisect_left(layout.starts, limit)):
            if layout.ids[at] in self.ends and not _is_guarded(layout, at):
                return at + 1, True
        if number + 1 < len(layout.turns):  # it goes on until the next turn's words begin
            next_words = layout.turns[number + 1].content.strip()
            limit = marked.text.find(next_words, words_end, limit)
        last_words = bisect.bisect_left(layout.starts, words_end)
        return max(last_words, bisect.bisect_right(layout.stops, limit)), False

    def _with_spellings_as_text(self, layout: _Layout, is_scored: list[bool]) -> Encoded:
        if not layout.marked.guards:
            return Encoded(layout.ids, is_scored)
        encoded = Encoded([], [])
        for at, token in enumerate(layout.ids):
            ids = [token]
            if _is_guarded(layout, at):
                spelling = layout.marked.text[layout.starts[at] : layout.stops[at]]
                ids = self._plain.encode(spelling, add_special_tokens=False).ids
            encoded.ids.extend(ids)
            encoded.is_scored.extend([is_scored[at]] * len(ids))
        return encoded

    def _notes(self, layout: _Layout) -> list[str]:
        notes = [_SPELLINGS_NOTE] if layout.marked.guards else []
        for number, turn in enumerate(layout.turns):
            if number in layout.marked.ends and turn.is_trained:
                notes += _left_out(turn, layout.marked.ends[number])
                if has_inline_reasoning(turn) and self._template.doubles_reasoning:
                    notes.append(_TWO_BLOCKS_NOTE)
        for name in ("tools", "documents"):
            if name in layout.variables and self._ignores(name, layout):
                fix = f"to keep them as text, set {FLATTEN} to true"
                notes.append(
                    Wording(f"conversations whose {name} the chat template leaves out ({fix})")
                )
        return notes

    def _ignores(self, name: str, layout: _Layout) -> bool:
        others = {key: value for key, value in layout.variables.items() if key != name}
        try:
            rendered = self._template.render(layout.marked_turns, others)
        except KilnlineError:
            return False
        return without_landmarks(rendered).text == layout.marked.text

    @cached_property
    def _spellings(self) -> re.Pattern[str]:
        spellings = sorted(self._added[token].content for token in self.delimiters)
        return re.compile("|".join(map(re.escape, spellings)) or "(?!)")

    def _tokens_between(self, turns: list[Turn], words: str, next_words: str = "") -> list[int]:
        """Return the tokens that follow some words of a trial conversation."""
        text = self._template.trial(turns).partition(words)[2]
        return self._token_ids(text.partition(next_words)[0] if next_words else text)

    def _token_ids(self, text: str) -> list[int]:
        return self._whole.encode(text, add_special_tokens=False).ids

    def _is_special(self, token: int) -> bool:
        return token in self._added and self._added[token].special

    def _first_control(self, tokens: list[int]) -> int:
        """Return the first special token, or else the first added one, or else the end token."""
        added = [token for token in tokens if token in self._added]
        visible = [token for token in added if self._added[token].content.strip()]
        return [*filter(self._is_special, visible), *visible, self._eos][0]


@lru_cache(maxsize=1)
def chat_format(tokenizer: Tokenizer) -> ChatFormat:
    """Return a tokenizer's format, which takes a while to work out, and keep the latest."""
    return ChatFormat(tokenizer)


def turn_tokens(tokenizer: Tokenizer) -> set[int]:
    """Return the added tokens that a tokenizer's chat template writes, if it has one."""
    template = options_of(tokenizer).get("chat_template")
    if not template:
        return set()
    added = tokenizer.get_added_tokens_decoder()
    named = {
        at for at, token in added.items() if token.content.strip() and token.content in template
    }
    return named | chat_format(tokenizer).ends


def _is_guarded(layout: _Layout, at: int) -> bool:
    return any(layout.starts[at] < place < layout.stops[at] for place in layout.marked.guards)


def _masked_tokens(layout: _Layout, number: int) -> list[int]:
    """Return the places of the tokens that overlap a response's ranges without a loss."""
    turn = layout.turns[number]
    content_end = layout.marked.ends[number].get(CONTENT)
    if content_end is None:
        return []
    words = turn.content.rstrip()
    offset = content_end - len(words)
    places: list[int] = []
    for start, end in turn.masked:
        first = bisect.bisect_right(layout.stops, offset + start)
        places += range(first, bisect.bisect_left(layout.starts, offset + min(end, len(words))))
    return places


def _require_every_turn(turns: Sequence[Turn], marked: Marked) -> None:
    """Refuse a conversation whose calls, or one of whose turns, the template would drop."""
    as_text = f"set {FLATTEN} to true to write tools and their calls as text"
    for number, turn in enumerate(turns):
        pieces = marked.ends.get(number, {})
        if any(call_piece(at) not in pieces for at in range(len(turn.calls))):
            raise KilnlineError(
                f"the model's chat template leaves out a tool call of {described(turns)}. Choose "
                f"a checkpoint whose template has tool calls, or {as_text}."
            )
        if not pieces:
            fix = as_text if turn.role == TOOL else "give them another role"
            raise KilnlineError(
                f"the model's chat template leaves out turns of the role {turn.role!r}, as in "
                f"{described(turns)}. Remove them, or {fix}."
            )


def _left_out(turn: Turn, pieces: dict[str, int]) -> list[str]:
    """Return a note for each piece of a response that the template did not write."""
    notes = []
    if (turn.reasoning or has_inline_reasoning(turn)) and REASONING not in pieces:
        notes.append(
            Wording(
                "responses whose reasoning the chat template leaves out (many keep only the last; "
                f"for one that knows no reasoning, set {FLATTEN} to true)"
            )
        )
    if turn.content.strip() and CONTENT not in pieces:
        notes.append(
            Wording(
                "responses whose text beside a tool call the chat template leaves out "
                f"({_TO_KEEP_IT})"
            )
        )
    return notes


def _as_written(turn: Turn, pieces: dict[str, int]) -> Turn:
    if CONTENT not in pieces:
        turn = turn._replace(content="", masked=())
    if REASONING not in pieces:
        turn = turn._replace(reasoning="")
        if has_inline_reasoning(turn) and not turn.masked:
            turn = turn._replace(content=turn.content.partition(END_OF_REASONING)[2].lstrip())
    return turn
