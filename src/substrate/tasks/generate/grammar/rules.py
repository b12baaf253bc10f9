"""Writes shapes as grammars, in llguidance's dialect of Lark.

A rule named `x::_` carries a number of 64 bits. An object's rules keep in it which of its properties have come, which
lets them come in any order, each once, with rules of a size that is linear in their count.
"""

import itertools
import json
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from substrate.tasks.generate.grammar.notation import JSON, PYTHON_WORDS, Notation
from substrate.tasks.generate.grammar.schemas import TYPES, types_of
from substrate.tasks.generate.grammar.shapes import (
    MAX_COUNTED,
    Items,
    LongInteger,
    Member,
    Members,
    Scalar,
    Shape,
    Value,
    branches,
    is_possible,
    most_items,
    possible_others,
    types_in,
)
from substrate.tasks.generate.grammar.strings import conditions, literal, raw_string

# One line with the usual spaces, so that no model can lose itself in white space.
_LAYOUT = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "json_allow_general_unicode_escapes": True,
}
_ANY_STRING = Scalar('{"type": ["string"]}')
# Any value, spelled out for a notation in which llguidance's own JSON will not do.
_ANY = Value([Scalar(json.dumps({"type": [x for x in TYPES if x not in ("array", "object")]}))], is_possible=True)
_ANY.shapes += [Items([], _ANY, 0, None), Members("{}", [], [(None, _ANY)], 0, None)]
_PLAIN_STRING = r'/"([^"\\\x00-\x1F\x7F]|\\["\\bfnrt])*"/'  # with \u, a listed name would have a second spelling

# llguidance follows a grammar's rules by recursion, and a chain of 2,000 overflows its stack and ends the process.
# It links one grammar to another without that. So a value that is deep, or that several others hold, gets its own.
_MAX_RULE_DEPTH = 24
_MAX_REPEATS = 2**30
_NUMBER_BITS = 64
# llguidance skips a rule that only leads to another and has no condition, and so loses what it does to the number.
_ALWAYS = "ge(_, 0)"


def scalar_grammar(schema: dict[str, object]) -> dict[str, object]:
    return {"json_schema": schema | {"x-guidance": _LAYOUT}}


def grammars_for(frame: str, roots: Sequence[Value], notation: Notation) -> list[dict[str, object]]:
    """`frame` has the rule `start`, and in it `s0` stands for the first of the roots."""
    return _Writer(roots, notation).grammars(frame)


