"""Writes and serves the OpenAPI 3.1 document."""

import asyncio
import functools
import re
from collections.abc import Callable, Iterable, Mapping
from importlib.metadata import version
from typing import Annotated, Any

import msgspec
from aiohttp import web
from msgspec import Meta

from substrate.api.http.replies import PlainErrorReply, error_shape
from substrate.api.openapi.operations import EVENTS, JSON, OPERATIONS, Operation
from substrate.core.budget import MAX_BUDGET_MS
from substrate.core.traces import MAX_NAME_LENGTH
from substrate.frontend.access import Access

Table = Mapping[Access, Iterable[web.RouteDef]]

_Budget = Annotated[float, Meta(gt=0, le=MAX_BUDGET_MS)]
_ID = {"x-request-id": Annotated[str, Meta(max_length=MAX_NAME_LENGTH, description="Also its trace's id.")]}
_OF_AN_INFERENCE = {
    "Substrate-Budget-Ms": Annotated[_Budget, Meta(description="For the whole answer, or a stream's first token.")],
    "Substrate-Metadata": Annotated[str, Meta(description="A JSON object, which goes with the result to the bridge.")],
    "traceparent": Annotated[str, Meta(description="W3C's; the parent of the span that its trace is sent as.")],
}
_OF_EVERY_REPLY = {
    "x-request-id": "The caller's own, or a new one.",
    "Substrate-Node": "The node that answered.",
    "Server-Timing": "Milliseconds of queue, compute, device and total.",
}
_OF_SOME_REPLIES = {
    "Substrate-Usage": "The tokens that were metered; not on a stream.",
    "Substrate-Outcome": "`missed`, on text that its deadline has cut.",
    "Retry-After": "Seconds to wait, where a later try can succeed.",
    "x-should-retry": "`false`, where a budget or a limit was not met and waiting does not help.",
    "Substrate-Code": "The error's code, for which this protocol's body has no room.",
}


def describing(table: Callable[[], Table]) -> web.RouteDef:
    """It is written in a thread when first asked for. `table` is a function, since this route is one of its own."""
    document = functools.cache(lambda: write_document(table()))

    async def get(_: web.Request) -> web.Response:
        return web.Response(body=await asyncio.to_thread(document), content_type=JSON)

    return web.get("/openapi.json", get)


def write_document(table: Table) -> bytes:
    schemas, paths = _Schemas(), dict[str, dict[str, object]]()
    for access, routes in table.items():
        for route in routes:
            operation = OPERATIONS[name_of(route)]
            method, path = (operation.shown_as or name_of(route)).split()
            paths.setdefault(path, {})[method.lower()] = _operation(operation, path, access, schemas)
    components = {
        "schemas": schemas.fill(),
        "headers": {
            name: {"description": text, "required": name in _OF_EVERY_REPLY, "schema": {"type": "string"}}
            for name, text in (_OF_EVERY_REPLY | _OF_SOME_REPLIES).items()
        },
        "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
    }
    info = {"title": "Substrate", "version": version("substrate-inference")}
    return msgspec.json.encode({"openapi": "3.1.0", "info": info, "paths": paths, "components": components})


def name_of(route: web.RouteDef) -> str:
    """Its method and its path, without the patterns that the path's parameters must match."""
    return f"{route.method} " + re.sub(r":[^}]*}", "}", route.path)


class _Schemas:
    """Hands out each schema empty, and fills them all at once, so that types of one name are told apart."""

    def __init__(self) -> None:
        self._wanted: list[tuple[Any, dict[str, Any]]] = []

    def of(self, shape: Any) -> dict[str, Any]:
        if isinstance(shape, tuple):  # msgspec takes no union of objects that have no tag
            return {"anyOf": list(map(self.of, shape))}
        self._wanted.append((shape, schema := dict[str, Any]()))
        return schema

    def fill(self) -> dict[str, Any]:
        shapes = [shape for shape, _ in self._wanted]
        made, components = msgspec.json.schema_components(shapes, ref_template="#/components/schemas/{name}")
        for (_, empty), schema in zip(self._wanted, made, strict=True):
            empty.update(schema)
        return components


def _operation(operation: Operation, path: str, access: Access, schemas: _Schemas) -> dict[str, object]:
    places = {
        "path": dict.fromkeys(re.findall(r"{(\w+)}", path), Annotated[str, Meta(min_length=1)]),
        "query": operation.query,
        "header": {**_ID, **(_OF_AN_INFERENCE if access.traced else {}), **operation.headers},
    }
    entry: dict[str, object] = {
        "operationId": operation.id,
        "summary": operation.summary,
        "description": f"For a key whose role is {' or '.join(access.roles)}." if access.roles else "Needs no key.",
        "security": [{"key": []}] if access.roles else [],
        "parameters": [
            {"name": name, "in": place, "required": place == "path", "schema": schemas.of(shape)}
            for place, shapes in places.items()
            for name, shape in shapes.items()
        ],
        "responses": _responses(operation, error_shape(path), access, schemas),
    }
    if operation.body:
        content = {operation.body_type: {"schema": schemas.of(operation.body)}}
        entry["requestBody"] = {"required": True, "content": content}
    return entry


def _responses(operation: Operation, error: type, access: Access, schemas: _Schemas) -> dict[str, object]:
    def response(meaning: str, shape: Any, others: Mapping[str, object], names: Iterable[str]) -> object:
        content = {JSON: {"schema": schemas.of(shape)}} if shape else {}
        headers = {name: {"$ref": f"#/components/headers/{name}"} for name in (*_OF_EVERY_REPLY, *names)}
        return {"description": meaning, "headers": headers, "content": {**content, **others}}

    others: dict[str, object] = {each: {} for each in operation.other_types}
    if operation.events:
        others[EVENTS] = {"schema": _event(operation, error, schemas)}
    statuses = {
        **operation.statuses,
        "4XX": ("The request or its key is at fault.", error),
        "5XX": ("The server cannot answer, or not within the budget.", error),
    }
    of_success = ["Substrate-Usage", "Substrate-Outcome"] if access.traced else []
    of_error = ["Retry-After", "x-should-retry", *(["Substrate-Code"] if error is PlainErrorReply else [])]
    success = {"200": response("Success.", operation.reply, others, of_success)} if operation.reply or others else {}
    return success | {
        status: response(*each, {}, of_error if status[0] in "45" else []) for status, each in statuses.items()
    }


def _event(operation: Operation, error: type, schemas: _Schemas) -> object:
    """Of one event, as OpenAPI 3.2 would give it in `itemSchema`."""
    shape = operation.events if operation.named_events else (operation.events, error)
    in_json = {"type": "string", "contentMediaType": JSON, "contentSchema": schemas.of(shape)}
    if operation.named_events:
        properties = {"event": {"type": "string"}, "data": in_json}
    else:
        properties = {"data": {"anyOf": [{"const": "[DONE]"}, in_json]}}
    return {"type": "object", "required": list(properties), "properties": properties}
