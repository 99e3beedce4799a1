"""A tokenizer's chat template, given turns in the form that this very template expects."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

from kilnline.core.errors import KilnlineError, Wording
from kilnline.tokens.bpe import as_transformers, options_of
from kilnline.tokens.turns import (
    ASSISTANT,
    END_OF_REASONING,
    SYSTEM,
    TOOL,
    USER,
    Call,
    Turn,
    Variables,
    as_json,
)

# For a tokenizer that has none. It needs no new token, so it suits any trained model. It writes a
# turn as `turn_text` does.
PLAIN_TEMPLATE = (
    "{{ bos_token }}"
    "{% if tools %}{{ 'tools:\\n' }}"
    "{% for tool in tools %}{{ tool | tojson }}{{ '\\n' }}{% endfor %}{% endif %}"
    "{% for message in messages %}{{ message['role'] + ':\\n' }}"
    "{% if message['reasoning_content'] %}"
    "{{ '<think>\\n' + message['reasoning_content'] + '\\n</think>\\n\\n' }}{% endif %}"
    "{{ message['content'] or '' }}"
    "{% for call in message['tool_calls'] or [] %}"
    "{{ '\\n' if message['content'] or not loop.first else '' }}"
    "{{ '<tool_call>{\"name\": ' }}{{ call['function']['name'] | tojson }}"
    "{{ ', \"arguments\": ' }}{{ call['function']['arguments'] | tojson }}{{ '}</tool_call>' }}"
    "{% endfor %}"
    "{{ eos_token if message['role'] == 'assistant' else '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant:\\n' }}{% endif %}"
)
FLATTEN = "text.data.flatten_turns"

# Trial turns, from which the template's habits are learnt. No template has these words of its own.
ASKED = Turn(USER, "kq-asked")
ANSWERED = Turn(ASSISTANT, "kq-answered")
ARGUMENT = "kq-argument"
CALLED = Turn(ASSISTANT, "", calls=(Call("look", {"place": ARGUMENT}, "call00001"),))
RETURNED = Turn(TOOL, "kq-returned", name="look", call_id="call00001")
INSTRUCTED = Turn(SYSTEM, "kq-instructed")


class ChatTemplate:
    """Renders turns with transformers' `apply_chat_template`."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._renderer = as_transformers(tokenizer)
        self._renderer.split_special_tokens = False  # also where PLAIN_TEMPLATE only stands in
        self._source = options_of(tokenizer).get("chat_template") or PLAIN_TEMPLATE
        self.is_plain = self._source == PLAIN_TEMPLATE
        # Some templates of multimodal models take content only as a list of parts.
        self._wants_parts = False
        if ASKED.content not in self.trial([ASKED, ANSWERED]):
            self._wants_parts = True
            self._wants_parts = ASKED.content in self.trial([ASKED, ANSWERED])

    def render(self, turns: Sequence[Turn], variables: Variables, *, is_open: bool = False) -> str:
        """Return the conversation's text. An open one ends with the prompt for a response."""
        return self._apply(turns, variables, add_generation_prompt=is_open, tokenize=False)

    def tokenize(self, turns: Sequence[Turn], variables: Variables, *, is_open: bool) -> list[int]:
        return self._apply(turns, variables, add_generation_prompt=is_open, return_dict=False)

    def trial(self, turns: Sequence[Turn], *, is_open: bool = False) -> str:
        """Return the conversation's text, which is empty if the template refuses it."""
        try:
            return self.render(turns, {}, is_open=is_open)
        except KilnlineError:
            return ""

    def adapted(self, turns: Sequence[Turn]) -> list[Turn]:
        """Return the turns with their system message and their calls as the template takes them."""
        if len(turns) > 1 and turns[0].role == SYSTEM and not self._has_system:
            joined = turns[1]._replace(content=f"{turns[0].content}\n\n{turns[1].content}")
            if joined.role == USER:
                turns = [joined, *turns[2:]]
        return [turn._replace(calls=tuple(map(self._adapted_call, turn.calls))) for turn in turns]

    def _adapted_call(self, call: Call) -> Call:
        if isinstance(call.arguments, str):
            is_taken = str in self._argument_types
            return call if is_taken else call._replace(arguments=call.parsed_arguments())
        is_taken = dict in self._argument_types
        return call if is_taken else call._replace(arguments=as_json(call.arguments))

    @cached_property
    def doubles_reasoning(self) -> bool:
        """Whether the template adds an empty think block to a response that has one in its text."""
        response = ANSWERED._replace(content=f"<think>kq-thought{END_OF_REASONING}kq-answered")
        written = self.trial([ASKED, response]).partition(ASKED.content)[2]
        return written.count(END_OF_REASONING) > 1

    @cached_property
    def _has_system(self) -> bool:
        return INSTRUCTED.content in self.trial([INSTRUCTED, ASKED, ANSWERED])

    @cached_property
    def _argument_types(self) -> tuple[type, ...]:
        """The types that a call's arguments may have.

        Most templates take a mapping, and would quote a string of JSON once more. A few take only
        the string, and fail on a mapping or write it as Python does.
        """
        (call,) = CALLED.calls
        serialised = CALLED._replace(calls=(call._replace(arguments=as_json(call.arguments)),))
        from_mapping = self.trial([ASKED, CALLED])
        from_string = self.trial([ASKED, serialised])
        if from_string == from_mapping:
            return (dict, str)
        if ARGUMENT not in from_mapping or repr(call.arguments) in from_mapping:
            return (str,)
        return (dict,)

    def _apply(self, turns: Sequence[Turn], variables: Variables, **options: bool) -> Any:
        messages = [self._message(turn) for turn in turns]
        try:
            return self._renderer.apply_chat_template(
                messages, chat_template=self._source, **variables, **options
            )
        except MemoryError:
            raise
        except Exception as error:  # a template is a program, and can raise anything
            fix = "Correct or remove such conversations"
            if variables.get("tools") or any(turn.calls or turn.role == TOOL for turn in turns):
                fix += f", or set {FLATTEN} to true to write tools and their calls as text"
            reason = " ".join(str(error).split())[:200]
            raise KilnlineError(
                f"the model's chat template refuses {described(turns)} ({reason}). {fix}."
            ) from None

    def _message(self, turn: Turn) -> dict[str, Any]:
        """Templates test which keys a message has, so it gets none that would be empty."""
        content = [{"type": "text", "text": turn.content}] if self._wants_parts else turn.content
        optional = {
            "reasoning_content": turn.reasoning,
            "tool_calls": [_tool_call(call) for call in turn.calls],
            "name": turn.name,
            "tool_call_id": turn.call_id,
        }
        given = {key: value for key, value in optional.items() if value}
        return {"role": turn.role, "content": content, **given}


def _tool_call(call: Call) -> dict[str, Any]:
    called = {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}
    return {"id": call.id, **called} if call.id else called


def described(turns: Sequence[Turn]) -> Wording:
    """Name a conversation in a message. Its line is no longer known, but its words can be found."""
    roles = ", ".join(turn.role for turn in turns[:8])
    asked = next((turn.content for turn in turns if turn.role == USER), "")
    return f"the conversation that asks {asked[:60]!r}, with the roles {roles}"
