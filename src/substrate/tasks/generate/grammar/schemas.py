"""Rewrites a caller's JSON schema in the words of draft 2020-12, whatever draft or library wrote it.

The grammar and the check at an answer's end both read the result. It has only keywords that constrain, each with a
value of the right type, and every `$ref` in it is `#/$defs/N`.
"""

import graphlib
import json
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote, urljoin

from substrate.tasks.generate.grammar.limits import MAX_DEPTH, SchemaCounts, SchemaError
from substrate.tasks.generate.grammar.patterns import CHECKED_FORMATS, FORMAT_PATTERNS, portable

Schema = dict[str, Any]

TYPES = "null", "boolean", "integer", "number", "string", "array", "object"
BOUNDS = "minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum"

_TYPE_NAMES = {name: name for name in TYPES} | {
    "none": "null",
    "bool": "boolean",
    "int": "integer",
    "long": "integer",
    "float": "number",
    "double": "number",
    "str": "string",
    "list": "array",
    "tuple": "array",
    "dict": "object",
}
_TYPE_OF = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}
_COUNTS = {f"{end}{what}" for end in ("min", "max") for what in ("Length", "Items", "Properties", "Contains")}
_ONE_SCHEMA = {"items", "additionalProperties", "propertyNames", "contains", "not", "if", "then", "else"}
_ONE_SCHEMA |= {"unevaluatedItems", "unevaluatedProperties"}
_REFERENCES = "$ref", "$dynamicRef", "$recursiveRef"
_WRONG = object()


def normalised(text: str, counts: SchemaCounts, lenient: bool) -> Schema:
    """A keyword that makes no sense is an error, unless this is `lenient`. Then it is left out."""
    try:
        counts.take(document := json.loads(text))
    except RecursionError:
        raise SchemaError(f"it is nested over {MAX_DEPTH} deep") from None
    return _Rewriter(document, lenient).rewrite()


