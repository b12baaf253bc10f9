"""Reads the public surface off the code and a running node: for each subject, a set of facts that callers rely on.

A fact that a later release lacks is a break. So is a new one that begins with `needs:`, where its parent is not new.
"""

import inspect
import re
import typing
from pathlib import Path

import msgspec
import yaml
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto
from prometheus_client.parser import text_string_to_metric_families

import substrate
from substrate.api.grpc.schema import pool
from substrate.cli import make_app
from substrate.server import config

ROOT = Path(__file__).parents[2]
_EXPORTS = [getattr(substrate, name) for name in substrate.__all__]


def read_surface(http):
    parts = _python(), _commands(make_app()), _settings(), _routes(http.get("/openapi.json").json()), _protobuf()
    surface = {subject: set(facts) for part in parts for subject, facts in part}
    return surface | {"error codes": set(_codes()), "metrics": set(_metrics(http.get("/metrics").text))}


def _python():
    yield "python substrate", substrate.__all__
    for name in substrate.__all__:
        if not inspect.isclass(thing := getattr(substrate, name)):
            yield f"python {name}()", _signature(thing)
            continue
        ours = [each for each in thing.__mro__ if each.__module__.startswith("substrate")]
        members = {member: getattr(thing, member) for each in ours for member in vars(each) if _is_public(member)}
        assigned = re.findall(r"self\.([a-z]\w*) =", "".join(map(inspect.getsource, ours)))
        parents = [each for each in thing.__mro__[1:-1] if each in _EXPORTS or each.__module__ == "builtins"]
        yield f"python {name}", [*members, *assigned, *(f"is:{each.__name__}" for each in parents)]
        yield f"python {name}()", _signature(thing)
        for member, method in members.items():
            if inspect.isfunction(method) and not member.startswith("_"):
                yield f"python {name}.{member}()", _signature(method)


def _is_public(member):
    return not member.startswith("_") or re.fullmatch("__a?(enter|exit)__", member)


def _signature(function):
    if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
        yield "async"
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for place, each in enumerate(parameters):
        if each.kind is each.VAR_KEYWORD:
            yield from typing.get_type_hints(*typing.get_args(each.annotation))
            continue
        yield each.name
        yield f"needs:{each.name}" if each.default is each.empty else f"{each.name}={each.default!r}"
        if each.kind is not each.KEYWORD_ONLY:
            yield f"{each.name}@{place}"


def _commands(app, words="substrate", defaults=None):
    defaults = defaults or app.default_parameter
    names = [name for name in app if not name.startswith("-")]
    facts = list(names)
    for argument in app.assemble_argument_collection(default_parameter=defaults) if app.default_command else ():
        if argument.children or not argument.parse:
            continue
        flags = [name for name in argument.names if name.startswith("-")]
        name = flags[0] if flags else f"@{argument.index}"
        facts += [name, *flags, *(f"{name}={choice}" for choice in argument.get_choices() or ())]
        facts += [f"{name}@{argument.index}"] * bool(flags and argument.index is not None)
        facts += [f"needs:{name}"] * argument.required
    yield f"command {words}", facts
    for name in names:
        yield from _commands(app[name], f"{words} {name}", defaults)


def _settings():
    for subject, shape in {"configuration": config.Options, "configuration of a model": config.Listing}.items():
        schema = msgspec.json.schema(shape)
        yield subject, _fields(schema, schema, "needs:{}")
    source = "".join(path.read_text() for path in Path(substrate.__file__).parent.rglob("*.py"))
    yield "variables", re.findall(r'"(SUBSTRATE_[A-Z_]+)"', source)
    schema = yaml.safe_load((ROOT / "deploy/helm/substrate/values.schema.json").read_text())
    yield "helm values", _fields(schema, schema, "needs:{}")


