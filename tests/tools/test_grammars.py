"""Made-up schemas, conversations and answers. Each is refused with our own error, or comes out right."""

import json

import jsonschema
import numpy as np
import referencing
from hypothesis import event, given, settings
from hypothesis import strategies as st

from substrate.backends.contract import SampleRequest
from substrate.core.errors import RequestError, SubstrateError
from substrate.core.generation import Conversation, Delta, GenerateRequest, Message, Sampling, join_deltas
from substrate.core.tools import Tool, ToolCall, ToolChoice
from tests.support.damage import ODD_VALUES, edited
from tests.support.schemas import CASES, check_ending, record, reply_in, spelling_of
from tests.support.scripted import FAMILIES

WIDTH = 264
KEYWORDS = [
    *("type", "enum", "const", "$ref", "$defs", "anyOf", "oneOf", "allOf", "not", "items", "prefixItems", "format"),
    *("properties", "required", "additionalProperties", "patternProperties", "minProperties", "maxProperties"),
    *("minimum", "exclusiveMaximum", "multipleOf", "minLength", "minItems", "pattern", "x-guidance"),
]
WORDS = [*KEYWORDS, "object", "array", "string", "integer", "number", "null", "#", "#/properties", "uuid4", 2, 3]
SCHEMAS = st.sampled_from(list(CASES.values())).flatmap(lambda x: edited(x, ODD_VALUES | st.sampled_from(WORDS)))
CLOSERS = [*b'"}]', 257, 263]  # which the made-up model favours, so that its answers end


def answer(reader, request, random, begun=()):
    """The text and the calls of a model that writes `begun`, and then whatever its masks allow.

    None if it goes on, or fails the check at its end.
    """
    reply, vocabulary, parts, begun = (
        reply_in(form := reader.form_for(request, [62], WIDTH), reader),
        reader.vocabulary,
        [],
        [*begun],
    )
    for _ in range(400):
        reply.prepare(on_the_loop=False)
        draw = reply.shape(SampleRequest(0, Sampling()))
        mask = np.ones(WIDTH) if draw.allowed is None else np.unpackbits(draw.allowed.view(np.uint8), bitorder="little")
        allowed = sorted(set(np.flatnonzero(mask).tolist()).difference(*draw.banned)) or [0]
        favoured = [each for each in (*CLOSERS, 260) if each in allowed and random.random() < 0.4]
        token = begun.pop(0) if begun and begun[0] in allowed else random.choice(favoured or allowed)
        ends = token in vocabulary.ends
        parts.append(reply.add(None, b"") if ends else reply.add(token, spelling_of(reader).output(token, first=False)))
        if ends or reply.is_whole:
            try:
                check_ending(form, reply, parts)
            except SubstrateError as error:
                assert error.code == "schema_mismatch"
                return None
            (whole,) = join_deltas(Delta(0, "", calls=each.calls) for each in parts)
            return b"".join(each.text for each in parts) + reply.rest(), whole.calls
    return None


def check(value, schema):
    """An edit may leave a schema that the standard gives no meaning."""
    validator = jsonschema.Draft202012Validator
    if validator(validator.META_SCHEMA).is_valid(schema):
        event("validated")
        validator(schema, registry=referencing.Registry()).validate(value)


@settings(max_examples=100)
@given(SCHEMAS, st.randoms(use_true_random=True))
def test_a_schema_is_refused_or_every_answer_fits_it(readers, schema, random):
    try:
        said = answer(readers["plain"], GenerateRequest("m", ("x",), schema=json.dumps(schema)), random)
    except RequestError as error:
        assert error.code == "invalid_schema"
    else:
        if said:
            check(json.loads(said[0]), schema)


@settings(max_examples=60)
@given(st.sampled_from(list(FAMILIES)), st.lists(SCHEMAS, min_size=1, max_size=2), st.data())
def test_in_every_dialect_a_call_names_a_tool_and_fits_its_parameters(readers, family, schemas, data):
    schemas = {f"f-{index}": record(name=each) for index, each in enumerate(schemas)}
    strict, required, parallel = (data.draw(st.booleans()) for _ in range(3))
    chat = Conversation((), tuple(Tool(name, None, json.dumps(each), strict) for name, each in schemas.items()))
    request = GenerateRequest("m", (chat,), tool_choice=ToolChoice(tuple(schemas), required, parallel))
    dialect = readers[family].template.dialect
    opener = [*dialect.openers(list(schemas)), *dialect.channels.calls][0]
    begun = readers[family].vocabulary.encode(opener, framed=False)
    try:
        said = answer(readers[family], request, data.draw(st.randoms(use_true_random=True)), begun)
    except RequestError as error:
        assert error.code == "invalid_schema" and strict
        return
    if said:
        assert len(said[1]) == 1 or (parallel and said[1])
        for call in said[1]:
            inner = (schema := schemas[call.name])["properties"]["name"]
            definitions = {"$defs": inner["$defs"]} if isinstance(inner, dict) and "$defs" in inner else {}
            check(json.loads(call.arguments), schema | definitions if strict else {"type": "object"})


TEXTS = st.sampled_from(["", "x", "{", '{"a": 1}', "null", "[" * 2000, "1" * 5000, '{"a": 1e999}', "{{ 7 }}", "\0"])
CALLS = st.lists(st.builds(ToolCall, TEXTS, st.just("f"), TEXTS), max_size=2).map(tuple)
MESSAGES = st.one_of(
    st.builds(Message, st.sampled_from(["system", "user"]), TEXTS),
    st.builds(Message, st.just("assistant"), TEXTS, calls=CALLS, reasoning=st.none() | TEXTS),
    st.builds(Message, st.just("tool"), st.just("result-of-a-tool"), call_id=TEXTS),
)


@given(st.sampled_from(list(FAMILIES)), st.lists(MESSAGES, min_size=1, max_size=5), st.booleans())
def test_a_conversation_is_refused_or_keeps_every_result(readers, family, messages, has_tools):
    try:
        text = readers[family].template.render(Conversation(tuple(messages), (Tool("f"),) * has_tools))
    except RequestError as error:
        assert error.param == "messages"
    else:
        assert text.count("result-of-a-tool") == sum(each.role == "tool" for each in messages)
