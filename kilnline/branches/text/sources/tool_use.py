"""The tools of a conversation and the calls of them, in the form that chat templates take."""

import itertools
from collections.abc import Mapping
from typing import Any

from kilnline.branches.text.sources.keyed import BadRow, Keyed, from_json, is_structure
from kilnline.core.errors import Wording
from kilnline.tokens.turns import (
    SYSTEM,
    TOOL,
    USER,
    Call,
    Turn,
    Variables,
    reasoning_block,
    turn_text,
    variables_text,
)

TOOL_KEYS = ("tools", "functions")
ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_CALL_METADATA = ("type", "status")
_TO_READ_IT = "text.data.rename can give it a usual name, such as arguments"
_CALL_FIX = 'Write a call as in {"name": "f", "arguments": {"x": 1}}'


def is_schemas(value: Any) -> bool:
    """Whether a row's tools are meant as schemas. Mere names or prose are just another key."""
    return all(map(is_structure, value)) if isinstance(value, list) else is_structure(value)


def read_tools(value: Any) -> list[dict[str, Any]]:
    """Return JSON schemas as OpenAI's API has them. ShareGPT's rows give only each function."""
    tools = []
    for tool in _listed(value, "tools"):
        if not isinstance(tool, dict):
            raise BadRow("a tool is no JSON object", "Give tools as a list of JSON schemas")
        if "function" not in tool and "name" in tool:
            function = {key: item for key, item in tool.items() if key != "type"}
            if "input_schema" in function:  # Anthropic's name
                function["parameters"] = function.pop("input_schema")
            tool = {"type": "function", "function": function}
        tools.append(tool)
    return tools


def read_calls(value: Any, rename: Mapping[str, str], notes: list[str]) -> list[Call]:
    """Read one call or a list of them, either of which may be a string of JSON."""
    return [_call(call, rename, notes) for call in _listed(value, "a tool call")]


def _listed(value: Any, name: str) -> list[Any]:
    value = from_json(value, name)
    if value is None:
        return []
    return [from_json(item, name) for item in value] if isinstance(value, list) else [value]


def _call(call: Any, rename: Mapping[str, str], notes: list[str]) -> Call:
    values = dict(call) if isinstance(call, dict) else {}
    if isinstance(values.get("function"), dict):
        function = values.pop("function")
        values |= {key: value for key, value in function.items() if value is not None}
    keyed = Keyed(values, rename)
    name = keyed.take("name")
    if not (isinstance(name, str) and name.strip()):
        raise BadRow(f"a tool call has no name, but {keyed.described()}", _CALL_FIX)
    arguments = keyed.take(*(key for key in ARGUMENT_KEYS if keyed.peek(key)))
    parsed = from_json(arguments, Wording(f"the arguments' text in the call of {name[:60]!r}"))
    if parsed is None:
        arguments = {}
        for key, value in keyed.rest(_CALL_METADATA).items():
            if value and is_structure(value):
                raise BadRow(
                    f"the call of {name[:60]!r} has no arguments, but {key!r:.60}",
                    f"If that holds them, set text.data.rename to {{{key}: arguments}}",
                )
    elif not isinstance(parsed, dict):
        raise BadRow(f"the arguments in the call of {name[:60]!r} have no names", _CALL_FIX)
    notes += keyed.unread(_CALL_METADATA, _TO_READ_IT, "tool_calls")
    return Call(name, arguments, str(keyed.take("id", "call_id") or ""))


def flattened(turns: list[Turn], variables: Variables) -> tuple[list[Turn], Variables]:
    """Write tools, calls, results and reasoning as the text of turns that any template has."""
    flat: list[Turn] = []
    for is_result, alike in itertools.groupby(turns, lambda turn: turn.role == TOOL):
        if is_result:  # as one turn, since many templates make user and assistant alternate
            results = (f"<tool_response>{turn.content}</tool_response>" for turn in alike)
            flat.append(Turn(USER, "\n".join(results)))
        else:
            flat += map(_flat_turn, alike)
    given = variables_text(variables)
    if given and flat[0].role == SYSTEM:
        flat[0] = Turn(SYSTEM, f"{flat[0].content}\n\n{given}")
    elif given:
        flat.insert(0, Turn(SYSTEM, given))
    options = {key: value for key, value in variables.items() if key not in ("tools", "documents")}
    return flat, options


def _flat_turn(turn: Turn) -> Turn:
    shift = len(reasoning_block(turn))
    masked = tuple((start + shift, end + shift) for start, end in turn.masked)
    return turn._replace(content=turn_text(turn), reasoning="", calls=(), masked=masked)


def has_merged_keys(arrow_type: Any) -> bool:
    """Whether a column stores calls' arguments or tools' parameters as structs, and not as JSON."""
    return any(f"{key}: struct<" in str(arrow_type) for key in ARGUMENT_KEYS)


def without_merged_keys(value: Any, is_inside: bool) -> Any:
    """Drop the nulls from arguments and parameters that Parquet or Arrow stored as structs.

    A struct has the keys of all rows, so each call would seem to pass those of every other tool.
    `is_inside` says that all of the value reaches the chat template, as a row's tools do.
    """
    if isinstance(value, list):
        return [without_merged_keys(item, is_inside) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: without_merged_keys(item, is_inside or key in ARGUMENT_KEYS)
        for key, item in value.items()
        if item is not None or not is_inside
    }
