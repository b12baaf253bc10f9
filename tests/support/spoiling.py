"""Seeded ways to spoil a good JSON document or file."""

import contextlib
import copy
import math
import random
import resource

import msgpack
import pytest

from substrate.core.errors import SubstrateError

ODD_VALUES = [
    *(None, True, False, [], [None], [1], ["\ud800"], {}, {"\ud800": 1}),
    *(-(2**63), -1, 0, 1, 2, 3, 7, 1026, 2**20, 2**24, 2**31, 2**64, 10**400),
    *(-0.5, 1e-300, 1e-20, 0.5, 1 + 1e-15, 1e6, 1e20, 1e300, math.inf, math.nan),
    *("", "..", "a/b", "~nobody-at-all", "\0", "\ud800", "漢🙂", '"); abort(); //', "x" * 300),
]
_REMOVED = object()
_LARGE_KIB = 2**18

# The share of the cases that a test tries.
quick_and_long = pytest.mark.parametrize("share", [0.02, pytest.param(0.25, marks=pytest.mark.full)])


def spoiled(document, share, words=(), items=1):
    """Each of its values in turn is removed, or becomes each odd value or one of the `words`. In some, a second is.

    Of a list, only the first `items` take a turn."""
    chance, values = random.Random(0), [_REMOVED, *ODD_VALUES, *words]
    for path in _paths(document, items):
        for value in values:
            if chance.random() < share:
                yield (once := _changed(document, path, value))
                if chance.random() < 0.1:
                    yield _changed(once, chance.choice(list(_paths(once, items))), chance.choice(values))


def spoiled_bytes(content, count, within=None):
    """With a few bytes changed, among the first `within`. Some are also cut short."""
    chance = random.Random(0)
    for _ in range(math.ceil(count)):
        changed = bytearray(content)
        for _ in range(chance.randint(1, 3)):
            changed[chance.randrange(within or len(content))] = chance.choice([0, 255, *b"019", chance.randrange(256)])
        yield bytes(changed[: chance.randrange(len(content))] if chance.random() < 0.1 else changed)


def as_msgpack(document):
    """Half a character stays, and a number that the format has no room for becomes an extension."""
    return msgpack.packb(document, unicode_errors="surrogatepass", default=lambda _: msgpack.ExtType(1, b"?"))


@contextlib.contextmanager
def or_refused(case, kind=SubstrateError):
    """The block may end in our own error, if that can be sent as UTF-8. Any other names the case.

    So does memory that rises far above the most that this process has had."""
    peak_kib = _peak_kib()
    try:
        try:
            yield
        except kind as error:
            assert getattr(error, "message", str(error)).encode()
        assert _peak_kib() - peak_kib < _LARGE_KIB
    except BaseException as error:
        error.add_note(ascii(case)[:3000])
        raise


def _peak_kib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _paths(node, items, path=()):
    yield path
    for key in node if isinstance(node, dict) else range(len(node))[:items] if isinstance(node, list) else ():
        yield from _paths(node[key], items, (*path, key))


def _changed(node, path, value):
    if not path:
        return None if value is _REMOVED else value
    node, (key, *rest) = copy.copy(node), path
    if value is _REMOVED and not rest:
        del node[key]
    else:
        node[key] = _changed(node[key], rest, value)
    return node
