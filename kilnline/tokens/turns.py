"""The turns of a conversation, and how they read as plain text."""

import json
from typing import Any, NamedTuple

SYSTEM = "system"
USER = "user"
ASSISTANT = "assistant"
TOOL = "tool"
END_OF_REASONING = "</think>"

# What a chat template is given beside the turns: `tools`, `documents` and options of its own.
Variables = dict[str, Any]


class Call(NamedTuple):
    """A response's call of a tool."""

    name: str
    arguments: dict[str, Any] | str  # a string holds JSON, as in OpenAI's API
    id: str = ""

    def parsed_arguments(self) -> Any:
        return json.loads(self.arguments) if isinstance(self.arguments, str) else self.arguments


class Turn(NamedTuple):
    role: str
    content: str
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    name: str = ""  # of the speaker, or of the tool that answers
    call_id: str = ""  # of the call that a tool answers
    is_context: bool = False  # a response that gets no loss
    masked: tuple[tuple[int, int], ...] = ()  # ranges of `content` that get no loss

    @property
    def is_trained(self) -> bool:
        return self.role == ASSISTANT and not self.is_context


def turn_text(turn: Turn) -> str:
    """Return all that a turn says, with its reasoning and its calls in the usual tags."""
    lines = [turn.content] if turn.content else []
    for call in turn.calls:
        called = as_json({"name": call.name, "arguments": call.parsed_arguments()})
        lines.append(f"<tool_call>{called}</tool_call>")
    return reasoning_block(turn) + "\n".join(lines)


def reasoning_block(turn: Turn) -> str:
    return f"<think>\n{turn.reasoning}\n{END_OF_REASONING}\n\n" if turn.reasoning else ""


def trained_text(turn: Turn) -> str:
    """Return a response's text without the ranges that get no loss."""
    content = turn.content
    for start, end in sorted(turn.masked, reverse=True):
        content = content[:start] + content[end:]
    return turn_text(turn._replace(content=content))


def variables_text(variables: Variables) -> str:
    """Return the tools and documents as text, with a line of JSON for each."""
    lines = []
    for name in ("tools", "documents"):
        if variables.get(name):
            lines += [f"{name}:", *map(as_json, variables[name])]
    return "\n".join(lines)


def as_json(value: Any) -> str:
    """Serialise a value as the `tojson` filter of chat templates does."""
    return json.dumps(value, ensure_ascii=False)