class _Writer:
    def __init__(self, roots: Sequence[Value], notation: Notation) -> None:
        self._roots, self._holders = roots, _count_holders([*roots, _ANY])
        self._outer, self._inner = notation, notation.inner
        self._unquoted: dict[int, list[str]] = {}  # by the id of an argument's shape, which several may share
        self._scalars: dict[Scalar, str] = {}
        self._apart: dict[Value, str] = {}
        self._waiting: list[Value] = []
        self._lines: list[str] = []  # of the grammar that is being written
        self._terminals: dict[str, str] = {}  # likewise
        self._rules = 0

    def grammars(self, frame: str) -> list[dict[str, object]]:
        self._lines = [frame]
        for index, root in enumerate(self._roots):
            self._add(f"s{index}", self._root(root))
        grammars: list[dict[str, object]] = [{"lark_grammar": "\n".join(self._lines)}]
        for value in self._waiting:  # the list grows
            self._lines, self._terminals = [], {}
            self._add("start", self._alternatives(value, 0))
            grammars.append({"name": self._apart[value], "lark_grammar": "\n".join(self._lines)})
        return grammars + [{"name": name} | scalar_grammar(json.loads(x.schema)) for x, name in self._scalars.items()]

    def _root(self, root: Value) -> list[str]:
        if self._outer == self._inner:
            return [self._symbol(root, 0)]
        return [self._members(each, 1, self._outer) for each in branches(root) if isinstance(each, Members)]

    def _add(self, name: str, alternatives: Sequence[str]) -> str:
        self._lines.append(f"{name}: {' | '.join(alternatives)}")
        return name

    def _terminal(self, definition: str) -> str:
        """Reading the rules is most of llguidance's time to compile, so each of these is written once."""
        if definition not in self._terminals:
            self._terminals[definition] = self._add(self._new_name().upper(), [definition])
        return self._terminals[definition]

    def _any_of(self, names: Collection[str]) -> str:
        return self._terminal(" | ".join(map(_name, sorted(names))))

    def _new_name(self) -> str:
        self._rules += 1
        return f"r{self._rules}"

    def _symbol(self, shape: Shape, depth: int) -> str:
        match shape:
            case Scalar() if self._inner == JSON:
                return self._json_scalar(shape)
            case Scalar(schema="{}"):
                return self._symbol(_ANY, depth)
            case Scalar():
                return self._add(self._new_name(), self._raw_scalar(shape, self._inner))
            case LongInteger():
                return f'"{shape.value}"'
            case Items():
                return self._items(shape, depth)
            case Members():
                return self._members(shape, depth, self._inner)
        if len(shape.shapes) == 1 and isinstance(shape.shapes[0], Scalar):
            return self._symbol(shape.shapes[0], depth)
        if depth >= _MAX_RULE_DEPTH or self._holders[shape] > 1:
            if shape not in self._apart:
                self._apart[shape] = f"value{len(self._apart)}"
                self._waiting.append(shape)
            return f"@{self._apart[shape]}"
        alternatives = self._alternatives(shape, depth + 1)
        return self._add(self._new_name(), alternatives) if alternatives[1:] else alternatives[0]

    def _json_scalar(self, scalar: Scalar) -> str:
        return "@" + self._scalars.setdefault(scalar, f"scalar{len(self._scalars)}")

    def _raw_scalar(self, scalar: Scalar, notation: Notation) -> list[str]:
        """Its alternatives, in a notation whose strings have no escapes."""
        schema, types, after = json.loads(scalar.schema), types_in(scalar), _text(notation.after_value)
        alternatives = []
        if "string" in types:
            closing = notation.quote or notation.after_value
            alternatives.append(self._terminal(raw_string(schema, notation.quote, closing)))
        if schema and (types := types - {"string"}):  # without quotes, a string can spell any value
            others = schema | {"type": sorted(types)}
            if "enum" in schema:
                others["enum"] = [each for each in schema["enum"] if types_of(each) & types]
            alternatives.append(f"{self._json_scalar(Scalar(json.dumps(others)))} {after}")
            for word, spelled in PYTHON_WORDS.items():
                value = json.loads(spelled)
                if types_of(value) & types and any(each is value for each in schema.get("enum", [value])):
                    alternatives.append(f"{literal(word)} {after}")
        return alternatives

    def _value(self, value: Value, depth: int, notation: Notation) -> str:
        """Of a member, with the text that ends it."""
        if not notation.after_value:
            return self._symbol(value, depth)
        shapes = list(branches(value))
        for shape in (each for each in shapes if id(each) not in self._unquoted):
            self._unquoted[id(shape)] = (
                self._raw_scalar(shape, notation)
                if isinstance(shape, Scalar)
                else [f"{self._symbol(shape, depth)} {_text(notation.after_value)}"]
            )
        return self._add(self._new_name(), [each for shape in shapes for each in self._unquoted[id(shape)]])

    def _alternatives(self, value: Value, depth: int) -> list[str]:
        return [self._symbol(shape, depth) for shape in value.shapes if is_possible(shape)]

    def _items(self, items: Items, depth: int) -> str:
        name, most, comma = self._new_name(), most_items(items), _text(self._inner.separator)
        empty = ['"[" "]"'] * (items.least == 0)
        if most == 0:
            return self._add(name, empty)
        if not items.first:
            item = self._symbol(items.rest, depth)
            return self._add(name, [*empty, f'"[" {item} {_more(comma, item, items.least, most)} "]"'])
        turns = [(f"eq(_, {at})", each) for at, each in enumerate(items.first[:most])]
        turns += [(f"ge(_, {len(turns)})", items.rest)] * (most is None or most > len(turns))
        self._add(f"{name}i::_", [f"{self._symbol(x, depth)} {name}n::incr(_) %if {turn}" for turn, x in turns])
        has_room = "true" if most is None else f"lt(_, {most})"
        self._add(f"{name}n::_", [f'"]" %if ge(_, {items.least})', f"{comma} {name}i::_ %if {has_room}"])
        return self._add(name, [*empty, f'"[" {name}i::0'])

    def _members(self, members: Members, depth: int, notation: Notation) -> str:
        members = members if notation.keeps_order else replace(members, is_ordered=False)
        brackets = (notation.opening, notation.closing) if members.brackets == "{}" else members.brackets
        name, (opening, closing), comma = self._new_name(), map(json.dumps, brackets), _text(notation.separator)
        required = [self._member(each, depth, notation) for each in members.listed if each.is_required]
        optional, other = [], None
        if members.most != 0:
            may_come = (each for each in members.listed if each.value.is_possible and not each.is_required)
            optional = [self._member(each, depth, notation) for each in may_come]
            other = self._other(members, depth, notation)
        empty = [f"{opening} {closing}"] * (not required and not members.least)
        if not optional and not other and (members.is_ordered or not required[1:]):
            return self._add(name, [" ".join([opening, f" {comma} ".join(required), closing])])
        if other and not optional and not required:
            more = _more(comma, other, members.least, members.most)
            return self._add(name, [*empty, f"{opening} {other} {more} {closing}"])
        self._any_order(name, members, required, optional, other, comma, closing)
        return self._add(name, [*empty, f"{opening} {name}m::0"])

    def _any_order(
        self,
        name: str,
        members: Members,
        required: list[str],
        optional: list[str],
        other: str | None,
        comma: str,
        closing: str,
    ) -> None:
        """Writes the rule for a member, `NAMEm`, and that for what may come next, `NAMEn`.

        A member that has a flag may come at any time. Once the flags run out, the other required ones keep their order,
        and so do the other optional ones, which are called late here. The number has three counters before its flags:
        of the late members that have come or were passed over, of the ordered required ones, and of all optional ones.
        """
        is_counted = bool(members.least or members.most is not None)
        ends = [*itertools.accumulate(x.bit_length() for x in (len(optional), len(required), MAX_COUNTED * is_counted))]
        passed, turn, count = (f"[{start}:{end}]" for start, end in itertools.pairwise([0, *ends]))
        bits = range(ends[-1], _NUMBER_BITS)
        free = [] if members.is_ordered else required[: len(bits)]
        ordered, flags = required[len(free) :], bits[len(free) :][: len(optional)]
        late = optional[len(flags) :]
        has_room = [f"lt({count}, {members.most})"] * (members.most is not None)
        has_required = [f"eq({turn}, {len(ordered)})"] * bool(ordered) + _all_set(bits[: len(free)])
        after = f"{name}c" if is_counted else f"{name}n"

        turns = [f"{x} {name}n::set_bit({bit}) %if bit_clear({bit})" for x, bit in zip(free, bits, strict=False)]
        turns += [f"{x} {name}n::incr({turn}) %if eq({turn}, {at})" for at, x in enumerate(ordered)]
        for member, bit in zip(optional, flags, strict=False):
            turns.append(f"{member} {after}::set_bit({bit}) %if {_all_of([f'bit_clear({bit})', *has_room])}")
        for at, member in enumerate(late):
            may_come = _all_of([f"le({passed}, {at})", *has_room])
            if not other and (needed := members.least - len(late) + at) > 0:  # enough must be left for minProperties
                may_come = f"and({may_come}, or(eq({passed}, {at}), ge({count}, {needed})))"
            turns.append(f"{member} {name}p{at}::bit_and({2**_NUMBER_BITS - 2 ** ends[0]:#x}) %if {may_come}")
            self._add(f"{name}p{at}::_", [f"{after}::bit_or({at + 1:#x}) %if {_ALWAYS}"])
        if other:  # a small model that may begin with any name copies the schema out, and never gets to what it must
            may_come = _all_of(
                has_room + has_required + ["ne(_, 0)"] * bool(members.echoes and optional and not required)
            )
            turns.append(f"{other} {after}::_ %if {may_come}")
            if members.echoes:
                turns.append(f'{self._any_of(members.echoes)} ": " "null" "}}" %if {may_come}')
        self._add(f"{name}m::_", turns)
        if is_counted:
            self._add(f"{name}c::_", [f"{name}n::incr({count}) %if {_ALWAYS}"])

        has_optional = _all_set(flags) + [f"eq({passed}, {len(late)})"] * bool(late)
        may_add = has_room if other else [*has_room, f"not({_all_of(has_optional)})"]
        may_end = _all_of(has_required + [f"ge({count}, {members.least})"] * is_counted)
        may_go_on = f"or(not({_all_of(has_required)}), {_all_of(may_add)})" if may_add else "true"
        self._add(f"{name}n::_", [f"{closing} %if {may_end}", f"{comma} {name}m::_ %if {may_go_on}"])

    def _member(self, member: Member, depth: int, notation: Notation) -> str:
        value = self._value(member.value, depth, notation)
        if member.name is None:
            return value
        if notation == JSON:
            return f'{_name(member.name)} ": " {value}'
        return f"{literal(notation.before_name + notation.spell(member.name) + notation.after_name)} {value}"

    def _other(self, members: Members, depth: int, notation: Notation) -> str | None:
        alternatives = []
        for name, value in possible_others(members):
            if notation == JSON:
                symbol = f'{self._quoted_name(name, members, depth)} ": "'
            else:
                symbol = self._bare_name(name, members, notation)
            alternatives.append(f"{symbol} {self._value(value, depth, notation)}")
        return self._add(self._new_name(), alternatives) if alternatives else None

    def _quoted_name(self, name: Value | None, members: Members, depth: int) -> str:
        if name or not members.listed:
            return self._symbol(name or _ANY_STRING, depth)
        taken = [_name(each.name or "") for each in members.listed]
        taken += [self._any_of(members.echoes)] if members.echoes else []
        return self._terminal(f"{self._terminal(_PLAIN_STRING)} & ~({' | '.join(taken)})")

    def _bare_name(self, name: Value | None, members: Members, notation: Notation) -> str:
        """With what comes before and after it."""
        demands = [f"/{notation.bare_name}/"]
        if name and len(shapes := list(branches(name))) == 1 and isinstance(shapes[0], Scalar):
            demands += conditions(json.loads(shapes[0].schema))
        if members.listed:
            demands.append(f"~({' | '.join(literal(each.name or '') for each in members.listed)})")
        return self._terminal(f"{_text(notation.before_name)} ({' & '.join(demands)}) {_text(notation.after_name)}")


