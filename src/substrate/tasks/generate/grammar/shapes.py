"""Works out the shapes that a schema's values can have: scalars, lists and objects, with `$ref` and `allOf` merged.

llguidance could compile a schema by itself, but only with each object's properties in one order. A model that writes
a later one first could then never write an earlier one. So it is left only the scalars.
"""

import json
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from substrate.tasks.generate.grammar.limits import MAX_EXACT, SchemaCounts, SchemaError
from substrate.tasks.generate.grammar.patterns import SHAPED_FORMATS, regular_parts
from substrate.tasks.generate.grammar.schemas import BOUNDS, TYPES, Schema, target_of, types_of

MAX_COUNTED = 255  # optional properties, under minProperties or maxProperties
_MAX_SET = 40  # values of an enum, of which the grammar remembers the ones that a set has

_NUMERIC = (*BOUNDS, "multipleOf")
_OF_SCALARS = (*_NUMERIC, "minLength", "maxLength", "pattern", "format")
_COMBINING = {"$ref", "$defs", "allOf", "anyOf", "oneOf"}
# These may ask for properties that no `properties` lists.
_CONDITIONAL = {"if", "not", "dependentRequired", "dependentSchemas"}
_ONLY_CHECKED = _CONDITIONAL | {"contains", "unevaluatedItems", "unevaluatedProperties", "patternProperties", "format"}

Probe = Callable[[Schema], str | None]  # why llguidance cannot compile a scalar's schema


@dataclass(eq=False)
class Value:
    shapes: list["Shape"] = field(default_factory=list)
    is_possible: bool = False


@dataclass(frozen=True)
class Scalar:
    schema: str  # for llguidance; that of any value at all is `{}`


@dataclass(frozen=True)
class LongInteger:
    value: int


@dataclass(frozen=True)
class Items:
    first: list[Value]
    rest: Value
    least: int
    most: int | None


@dataclass(frozen=True)
class Member:
    name: str | None  # None in a set
    value: Value
    is_required: bool = False


@dataclass(frozen=True)
class Members:
    """An object, or a list that has each of some values at most once. The counts leave out the required members."""

    brackets: str
    listed: list[Member]
    others: list[tuple[Value | None, Value]]  # names and their values; None is any name that is not listed
    least: int
    most: int | None
    is_ordered: bool = False  # the required members come in the schema's order
    # See `Dialect.echoes`. With some, a listed member comes first, and one ends the object.
    echoes: Collection[str] = ()


Shape = Value | Scalar | LongInteger | Items | Members


