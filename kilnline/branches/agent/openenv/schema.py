"""The form of a server's actions, from the JSON Schema that it gives at `GET /schema`."""

import itertools
import json
import math
from random import Random
from typing import Any

from jsonschema import Draft202012Validator
from jsonschema.exceptions import SchemaError
from referencing import Registry
from referencing.exceptions import Unresolvable

from kilnline.branches.agent.actions import MAX_LEGAL_ACTIONS, ActionForm, as_text
from kilnline.branches.agent.data.settings import MESSAGE
from kilnline.branches.agent.replies import as_json
from kilnline.core.errors import KilnlineError

Schema = dict[str, Any]
_DRAWN_SPAN = 9  # of a random number whose range has an open end
_UNTOLD_KEYS = ("title", "additionalProperties")  # of a field's schema, which help no policy
_USUAL_FIX = "Correct the server's action class."


def form_from(schema: Any, field: str) -> ActionForm:
    """Return the form that a schema of actions describes. `field` is agent.data.action_field."""
    if not isinstance(schema, dict):
        return ActionForm(field)
    try:
        Draft202012Validator.check_schema(schema)
    except SchemaError as error:
        raise KilnlineError(
            f"agent.source: its /schema is invalid at {error.json_path!r}. {_USUAL_FIX}"
        ) from None
    fields = _open_fields(schema)
    if not fields:
        return ActionForm(field)
    if field not in fields and field != MESSAGE:
        raise KilnlineError(
            f"agent.data.action_field: the server's actions have no field {field!r}, but "
            f"{', '.join(fields)!r:.200}. Use one of those, or remove the key."
        )
    required = [name for name in fields if name in schema.get("required", ())]
    if field in fields and set(required) <= {field}:
        fields = {field: fields[field]}  # the others keep their defaults
    if field not in fields:
        field = next(iter(required or fields))
    return SchemaForm(field, fields, schema)


class SchemaForm(ActionForm):
    """A policy writes the value of a lone field, or a JSON object if there are several."""

    def __init__(self, field: str, fields: dict[str, Schema], schema: Schema) -> None:
        super().__init__(field)
        self._fields = fields
        self._required = [name for name in fields if name in schema.get("required", ())]
        self._is_object = len(fields) > 1
        self._is_text = not self._is_object and fields[field].get("type", "string") == "string"
        # With an empty registry, a `$ref` to another host is never fetched.
        self._validator = Draft202012Validator(schema, registry=Registry())
        self._choices = self._all_values()

    def names(self) -> list[str]:
        return list(self._fields)

    def choices(self) -> list[Any]:
        return self._choices

    def instruction(self) -> str:
        if self._is_text:
            return ""
        if not self._is_object:
            return f"Answer with a JSON value of this schema: {_told(self._fields[self.field])}"
        lines = ["Answer with a JSON object that has these fields:"]
        for name, field in self._fields.items():
            label = name if name in self._required else f"{name} (optional)"
            lines.append(f"{label}: {_told(field)}")
        return "\n".join(lines)

    def of_listed(self, value: Any) -> dict[str, Any]:
        is_whole = self._is_object and isinstance(value, dict)
        return value if is_whole else {self.field: value}

    def of_written(self, text: str) -> dict[str, Any] | None:
        try:
            value = text if self._is_text else json.loads(text)
            action = as_json(self.of_listed(value))  # Python's parser lets NaN through
        except (ValueError, RecursionError):
            return None
        return action if self._is_valid(action) else None

    def draw(self, rng: Random, words: list[str]) -> str:
        values = {name: _draw(field, rng, words) for name, field in self._fields.items()}
        return as_text(values if self._is_object else values[self.field])

    def _all_values(self) -> list[Any]:
        """List every combination of the fields' values, if each field has only a few."""
        options = []
        for name, field in self._fields.items():
            values = _values(field)
            if values and self._is_object and self._is_valid_field(name, None):
                values = [*values, None]
            options.append(values)
        if math.prod(map(len, options)) > MAX_LEGAL_ACTIONS:
            return []
        values = options[0]
        if self._is_object:
            rows = itertools.product(*options)
            values = [dict(zip(self._fields, row, strict=True)) for row in rows]
        return [value for value in values if self._is_valid(self.of_listed(value))]

    def _is_valid_field(self, name: str, value: Any) -> bool:
        return not any(name in error.path for error in self._errors({name: value}))

    def _is_valid(self, action: dict[str, Any]) -> bool:
        return not self._errors(action)

    def _errors(self, action: dict[str, Any]) -> list[Any]:
        try:
            return list(self._validator.iter_errors(action))
        except Unresolvable as error:
            raise KilnlineError(
                f"agent.source: its /schema refers to {error.ref!r:.200}, which it does not hold. "
                f"{_USUAL_FIX}"
            ) from None


