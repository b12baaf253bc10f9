"""An MQTT topic from a template like `line/{metadata.station}/{outcome}`. A caller's text stays within its level."""

import re
from typing import Any
from urllib.parse import quote

import msgspec

from substrate.core.errors import RequestError

_FIELD = re.compile(r"{(tenant|model|kind|outcome|metadata\.[^{}]+)}")
# With these two, no topic passes MQTT's 65,535 bytes.
_MAX_FIELDS = 16
_MAX_VALUE_LENGTH = 200


class _Facts(msgspec.Struct):
    tenant: str
    model: str | None
    kind: str
    outcome: str
    metadata: dict[str, Any]


class _Result(msgspec.Struct):
    data: _Facts


def check_template(template: str | None) -> None:
    if not template or template != template.strip():
        raise RequestError("an MQTT route needs a topic like line/{model}, with no space at either end", param="topic")
    fixed, count = _FIELD.subn("_", template)
    if "{" in fixed or "}" in fixed or count > _MAX_FIELDS:
        fields = "{tenant}, {model}, {kind}, {outcome} and {metadata.NAME}"
        raise RequestError(f"braces in a topic hold up to {_MAX_FIELDS} of {fields}", param="topic")
    if re.search(r"[+#]|^\$", fixed) or not fixed.isprintable():
        message = "a topic to publish to is printable, has no + or #, and does not start with $"
        raise RequestError(message, param="topic")


def fill_topic(template: str, body: bytes) -> str:
    def value(field: re.Match[str]) -> str:
        name, _, key = field[1].partition(".")
        return _level(facts.metadata.get(key) if key else getattr(facts, name))

    facts = msgspec.json.decode(body, type=_Result).data
    return _FIELD.sub(value, template)


def _level(value: object) -> str:
    if value is None or value == "":
        return "_"
    text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
    return "".join(x if x.isprintable() and x not in "/+#$%" else quote(x, safe="") for x in text[:_MAX_VALUE_LENGTH])