class Shapes:
    """`root` has all that fits the schema. Unless `is_exact`, it has more.

    But for a `lenient` schema, an object that lists its properties gets no others unless it says so, since weak models
    invent them for ever. Its required ones keep their order, so that a reason can come before a verdict.
    """

    def __init__(self, schema: Schema, lenient: bool, counts: SchemaCounts, probe: Probe | None) -> None:
        self.is_exact, self._contradiction = True, "its keywords contradict each other, or it nests without end"
        self._schema, self._lenient, self._counts, self._probe = schema, lenient, counts, probe
        self._known: dict[tuple[int, ...], Value] = {}
        self._found: list[tuple[Value, list[Schema], list[list[Any]]]] = []
        self.root = self._value([schema])
        for value, parts, choices in self._found:  # the list grows, so nothing here recurses
            if choices:
                value.shapes = [self._value([branch], parts, choices[1:]) for branch in choices[0]]
            else:
                value.shapes = self._shapes(parts)
            counts.work(len(value.shapes) * (1 + len(parts)))
        self._find_the_possible()

    def end_at(self, echoes: Collection[str]) -> None:
        self.root.shapes = [replace(x, echoes=echoes) if isinstance(x, Members) else x for x in self.root.shapes]

    def _value(self, schemas: Iterable[Any], parts: Sequence[Schema] = (), choices: Sequence[list[Any]] = ()) -> Value:
        """What fits all of `schemas` and `parts`, and a branch of each of the `choices`."""
        if not (merged := self._merged(schemas, parts, choices)):
            return Value()
        if (key := tuple(id(each) for group in merged for each in group)) not in self._known:
            self._known[key] = Value()
            self._found.append((self._known[key], *merged))
        return self._known[key]

    def _merged(
        self, schemas: Iterable[Any], parts: Sequence[Schema] = (), choices: Sequence[list[Any]] = ()
    ) -> tuple[list[Schema], list[list[Any]]] | None:
        parts, choices, seen, waiting = [*parts], [*choices], set(map(id, parts)), [*schemas][::-1]
        while waiting:
            self._counts.work(1)
            if (schema := waiting.pop()) is False:
                return None
            if schema is True or id(schema) in seen:
                continue
            seen.add(id(schema))
            parts += [schema] if schema.keys() - _COMBINING else []
            choices += [schema[name] for name in ("anyOf", "oneOf") if name in schema]
            self.is_exact &= "oneOf" not in schema
            waiting += schema.get("allOf", [])[::-1]
            waiting += [target_of(schema["$ref"], self._schema)] if "$ref" in schema else []
        return parts, choices

    def _shapes(self, parts: list[Schema]) -> list[Shape]:
        if not parts:
            return [Scalar("{}")]
        self.is_exact &= not any(part.keys() & _ONLY_CHECKED for part in parts)
        named = [{*each, *["integer"] * ("number" in each)} for each in _all(parts, "type")]
        types = [name for name in TYPES if all(name in each for each in named)]
        scalars = [name for name in types if name not in ("array", "object")]
        if enums := _all(parts, "enum"):
            return self._constants(enums, parts, scalars)
        shapes = self._scalar(parts, {"type": scalars}) if scalars else []
        shapes += [self._array(parts)] if "array" in types else []
        return shapes + ([self._object(parts)] if "object" in types else [])

    def _constants(self, enums: list[list[Any]], parts: list[Schema], scalars: list[str]) -> list[Shape]:
        self._counts.work(sum(map(len, enums)) // 10)
        others = [set(map(_spelled, each)) for each in enums[1:]]
        values = [value for value in enums[0] if all(_spelled(value) in each for each in others)]
        rest = [{name: x for name, x in part.items() if name != "enum"} for part in parts]
        shapes: list[Shape] = []
        simple = []
        for value in values:
            if isinstance(value, dict | list):
                shapes.append(self._value([_schema_of(value)], rest))
            elif isinstance(value, int) and abs(value) > MAX_EXACT:
                shapes += [LongInteger(value)] * ("integer" in scalars)
                self.is_exact = False
            else:
                simple.append(value)
        return shapes + (self._scalar(parts, {"type": scalars, "enum": simple}) if simple and scalars else [])

    def _scalar(self, parts: list[Schema], base: Schema) -> list[Shape]:
        """If llguidance cannot compile it, the hardest keywords are left to the check, one kind after another."""
        rules = [
            each for part in parts for name in _OF_SCALARS if name in part for each in self._rules(name, part[name])
        ]
        for hardest in (("format",), ("pattern",), _OF_SCALARS, ()):
            schema = base | {"allOf": rules} if rules else base
            if not (fault := self._probe(schema) if self._probe and (rules or "enum" in base) else None):
                return [Scalar(json.dumps(schema))]
            if "Unsatisfiable" in fault and not self._lenient:
                self._contradiction = fault
                return []
            rules, self.is_exact = [each for each in rules if not each.keys() & hardest], False
        return [Scalar(json.dumps({"type": base["type"]}))]

    def _rules(self, name: str, value: Any) -> list[Schema]:
        if name == "format":
            return [{name: SHAPED_FORMATS[value]}] if value in SHAPED_FORMATS else []
        if name == "pattern":
            self._counts.work(len(value) // 20)
            self.is_exact &= (patterns := regular_parts(value)) == [value]
            return [{name: each} for each in patterns]
        if name in BOUNDS and MAX_EXACT < value * (1 if name.endswith("aximum") else -1) <= 2**63:
            return [{name: int(math.nextafter(value, 0))}]  # as a float, an int64's bound is rounded outwards
        if abs(value) > MAX_EXACT:
            self.is_exact = False
            return []
        return [{name: value}]

    def _array(self, parts: list[Schema]) -> Items | Members:
        least, most = max(_all(parts, "minItems"), default=0), min(_all(parts, "maxItems"), default=None)
        length, rest = max(map(len, _all(parts, "prefixItems")), default=0), _all(parts, "items")
        if _all(parts, "uniqueItems"):
            if not length and (values := self._enumerated(rest)) is not None and len(values) <= _MAX_SET:
                members = [Member(None, self._value([*rest, {"enum": [each]}])) for each in values]
                return Members("[]", members, [], least, None if most is None or most >= len(values) else most)
            self.is_exact = False

        def at(place: int, part: Schema) -> Any:
            return first[place] if place < len(first := part.get("prefixItems", ())) else part.get("items", True)

        firsts = [self._value(at(place, part) for part in parts) for place in range(length)]
        return Items(firsts, self._value(rest), least, most)

    def _object(self, parts: list[Schema]) -> Members:
        required = dict.fromkeys(name for names in _all(parts, "required") for name in names)
        names = dict.fromkeys(name for names in _all(parts, "properties") for name in names) | required
        naming = [each for each in _all(parts, "propertyNames") if each not in (True, {"type": ["string"]})]
        if (allowed := self._enumerated(naming)) is not None:
            allowed = dict.fromkeys(each for each in allowed if isinstance(each, str))
            names |= allowed
        self.is_exact &= not naming
        self._counts.work(len(names))

        def schemas_of(name: str | None) -> list[Any]:
            """Whether a listed name matches a pattern is left to the check."""
            unlisted = (True if "patternProperties" in x else x.get("additionalProperties", True) for x in parts)
            own = [part.get("properties", {}).get(name, each) for part, each in zip(parts, unlisted, strict=True)]
            return [*own, allowed is None or name in allowed]

        listed = [Member(name, self._value(schemas_of(name)), name in required) for name in names]
        least, most = max(_all(parts, "minProperties"), default=0), min(_all(parts, "maxProperties"), default=None)
        others: list[tuple[Value | None, Value]] = []
        if allowed is None:
            for pattern, schema in (pair for each in _all(parts, "patternProperties") for pair in each.items()):
                name = self._value([*naming, {"type": ["string"], "pattern": pattern}])
                others.append((name, self._value([schema, *schemas_of(None)])))
            if self._is_open(parts) or (least > len(names) and not others):
                name_or_any = self._value([*naming, {"type": ["string"]}]) if naming else None
                others.append((name_or_any, self._value(_all(parts, "additionalProperties"))))
        least, most = max(least - len(required), 0), None if most is None else most - len(required)
        if max(least, most or 0) > MAX_COUNTED:
            least, most, self.is_exact = min(least, MAX_COUNTED), None, False
        return Members("{}", listed, others, least, most, is_ordered=not self._lenient)

    def _is_open(self, parts: list[Schema]) -> bool:
        if _all(parts, "additionalProperties"):
            return True
        if False in (unevaluated := _all(parts, "unevaluatedProperties")):
            return any(part.keys() & _CONDITIONAL for part in parts)
        lists_them = any(part.get("properties") or part.get("patternProperties") for part in parts)
        return self._lenient or not lists_them or bool(unevaluated) or any(x.keys() & _CONDITIONAL for x in parts)

    def _enumerated(self, schemas: list[Any]) -> Any:
        """The values of an enum to which all that fits them belongs, if there is one."""
        enums = _all(merged[0], "enum") if (merged := self._merged(schemas)) else [[]]
        self._counts.work(len(enums[0]) // 10 if enums else 0)
        return list({_spelled(each): each for each in enums[0]}.values()) if enums else None

    def _find_the_possible(self) -> None:
        """A grammar must not lead a model into a value that can never be finished."""
        doubtful = [value for value, _, _ in reversed(self._found)]
        while True:
            for value in doubtful:
                value.is_possible = any(map(is_possible, value.shapes))
            left = [value for value in doubtful if not value.is_possible]
            if len(left) == len(doubtful):
                break
            self._counts.work(len(doubtful := left))
        if not self.root.is_possible:
            raise SchemaError(f"nothing fits it: {self._contradiction}")


def is_possible(shape: Shape) -> bool:
    match shape:
        case Value():
            return shape.is_possible
        case Items():
            return (most := most_items(shape)) is None or shape.least <= most
        case Members():
            optional = sum(each.value.is_possible and not each.is_required for each in shape.listed)
            has_enough = shape.least <= optional or bool(possible_others(shape))
            has_required = all(each.value.is_possible for each in shape.listed if each.is_required)
            return has_enough and has_required and (shape.most is None or shape.least <= shape.most)
    return True


def branches(value: Value) -> Iterator[Scalar | LongInteger | Items | Members]:
    """The shapes that it can have, through any depth of `anyOf`."""
    seen, waiting = {value}, [value]
    while waiting:
        for shape in filter(is_possible, waiting.pop().shapes):
            if not isinstance(shape, Value):
                yield shape
            elif shape not in seen:
                seen.add(shape)
                waiting.append(shape)


def types_in(shape: Scalar | LongInteger | Items | Members) -> set[str]:
    match shape:
        case LongInteger():
            return {"integer"}
        case Scalar():
            schema = json.loads(shape.schema)
            types = set(schema.get("type", TYPES))
            return types & {name for each in schema["enum"] for name in types_of(each)} if "enum" in schema else types
    return {"object" if isinstance(shape, Members) and shape.brackets == "{}" else "array"}


def argument_types(root: Value) -> dict[str, tuple[str, ...]]:
    """The types that each member of an object may have, and under "" those of the members that it does not list."""
    found: dict[str, set[str]] = {}
    for members in (each for each in branches(root) if isinstance(each, Members)):
        for name, value in [*((x.name or "", x.value) for x in members.listed), *(("", x) for _, x in members.others)]:
            found.setdefault(name, set()).update(*map(types_in, branches(value)))
    return {name: tuple(types) for name, types in found.items()}


def most_items(items: Items) -> int | None:
    impossible = [at for at, each in enumerate((*items.first, items.rest)) if not each.is_possible]
    return min(impossible + ([] if items.most is None else [items.most]), default=None)


def possible_others(members: Members) -> list[tuple[Value | None, Value]]:
    return [(name, value) for name, value in members.others if value.is_possible and (not name or name.is_possible)]


def _all(parts: list[Schema], keyword: str) -> list[Any]:
    return [part[keyword] for part in parts if keyword in part]


def _spelled(value: object) -> str:
    """The same for values that JSON Schema calls equal."""
    return json.dumps(int(value) if isinstance(value, float) and value.is_integer() else value, sort_keys=True)


def _schema_of(constant: dict[str, Any] | list[Any]) -> Schema:
    if isinstance(constant, list):
        first = [{"enum": [each]} for each in constant]
        return {"type": ["array"], "prefixItems": first, "items": False, "minItems": len(first)}
    properties = {name: {"enum": [each]} for name, each in constant.items()}
    return {"type": ["object"], "properties": properties, "required": [*properties], "additionalProperties": False}
