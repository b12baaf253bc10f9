"""Checks a real reply against the OpenAPI document."""

import json
import re

import jsonschema


class Checker:
    """It is stricter than the document, in that a field which the document does not name is a fault."""

    def __init__(self, document):
        self.paths, self.statuses = document["paths"], {}
        self._headers = document["components"]["headers"]
        schemas = {name: {"additionalProperties": False} | x for name, x in document["components"]["schemas"].items()}
        self._root = {"components": {"schemas": schemas}}

    def __call__(self, response):
        operation, status = self._operation(response.request), str(response.status_code)
        self.statuses.setdefault(operation["operationId"], set()).add(response.status_code)
        described = operation["responses"].get(status) or operation["responses"][f"{status[0]}XX"]
        sent = {name for name in self._headers if name in response.headers}
        assert {name for name, x in self._headers.items() if x["required"]} <= sent <= set(described["headers"])
        assert {x for x in response.headers if re.match("substrate-|retry-|x-should-", x)} <= set(map(str.lower, sent))
        content_type = response.headers["Content-Type"].split(";")[0]
        schema = described["content"][content_type].get("schema")
        if content_type == "text/event-stream":
            events = response.text.split("\n\n")[:-1]
            assert events
            for event in events:
                self._check_event(dict(line.split(": ", 1) for line in event.split("\n")), schema)
        elif content_type == "application/json":
            self._check(response.json(), schema)
        return response

    def _operation(self, request):
        """The one with the longest path, of those that match."""
        method = request.method.lower()
        fits = [x for x in self.paths if re.fullmatch(re.sub(r"{\w+}", "[^/]+", x), request.url.path)]
        return self.paths[max((x for x in fits if method in self.paths[x]), key=len)][method]

    def _check_event(self, event, schema):
        self._check(event, schema | {"additionalProperties": False})
        data = schema["properties"]["data"]
        *endings, in_json = data.get("anyOf", [data])
        if {"const": event["data"]} not in endings:
            self._check(json.loads(event["data"]), in_json["contentSchema"])

    def _check(self, value, schema):
        jsonschema.Draft202012Validator(self._root | schema).validate(value)
