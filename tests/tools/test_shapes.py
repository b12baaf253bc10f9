"""What a grammar lets a model write, and what it does not, for the schemas that people and their libraries send."""

import datetime
import enum
import itertools
import json
import uuid
from typing import Literal

import jsonschema
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from substrate.backends.contract import SampleRequest
from substrate.core.errors import SubstrateError
from substrate.core.generation import Conversation, GenerateRequest, Sampling
from substrate.core.tools import Tool, ToolChoice
from substrate.tasks.generate.grammar.patterns import regular_parts
from tests.support.schemas import FLAG, WORD, check_ending, record, reply_in

NUMBER = {"type": "integer"}
KINDS = "tool", "strict", "answer"
FORBIDDEN, MISMATCH = "the mask forbids it", "the check refuses it"


def form_of(reader, schema, kind):
    if kind == "answer":
        return reader, reader.form_for(GenerateRequest("m", ("x",), schema=json.dumps(schema)), [62], 264)
    chat = Conversation((), (Tool("f", None, json.dumps(schema), strict=kind == "strict"),))
    return reader, reader.form_for(
        GenerateRequest("m", (chat,), tool_choice=ToolChoice(("f",), True, False)), [62], 264
    )


def outcome(asked, value):
    """What the caller gets from a model that tries to write this value, or this JSON text, a byte at a time."""
    (reader, form), all_parts = asked, []
    text = value.decode() if isinstance(value, bytes) else json.dumps(value, ensure_ascii=False)
    text = f'<tool_call>{{"name": "f", "arguments": {text}}}</tool_call>' if form.calls else text
    reply, said = reply_in(form, reader), b""
    for token in (*text.encode(), None):
        if token is None and reply.is_whole:
            break
        reply.prepare(on_the_loop=False)
        word, bit = divmod(257 if token is None else token, 32)
        if not int(reply.shape(SampleRequest(0, Sampling())).allowed[word]) >> bit & 1:
            return FORBIDDEN
        all_parts.append(parts := reply.add(token, b"" if token is None else bytes([token])))
        said += "".join(each.arguments for each in parts.calls).encode() + parts.text
    try:
        check_ending(form, reply, all_parts)
    except SubstrateError as error:
        assert error.code == "schema_mismatch"
        return MISMATCH
    return json.loads(said)


LINES = record(["end", "start"], end=NUMBER, path=WORD, start=NUMBER)
NAMES = st.sampled_from(["a", "b", "ab", 'é"'])
SCALARS = st.sampled_from([NUMBER, FLAG, {}, {"enum": [1, "x", {"a": 1, "b": [2]}]}, {"type": "integer", "minimum": 1}])
VALUES = st.recursive(
    st.sampled_from([0, 1, True, "x", {"b": [2], "a": 1}]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=4),
    max_leaves=5,
)


def around(inner):
    counts = st.integers(0, 3)
    of_objects = {"required": st.lists(NAMES, unique=True, max_size=2), "additionalProperties": st.booleans() | inner}
    of_objects |= {"minProperties": counts, "maxProperties": counts}
    of_lists = {"items": inner, "prefixItems": st.lists(inner, min_size=1, max_size=2), "minItems": counts}
    return st.one_of(
        st.fixed_dictionaries({"properties": st.dictionaries(NAMES, inner, min_size=1)}, optional=of_objects),
        st.fixed_dictionaries({"type": st.just("array")}, optional=of_lists | {"maxItems": counts}),
        st.dictionaries(st.sampled_from(["allOf", "anyOf"]), st.lists(inner, min_size=1, max_size=2), min_size=1),
    )


def orders(value):
    """It, with its objects' members in every order."""
    if isinstance(value, list):
        return map(list, itertools.product(*map(orders, value)))
    if isinstance(value, dict):
        inner = [dict(zip(value, each, strict=True)) for each in itertools.product(*map(orders, value.values()))]
        return (dict(each) for one in inner for each in itertools.permutations(one.items()))
    return [value]


