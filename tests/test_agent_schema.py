"""The forms of action that a server's /schema describes, as pydantic writes them."""

import json
from random import Random

import pytest

from kilnline.branches.agent.actions import ActionForm
from kilnline.branches.agent.openenv.schema import form_from
from kilnline.core.errors import KilnlineError

TEXT = {"type": "string"}
SIDE = {"$ref": "#/$defs/Side"}


def form_of(required, field="message", **fields):
    schema = {
        "$defs": {"Side": {"enum": ["left", "right"], "type": "string"}},
        "additionalProperties": False,
        "properties": {"metadata": {"type": "object"}, **fields},
        "required": required,
    }
    return form_from(schema, field)


@pytest.mark.parametrize("schema", [None, {}, {"properties": {"metadata": {}}}])
def test_without_fields_the_text_goes_where_the_params_say(schema):
    assert form_from(schema, "move") == ActionForm("move")


def test_a_message_stays_plain_text_beside_optional_fields():
    form = form_of(["message"], message=TEXT, loud={"type": "boolean"})
    assert form.of_written("{hello") == {"message": "{hello"}
    assert not form.choices() and not form.instruction()


def test_an_enum_is_listed():
    form = form_of(["side"], side=SIDE)
    assert form.choices() == ["left", "right"] and form.of_listed("left") == {"side": "left"}


def test_several_small_fields_are_listed_together():
    steps = {"type": "integer", "exclusiveMinimum": 0, "maximum": 2}
    form = form_of(["steps"], steps=steps, side={"anyOf": [SIDE, {"type": "null"}]})
    expected = [{"steps": n, "side": side} for n in (1, 2) for side in ("left", "right", None)]
    assert [form.of_listed(choice) for choice in form.choices()] == expected
    assert form.of_listed(2) == {"steps": 2}  # as an observation's legal_actions may list it


def test_open_fields_are_written_as_json_and_checked():
    share = {"type": "number", "minimum": 0.2, "maximum": 0.4}
    count = {"type": "integer", "maximum": -1}
    form = form_of(["side", "say"], side=SIDE, say=TEXT, share=share, count=count)
    assert not form.choices() and '"left", "right"' in form.instruction()
    for seed in range(20):
        drawn = form.draw(Random(seed), ["word"])
        assert form.of_written(drawn) == json.loads(drawn)
    right = '{"side": "left", "say": "hi"}'
    assert form.of_written(right) == {"side": "left", "say": "hi"}
    wrong = ["left", "[]", right.replace("left", "up"), right.replace("}", ', "share": NaN}')]
    assert [form.of_written(text) for text in wrong] == [None] * 4


def test_a_lone_number_is_sent_as_a_number():
    form = form_of(["column"], column={"type": "integer"})
    assert [form.of_written(text) for text in (" 3", "three")] == [{"column": 3}, None]


@pytest.mark.parametrize(
    ("field", "side", "message"),
    [
        ("sid", SIDE, "no field 'sid', but 'side'"),
        ("side", {"enum": 3}, r"invalid at '\$\.properties\.side\.enum'"),
        ("side", {"$ref": "#/$defs/Gone"}, "refers to .*Gone"),
    ],
)
def test_a_wrong_field_or_schema_is_named(field, side, message):
    with pytest.raises(KilnlineError, match=message):
        form_of(["side"], field, side=side).of_written("left")