def _count_holders(roots: Sequence[Value]) -> Counter[Value]:
    holders, waiting = Counter[Value](), list(roots)
    while waiting:
        holders[value := waiting.pop()] += 1
        if holders[value] == 1:
            waiting += (each for shape in value.shapes for each in _held_by(shape))
    return holders


def _held_by(shape: Shape) -> Iterator[Value]:
    match shape:
        case Value():
            yield shape
        case Items():
            yield from (*shape.first, shape.rest)
        case Members():
            yield from (each.value for each in shape.listed)
            yield from (each for pair in shape.others for each in pair if each)


def _text(text: str) -> str:
    return literal(text) if text else ""


def _more(comma: str, item: str, least: int, most: int | None) -> str:
    """What follows the first of so many items."""
    fewest = min(max(least - 1, 0), _MAX_REPEATS)
    return (
        "" if most == 1 else f"({comma} {item}){{{fewest},{'' if most is None or most > _MAX_REPEATS else most - 1}}}"
    )


def _all_set(bits: range) -> list[str]:
    return [f"is_ones([{bits.start}:{bits.stop}])"] if bits else []


def _all_of(conditions: Sequence[str]) -> str:
    first, *others = conditions or ["true"]
    return f"and({first}, {_all_of(others)})" if others else first


def _name(name: str) -> str:
    return json.dumps(json.dumps(name, ensure_ascii=False))
