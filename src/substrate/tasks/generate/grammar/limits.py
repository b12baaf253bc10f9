"""What a request's schemas may hold, which bounds the time, the memory and the stack that compiling them takes."""

from dataclasses import dataclass

MAX_VALUES = 50_000
MAX_DEPTH = 64
MAX_MEMBERS = 5000  # properties, and the parts of constants, tuples and intersections
MAX_PROPERTIES = 1000  # of one object; llguidance gives up where 2,000 things could come next
MAX_TEXT_LENGTH = 4096  # of a name, a pattern or a constant
MAX_STEPS = 100_000  # in merging references and branches, whose combinations can grow exponentially
MAX_PROBING_S = 2.0  # of a processor, in finding the scalars that llguidance cannot compile
MAX_EXACT = 2**53 - 1  # llguidance's numbers are floats

_PROSE = ("description", "title", "examples", "default", "$comment")


class SchemaError(Exception):
    pass


@dataclass
class SchemaCounts:
    """A reference may point anywhere, so this counts without regard to where in a schema a thing stands."""

    values: int = 0
    members: int = 0
    steps: int = 0

    def work(self, steps: int) -> None:
        self.steps += steps
        _check(self.steps, MAX_STEPS, "its references and branches take over {} steps to combine")

    def take(self, schema: object) -> None:
        waiting = [(schema, "", "", 1, False)]
        while waiting:
            value, key, outer, depth, is_constant = waiting.pop()
            self.values += 1
            is_constant |= key == "const" and outer != "properties"
            self.members += (members := _members(value, key, is_constant))
            text = value if isinstance(value, str) and (is_constant or key not in _PROSE) else ""
            _check(depth, MAX_DEPTH, "it is nested over {} deep")
            _check(self.values + len(waiting), MAX_VALUES, "there are over {} values")
            _check(members, MAX_PROPERTIES, "an object or a tuple in it has over {} properties or parts")
            _check(self.members, MAX_MEMBERS, "there are over {} properties, and parts of constants")
            _check(max(len(key), len(text)), MAX_TEXT_LENGTH, "a name, a pattern or a constant is over {} characters")
            if isinstance(value, dict):
                waiting += [(each, name, key, depth + 1, is_constant) for name, each in value.items()]
            elif isinstance(value, list):
                waiting += [(x, key * (key in _PROSE), key, depth + 1, is_constant or key == "enum") for x in value]


def _members(value: object, key: str, is_constant: bool) -> int:
    if isinstance(value, dict) and not is_constant:
        listed = (value.get(name) for name in ("properties", "required", "patternProperties"))
        return max(len(each) if isinstance(each, dict | list) else 0 for each in listed)
    return (
        len(value) * (is_constant or key in ("prefixItems", "items", "allOf")) if isinstance(value, dict | list) else 0
    )


def _check(count: int, limit: int, fault: str) -> None:
    if count > limit:
        raise SchemaError(fault.format(f"{limit:,}"))