def _open_fields(schema: Schema) -> dict[str, Schema]:
    """Return the fields that a policy decides: all but `metadata` and defaulted constants."""
    fields = {}
    for name, field in schema.get("properties", {}).items():
        field = _simplified(field, schema.get("$defs", {}))
        is_fixed = "const" in field and field.get("default") == field["const"]
        if name != "metadata" and not is_fixed:
            fields[name] = field
    return fields


def _simplified(field: Any, definitions: Schema) -> Schema:
    """Undo pydantic's two wrappers: `anyOf` for an optional type, and `$ref` for an enum."""
    if not isinstance(field, dict):
        return {}  # `true` is a schema that allows anything
    field = dict(field)
    kinds = [kind for kind in field.get("anyOf", ()) if kind != {"type": "null"}]
    if len(kinds) == 1 and isinstance(kinds[0], dict):
        del field["anyOf"]
        field = kinds[0] | field
    definition = definitions.get(field.get("$ref", "").removeprefix("#/$defs/"))
    if isinstance(definition, dict):
        del field["$ref"]
        field = definition | field
    return field


def _values(field: Schema) -> list[Any]:
    """Return all of a field's values but null, or none if they are too many to list."""
    if "const" in field:
        return [field["const"]]
    if "enum" in field:
        return [value for value in field["enum"] if value is not None]
    if field.get("type") == "boolean":
        return [False, True]
    low, high = _whole_bounds(field)
    if field.get("type") != "integer" or low is None or high is None:
        return []
    return list(range(low, high + 1)) if high - low < MAX_LEGAL_ACTIONS else []


def _whole_bounds(field: Schema) -> tuple[int | None, int | None]:
    """Return the least and the greatest whole number that a field allows, or None if unbounded."""
    low = math.ceil(field["minimum"]) if "minimum" in field else None
    high = math.floor(field["maximum"]) if "maximum" in field else None
    if "exclusiveMinimum" in field:
        low = math.floor(field["exclusiveMinimum"]) + 1
    if "exclusiveMaximum" in field:
        high = math.ceil(field["exclusiveMaximum"]) - 1
    return low, high


def _draw(field: Schema, rng: Random, words: list[str]) -> Any:
    values = _values(field)
    if values:
        return rng.choice(values)
    match field.get("type"):
        case "integer":
            return rng.randint(*sorted(map(round, _span(*_whole_bounds(field)))))
        case "number":
            low = field.get("minimum", field.get("exclusiveMinimum"))
            high = field.get("maximum", field.get("exclusiveMaximum"))
            return float(f"{rng.uniform(*_span(low, high)):.3g}")
        case "array":
            return []
        case "object":
            return {}
    return rng.choice(words)


def _span(low: float | None, high: float | None) -> tuple[float, float]:
    """Close the open ends of a range, to draw from it."""
    if low is None:
        low = 0 if high is None else high - _DRAWN_SPAN
    if high is None:
        high = low + _DRAWN_SPAN
    return low, high


def _told(field: Schema) -> str:
    return as_text({key: value for key, value in field.items() if key not in _UNTOLD_KEYS})
