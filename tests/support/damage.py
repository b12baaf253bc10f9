"""Strategies for files that were nearly right: JSON with a few values edited, and bytes with a few overwritten."""

import copy

from hypothesis import strategies as st

ODD_VALUES = st.sampled_from(
    [None, True, 0, 1, -1, 2**31, 10**30, 0.5, -1e300, "", "x", "..", "\0", "x" * 300, [], [-1], ["x"], {}, {"x": 1}]
)


def _places(value):
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from _places(value[key])


@st.composite
def edited(draw, document, values=ODD_VALUES):
    """Each edit deletes a value, gives it another key, or replaces it: with one of `values`, or another of its own."""
    document, random = copy.deepcopy(document), draw(st.randoms(use_true_random=True))
    for _ in range(random.choice([1, 1, 2, 3])):
        if not (places := list(_places(document))):
            break
        (holder, key), (other, other_key) = random.choices(places, k=2)
        match random.randrange(6):
            case 0:
                del holder[key]
            case 1 if isinstance(holder, dict):
                holder[str(draw(values))] = holder.pop(key)
            case 2:
                holder[key] = copy.deepcopy(other[other_key])
            case _:
                holder[key] = copy.deepcopy(draw(values))
    return document


@st.composite
def overwritten(draw, file):
    """Mostly near its two ends, where the headers are."""
    file, random = bytearray(file), draw(st.randoms(use_true_random=True))
    for _ in range(random.randint(1, 6)):
        at = int(random.random() ** 6 * len(file))
        file[at if random.random() < 0.6 else -1 - at] = random.choice([0, 1, 8, 127, 255, random.randrange(256)])
    return bytes(file)