def has_few_orders(value):
    return len(list(orders(value))) <= 6


@settings(max_examples=60)
@given(st.recursive(SCALARS, around, max_leaves=5), st.lists(VALUES.filter(has_few_orders), min_size=4, max_size=4))
def test_a_tool_that_is_not_strict_takes_just_what_json_schema_does(readers, part, values):
    form = form_of(readers["plain"], schema := record(["v"], v=part), "tool")
    for arguments in ({"v": value} for value in values):
        is_taken = any(outcome(form, each) == arguments for each in orders(arguments))
        assert is_taken == jsonschema.Draft202012Validator(schema).is_valid(arguments)


@pytest.mark.parametrize("kind", KINDS)
def test_no_order_costs_a_property_at_any_depth_and_a_required_one_is_never_left_out(readers, kind):
    schema = record(reads={"type": "array", "items": {"allOf": [{"$ref": "#/$defs/x"}]}}) | {"$defs": {"x": LINES}}
    form = form_of(readers["plain"], schema, kind)
    for lines in orders({"path": "c.txt", "start": 10, "end": 20}):
        assert outcome(form, {"reads": [lines]}) == {"reads": [lines]}
    for wrong in (b'{"start": 1}', b'{"path": "a", "end": "1"}', b'{"path": "a", "end": 1, "end": 2}'):
        assert outcome(form, b'{"reads": [%b]}' % wrong) == FORBIDDEN


@pytest.mark.parametrize("count", [2, 70])
def test_required_properties_keep_their_order_and_get_no_others_except_in_a_tool_that_is_not_strict(readers, count):
    whole = {f"n{number}": number for number in range(count)}
    tool, *others = (form_of(readers["plain"], record(**dict.fromkeys(whole, NUMBER)), x) for x in KINDS)
    for value in ({"n1": 1} | whole, whole | {"more": [1]}):
        assert [outcome(form, value) for form in (tool, *others)] == [value, FORBIDDEN, FORBIDDEN]
    assert [outcome(form, whole) for form in others] == [whole, whole]
    assert outcome(tool, dict(list(whole.items())[:-1])) == FORBIDDEN


def wide(count, **more):
    return {"properties": {f"n{at}": NUMBER for at in range(count)}, "additionalProperties": False} | more


def numbered(*places):
    return dict.fromkeys((f"n{at}" for at in places), 1)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("count", [47, 70, 1000])
def test_no_listed_name_can_be_begun_twice_however_many_there_are(readers, kind, count):
    form = form_of(readers["plain"], wide(count, type="object", required=["n1"]), kind)
    value = numbered(46, 44, count - 5, 1, count - 2, 0, count - 1)
    assert outcome(form, value) == value
    for name in value:
        assert outcome(form, b'%b, "%b": 1}' % (json.dumps(value)[:-1].encode(), name.encode())) == FORBIDDEN


def test_a_lone_optional_property_is_counted(readers):
    assert outcome(form_of(readers["plain"], wide(1, minProperties=1), "answer"), numbered(0)) == numbered(0)
    schema = record(a=NUMBER) | {"additionalProperties": NUMBER, "minProperties": 2, "maxProperties": 2}
    form = form_of(readers["plain"], schema, "answer")
    assert outcome(form, {"a": 1, "b": 1}) == {"a": 1, "b": 1}
    assert outcome(form, {"a": 1}) == outcome(form, {"a": 1, "b": 1, "c": 1}) == FORBIDDEN


def test_a_wide_object_is_led_into_no_dead_end(readers):
    form = form_of(readers["plain"], wide(70, minProperties=68), "answer")
    for value in (numbered(*range(49, 70), *range(49)), numbered(*range(67), 69)):
        assert outcome(form, value) == value
    assert outcome(form, numbered(69, *range(69))) == outcome(form, numbered(*range(67))) == FORBIDDEN


