"""Twenty JSON schemas of the kinds that applications send, each with a question that calls for it."""

import asyncio
import functools

import jsonschema

from substrate.core.generation import Delta
from substrate.core.requests import Usage
from substrate.tasks.generate.grammar.checks import Endings


def record(optional=(), **properties):
    return {"type": "object", "properties": properties, "required": [x for x in properties if x not in optional]}


def text(most=40, **more):
    return {"type": "string", "maxLength": most, **more}


def whole(least, most):
    return {"type": "integer", "minimum": least, "maximum": most}


def some(items, most=3, least=1):
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


def one_of(*values):
    return {"enum": list(values)}


FLAG, WORD = {"type": "boolean"}, {"type": "string"}
SHARE = {"type": "number", "minimum": 0, "maximum": 1, "multipleOf": 0.25}
_TREE = record(["children"], label=text(12), children=some({"$ref": "#/$defs/leaf"}, 2))
_SHAPES = [record(kind={"const": "circle"}, radius=whole(1, 99)), record(kind={"const": "square"}, side=whole(1, 99))]

CASES = {
    "Name a person and their age.": record(name=WORD, age={"type": "integer"}),
    "Which city is the capital of France?": record(city=WORD, country=WORD),
    "Is 'I love it' positive?": record(sentiment=one_of("positive", "neutral", "negative"), confidence=SHARE),
    "List some fruits.": some(text(20), 5, 2),
    "Is water wet?": FLAG,
    "SampledToken a colour.": one_of("red", "grün", "青", 7, None),
    "Give a part number.": record(part={"type": "string", "pattern": "^[A-Z]{3}-[0-9]{4}$"}),
    "When is the meeting?": record(day={"type": "string", "format": "date"}, minutes=whole(5, 120)),
    "Describe a server.": record(address={"type": "string", "format": "ipv4"}, port=whole(1, 65535), tls=FLAG),
    "Make an id.": record(id={"type": "string", "format": "uuid"}),
    "Write an order of tools.": record(lines=some(record(item=text(20), count=whole(1, 50))), express=FLAG),
    "Give an address.": record(["flat"], street=text(), flat=whole(1, 99), town=record(name=text(20), code=text(8))),
    "Who owns the car, if anybody?": record(owner={"anyOf": [text(20), {"type": "null"}]}, sold=FLAG),
    "Describe a shape.": {"oneOf": _SHAPES},
    "Give a tree of animals.": _TREE | {"$defs": {"leaf": record(label=text(12))}},
    "Give a point and its name.": some(False, 3, 3) | {"prefixItems": [whole(-90, 90), whole(-180, 180), text(15)]},
    "Give a small matrix.": some(some(whole(0, 9), 3, 3), 3, 3),
    "Rate a film.": {"allOf": [record(title=text(30)), record(stars=whole(1, 5))], "maxProperties": 2},
    "Summarise the water cycle.": record(summary=text(200, minLength=20), keywords=some(text(15))),
    "Report a fault on line 3.": record(line=whole(1, 9), severity=one_of(1, 2, 3), note={"type": ["string", "null"]}),
}


def asking(question, seed):
    """The fields of a chat request."""
    wanted = {"type": "json_schema", "json_schema": {"name": "answer", "schema": CASES[question]}}
    messages = [{"role": "user", "content": f"{question} Answer briefly, in JSON."}]
    return {"messages": messages, "response_format": wanted, "seed": seed, "temperature": 0.7, "max_tokens": 1000}


def check(question, answer):
    jsonschema.validate(answer, CASES[question], format_checker=jsonschema.FormatChecker())


@functools.cache
def spelling_of(reader):
    return reader.vocabulary.spelling(264)


def reply_in(form, reader):
    return form.replies(lambda form: form.lexicon(spelling_of(reader)))()


def check_ending(form, reply, parts):
    """As the engine does, and then the front end."""

    async def finish():
        text, calls = b"".join(each.text for each in parts), [x for each in parts for x in each.calls]
        return [each async for each in check([Delta(0, text.decode(), (), "stop", calls=tuple(calls))], Usage())]

    reply.check_whole(is_stopped=False)
    if check := Endings.for_form(form, ()):
        asyncio.run(finish())