def _routes(document):
    yield "headers of replies", document["components"]["headers"]
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            route, takes = f"{method.upper()} {path}", []
            for each in operation["parameters"]:
                if each["in"] != "path":
                    takes += _fields(document, each["schema"], "needs:{}", name := f"{each['in']}/{each['name']}")
                    takes += [f"needs:{name}"] * each["required"]
            for content in operation.get("requestBody", {"content": {}})["content"].values():
                takes += _fields(document, content["schema"], "needs:{}")
            roles = re.findall("admin|owner|monitor|caller", operation["description"]) or ["anybody"]
            yield f"{route} takes", [*takes, *(f"from:{role}" for role in roles)]
            for status, response in operation["responses"].items():
                if status[0] not in "45" or path in ("/v1/completions", "/v2"):  # all others' errors are like these
                    for kind, content in response["content"].items():
                        yield f"{route} gives {status} {kind}", _fields(document, content.get("schema", {}), "{}!")


def _fields(document, schema, if_required, path="", within=()):
    """Each path in a JSON Schema with its types and choices, and whether every variant of its parent has it."""
    variants = list(_variants(document, schema, within))
    for variant, inside in variants:
        kinds = variant.get("type", [])
        yield from (f"{path}:{kind}" for kind in ([kinds] if isinstance(kinds, str) else kinds) if path)
        yield from (
            f"{path}={choice}" for choice in variant.get("enum", [variant["const"]] if "const" in variant else [])
        )
        parts = {f"{path}.{name}".lstrip("."): part for name, part in variant.get("properties", {}).items()}
        parts |= {f"{path}.*": variant.get("additionalProperties"), f"{path}[]": variant.get("items")}
        for name, part in parts.items():
            if isinstance(part, dict):
                yield from list(_fields(document, part, if_required, name, inside)) or [f"{name}:any"]
    if required := [set(variant.get("required", ())) for variant, _ in variants if variant.get("type") == "object"]:
        yield from (if_required.format(f"{path}.{name}".lstrip(".")) for name in set.intersection(*required))


def _variants(document, schema, within):
    if (reference := schema.get("$ref")) and reference not in within:
        target = document
        for key in reference.split("/")[1:]:
            target = target[key]
        yield from _variants(document, target, (*within, reference))
    elif inner := schema.get("anyOf") or schema.get("oneOf") or list(filter(None, [schema.get("contentSchema")])):
        for each in inner:
            yield from _variants(document, each, within)
    else:
        yield schema, within


def _protobuf():
    def describe(message, prefix):
        name, facts = f"{prefix}.{message.name}", []
        for each in message.field:
            kind = each.type_name.lstrip(".") or FieldDescriptorProto.Type.Name(each.type).removeprefix("TYPE_").lower()
            shape = "[]" if each.label == each.LABEL_REPEATED else "?" if each.HasField("oneof_index") else ""
            facts.append(f"{each.name}={each.number}:{kind}{shape}")
        yield f"message {name}", facts
        for inner in message.nested_type:
            yield from describe(inner, name)

    for name in ("substrate.proto", "open_inference.proto"):
        pool().FindFileByName(name).CopyToProto(file := FileDescriptorProto())
        for service in file.service:
            calls = (f"{x.name}({x.input_type}){'stream' * x.server_streaming}{x.output_type}" for x in service.method)
            yield f"service {file.package}.{service.name}", [call.replace(f".{file.package}.", "") for call in calls]
        for kind in file.enum_type:
            yield f"enum {file.package}.{kind.name}", [f"{each.name}={each.number}" for each in kind.value]
        for message in file.message_type:
            yield from describe(message, file.package)


def _codes():
    """Those of the manual's table that the source has."""
    table = re.findall(r"^\| [\d, ]+ \|(.*?)\|", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    source = "".join(path.read_text() for path in Path(substrate.__file__).parent.rglob("*.py"))
    return [code for code in re.findall(r"`(\w+)`", "".join(table)) if f'"{code}"' in source]


def _metrics(text):
    for family in text_string_to_metric_families(text):
        if family.name.startswith("substrate_") and not family.name.endswith("_created"):
            yield f"{family.name}:{family.type}"
            yield from (f"{family.name}{{{label}}}" for sample in family.samples for label in sample.labels)