def test_what_a_model_copies_from_a_tools_definition_is_no_argument_and_ends_the_call(readers):
    form = form_of(readers["plain"], record(["name"], city=WORD, name=WORD), "tool")
    assert outcome(form, {"city": "Rome", "name": "x", "types": 1, "type": None}) == {
        "city": "Rome",
        "name": "x",
        "types": 1,
    }
    assert outcome(form, {"city": "Rome", "type": "string"}) == outcome(form, {"x": 1, "city": "Rome"}) == FORBIDDEN
    inviting = form_of(readers["plain"], record(city=WORD) | {"additionalProperties": True}, "tool")
    assert outcome(inviting, {"city": "Rome", "type": "string"}) == {"city": "Rome", "type": "string"}


@pytest.mark.parametrize(
    ("part", "good", "bad"),
    [
        ({"type": "object", "properties": None, "required": None}, {"x": 1}, 1),
        ({"type": "object", "properties": []}, {}, []),
        (record(x={"$ref": "#/$defs/X"}) | {"$defs": {"X": WORD}}, {"x": "a"}, {"x": 1}),
        ({"type": "int"}, 1, "1"),
        ({"type": "STRING", "nullable": True}, None, 1),
        ({"type": "array", "items": WORD, "enum": ["x", "y"]}, ["y"], ["z"]),
        ({"type": "string", "enum": [1, 2]}, 2, 3),
        ({"type": "array", "items": [NUMBER, WORD], "additionalItems": False}, [1, "a"], [1, "a", 2]),
        ({"type": "integer", "minimum": 0, "exclusiveMinimum": True}, 1, 0),
        ({"type": "object", "properties": {"x": {"type": "integer", "required": True}}}, {"x": 1}, {}),
        ({"type": "integer", "minimum": 2, "maximum": 1}, 2, "2"),
        ({"type": "string", "pattern": "("}, "a", 1),
        ({"type": "string", "pattern": "^" + "a?" * 2000 + "$"}, "a" * 30, None),
        ({"type": "date", "$ref": "other.json", "maxLength": "9", "items": 7}, "a", None),
        ({"enum": list(range(50_001))}, 5, None),
        (False, 1, None),
    ],
    ids=range(16),
)
def test_a_tool_in_any_dialect_is_served_and_held_to_what_can_be_understood(readers, part, good, bad):
    form = form_of(readers["plain"], record(a=part), "tool")
    assert (outcome(form, {"a": good}), outcome(form, {})) == ({"a": good}, FORBIDDEN)
    assert bad is None or outcome(form, {"a": bad}) == FORBIDDEN


def test_where_llguidance_gives_up_halfway_only_a_strict_tool_fails(readers):
    """Once `a` has begun, over 2,000 things could come next."""
    schema = record(a={"anyOf": [record(**{str(number): {}}) for number in range(2100)]}, b=NUMBER)
    arguments, form = {"a": {"7": 1}, "b": 2}, form_of(readers["plain"], schema, "tool")
    assert (outcome(form, arguments), outcome(form, {"a": {"7": 1}})) == (arguments, FORBIDDEN)
    with pytest.raises(SubstrateError, match="too complex to follow"):
        outcome(form_of(readers["plain"], schema, "strict"), arguments)