def types_of(value: object) -> set[str]:
    """Those that JSON Schema gives it."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    name = _TYPE_OF.get(type(value), "object")
    return {name, "number"} if name == "integer" else {name}


def target_of(reference: str, root: Schema) -> Schema | bool:
    target: Schema | bool = root["$defs"][reference.rpartition("/")[2]]
    return target


class _Rewriter:
    def __init__(self, document: Schema, lenient: bool) -> None:
        self._document, self._lenient = document, lenient
        self._targets: list[object] = [document]
        self._numbers = {id(document): 0}
        self._named: dict[str, object] = {}  # by `$id`, anchor, or place in a `$defs` at any depth

    def rewrite(self) -> Schema:
        definitions = {str(at): self._schema(each, "$ref") for at, each in enumerate(self._targets)}  # the list grows
        leads_to = {name: set(_bare_references(each)) for name, each in definitions.items()}
        try:
            graphlib.TopologicalSorter(leads_to).prepare()
        except graphlib.CycleError:
            raise SchemaError(
                "a $ref leads back to itself with no object or list between, so nothing fits it"
            ) from None
        return {"$ref": "#/$defs/0", "$defs": definitions}

    def _schema(self, given: object, keyword: str) -> Schema | bool:
        if isinstance(given, bool) or given == []:
            return given is not False
        if isinstance(given, str) and given.lower() in _TYPE_NAMES:
            given = {"type": given}
        if not isinstance(given, dict):
            self._reject(f"{keyword} holds something that is not a schema")
            return True
        schema: Schema = {}
        for name, value in _modernised(given).items():
            if (value := self._keyword(name, value)) is _WRONG:
                self._reject(f"JSON Schema does not allow {json.dumps(given.get(name))[:100]} as `{name}`")
            elif value is not None:
                schema[name] = value
        more: list[Schema] = [{"$ref": found} for name in _REFERENCES if (found := self._reference(given.get(name)))]
        more += [{"enum": [given["const"]]}] if "const" in given else []
        if pattern := FORMAT_PATTERNS.get(str(given.get("format"))):
            more.append({"pattern": pattern})
        if more:
            schema["allOf"] = [*more, *schema.get("allOf", ())]
        if self._lenient and "enum" in schema and "type" in schema:
            _reconcile_enum(schema)
        if schema.get("not") in ({}, True):  # zod's `never`
            return False
        return {"anyOf": [schema, {"type": ["null"]}]} if given.get("nullable") is True else schema

    def _keyword(self, name: str, value: Any) -> Any:
        """None for one that constrains nothing."""
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        if value is None or (value == [] and name != "enum"):  # PHP and Lua write an empty object as a list
            return None
        if name in _ONE_SCHEMA:
            return self._schema(value, name)
        if name in _COUNTS:
            return int(value) if is_number and 0 <= value < 2**64 and value == int(value) else _WRONG
        if name in BOUNDS or name == "multipleOf":
            return value if is_number and (name != "multipleOf" or value > 0) else _WRONG
        match name:
            case "type":
                names = [str(each).lower() for each in (value if isinstance(value, list) else [value])]
                return sorted({_TYPE_NAMES[x] for x in names}) if _TYPE_NAMES.keys() >= set(names) else _WRONG
            case "anyOf" | "oneOf" | "allOf" | "prefixItems":
                return [self._schema(each, name) for each in value] if isinstance(value, list) else _WRONG
            case "properties" | "patternProperties" | "dependentSchemas" if isinstance(value, dict):
                spell: Callable[[str], str] = portable if name == "patternProperties" else str
                return {spell(key): self._schema(each, name) for key, each in value.items()}
            case "dependentRequired" if isinstance(value, dict) and all(map(_are_names, value.values())):
                return {key: list(dict.fromkeys(names)) for key, names in value.items()}
            case "required" if _are_names(value):
                return list(dict.fromkeys(value))
            case "enum" if isinstance(value, list) and (value or not self._lenient):
                return value
            case "pattern" if isinstance(value, str):
                return portable(value)
            case "uniqueItems" if isinstance(value, bool):
                return value or None
            case "format":
                return value if value in CHECKED_FORMATS else None
            case "properties" | "patternProperties" | "dependentSchemas" | "dependentRequired":
                return _WRONG
            case "required" | "enum" | "pattern" | "uniqueItems":
                return _WRONG
        return None

    def _reference(self, reference: object) -> str | None:
        if reference is None:
            return None
        if (target := self._find(reference) if isinstance(reference, str) else None) is None:
            self._reject("a $ref leads to nothing in the schema, and the server does not fetch others")
            return None
        if id(target) not in self._numbers:
            self._numbers[id(target)] = len(self._targets)
            self._targets.append(target)
        return f"#/$defs/{self._numbers[id(target)]}"

    def _find(self, reference: str) -> object:
        """Tools that nest one schema in another leave its `$defs` where they were, and its references too."""
        address, _, fragment = reference.partition("#")
        if not address and (found := _follow(self._document, unquote(fragment))) is not None:
            return found
        if not self._named:
            self._named = {"": self._document} | dict(reversed(list(_names_in(self._document))))
        resource = self._named.get(address)
        if resource is None and isinstance(base := self._document.get("$id"), str):
            try:
                resource = self._named.get(urljoin(base, address))
            except ValueError:
                return None
        if resource is None:
            return None
        found = _follow(resource, unquote(fragment))
        return self._named.get(f"#{unquote(fragment)}") if found is None else found

    def _reject(self, fault: str) -> None:
        if not self._lenient:
            raise SchemaError(fault)


def _modernised(given: Schema) -> Schema:
    """What drafts 3 to 7 spell in another way."""
    schema = dict(given)
    if isinstance(given.get("items"), list) and given["items"]:
        schema |= {"prefixItems": given["items"], "items": given.get("additionalItems")}
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(given.get(exclusive), bool):
            schema[exclusive] = schema.pop(bound, None) if given[exclusive] else None
    if isinstance(given.get("required"), bool):  # it speaks of this value's place in its object
        del schema["required"]
    if isinstance(properties := given.get("properties"), dict) and _are_names(named := schema.get("required") or []):
        marked = [name for name, each in properties.items() if isinstance(each, dict) and each.get("required") is True]
        schema["required"] = named + marked
    if isinstance(needs := given.get("dependencies"), dict):
        schema["dependentSchemas"] = {name: {"required": x} if isinstance(x, list) else x for name, x in needs.items()}
    return schema


def _reconcile_enum(schema: Schema) -> None:
    """If no value of an `enum` has the schema's type, its writer meant it for a list's items, or mistook the type."""
    found = {_TYPE_OF.get(type(each), "object") for each in schema["enum"]}
    if not found & {*schema["type"], *["integer"] * ("number" in schema["type"])}:
        if "array" in schema["type"]:
            schema["items"] = {"enum": schema.pop("enum")}
        else:
            del schema["type"]


def _are_names(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(each, str) for each in value)


def _follow(value: object, pointer: str) -> object:
    if pointer and not pointer.startswith("/"):
        return None
    for step in pointer.split("/")[1:]:
        if isinstance(value, list) and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
        else:
            value = value.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(value, dict) else None
    return value


def _names_in(value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, dict):
        for keyword, mark in (("$id", ""), ("id", ""), ("$anchor", "#"), ("$dynamicAnchor", "#")):
            if isinstance(name := value.get(keyword), str):
                yield mark + name.removesuffix("#"), value
        for keyword in ("$defs", "definitions"):
            if isinstance(group := value.get(keyword), dict):
                yield from ((f"#/{keyword}/{name}", each) for name, each in group.items())
    for each in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _names_in(each)


def _bare_references(schema: Schema | bool) -> Iterator[str]:
    """Those that apply to the same value as the schema does, and not to a part of it."""
    if isinstance(schema, dict):
        if "$ref" in schema:
            yield schema["$ref"].rpartition("/")[2]
        inner = [each for name in ("allOf", "anyOf", "oneOf") for each in schema.get(name, ())]
        for each in (*inner, *(schema.get(name, True) for name in ("not", "if", "then", "else"))):
            yield from _bare_references(each)