Colour = enum.Enum("Colour", {"red": "red", "blue": "blue"})
DECIMAL = {"anyOf": [{"type": "number"}, WORD | {"pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}]}  # pydantic 2.12's
EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"  # zod's


@pytest.mark.parametrize("kind", ["strict", "answer"])
@pytest.mark.parametrize(
    ("part", "good", "forbidden", "mismatched"),
    [
        (set[Colour], [["blue", "red"], []], [["red", "red"]], []),
        (set[int], [[2, 1]], [["1"]], [[1, 1]]),
        (dict[Literal["x", "y"], int], [{"y": 1, "x": 2}, {}], [{"z": 1}], []),
        (dict[Colour, int], [{"blue": 1}], [{"z": 1}], []),
        (DECIMAL, ["-1.50", 2], ["1x"], ["-."]),
        (datetime.date, ["2024-02-29", "2000-02-29"], ["2023-02-29", "1900-02-29", "0000-01-01"], []),
        (datetime.datetime, ["2024-02-29T23:59:59.5+01:00"], ["2023-02-29T00:00:00Z", "2024-01-01T00:00:60Z"], []),
        (pydantic.UUID4, [str(uuid.UUID(int=1, version=4))], [str(uuid.UUID(int=1, version=1))], []),
        (pydantic.Base64Str, ["aGk="], ["aGk"], []),
        (Literal[2**60 + 1], [2**60 + 1], [2**60], []),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, [2**62 + 1], [2**63], []),
        ({"type": "string", "format": "email", "pattern": EMAIL}, ["a.b@c.de"], ["a b@c.de", "a"], []),
        ({"type": "string", "pattern": EMAIL}, ["a.b@c.de"], ["a@c"], ["a..b@c.de"]),
        ({"type": "string", "pattern": r"^(?=.*\d)[\w-.]{3}$"}, ["a-1"], ["a-b", "1"], []),
        ({"type": "string", "pattern": r"^(a|b)\1\b"}, ["aa"], ["c"], ["ab"]),
        ({"type": "string", "format": "json-pointer"}, ["/a"], [1], ["a"]),
        ({"oneOf": [NUMBER, {"type": "number", "maximum": 5}]}, [7, 1.5], ["a"], [1]),
        ({"type": "string", "not": {"const": "a"}}, ["b"], [1], ["a"]),
        (
            record(x=FLAG) | {"if": record(x={"const": True}), "then": record(y=FLAG)},
            [{"x": True, "y": True}],
            [],
            [{"x": True}],
        ),
        ({"patternProperties": {"^x": FLAG}}, [{"x1": True}], [{"x1": 1}], []),
        ({"type": "object", "propertyNames": {"maxLength": 1}, "minProperties": 2}, [{"a": 1, "b": 2}], [{"a": 1}], []),
    ],
    ids=range(21),
)
def test_what_the_grammar_cannot_enforce_is_checked_at_the_end(readers, kind, part, good, forbidden, mismatched):
    schema = record(a=part) if isinstance(part, dict) else pydantic.create_model("M", a=(part, ...)).model_json_schema()
    form = form_of(readers["plain"], schema, kind)
    expected = [{"a": each} for each in good] + [FORBIDDEN] * len(forbidden) + [MISMATCH] * len(mismatched)
    assert [outcome(form, {"a": each}) for each in (*good, *forbidden, *mismatched)] == expected


def test_a_date_is_taken_just_if_the_calendar_has_it(readers):
    form = form_of(readers["plain"], {"type": "string", "format": "date"}, "answer")
    for year, month, day in itertools.product((1900, 2000, 2023, 2024), range(1, 13), (28, 29, 30, 31)):
        exists = (datetime.date(year, month, 1) + datetime.timedelta(day - 1)).month == month
        assert (outcome(form, f"{year}-{month:02}-{day}") != FORBIDDEN) == exists


def test_no_object_has_a_name_twice_however_it_is_spelled(readers):
    form = form_of(readers["plain"], {"type": "object"}, "answer")
    assert outcome(form, value := {"a": {"a": ["a", "a"], 'a"': 1}, "ab": "a"}) == value
    assert outcome(form, b'{"a": [{"b": 1, "c": 1, "b": 2}]}') == outcome(form, b'{"a": {}, "a": 2}') == FORBIDDEN
    assert outcome(form, b'{"a": 1, "\\u0061": 2}') == MISMATCH
    assert outcome(form, b'{"a": "caf\\u00e9 \\ud83d\\ude00"}') == {"a": "café 😀"}


def test_a_look_ahead_in_one_alternative_binds_no_other():
    assert regular_parts(r"^(?=.*[(]x)a.*|b\(?=") == [r"^a.*|b\(?="]
