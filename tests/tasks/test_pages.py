from hypothesis import given
from hypothesis import strategies as st

from substrate.tasks.generate.pages import Pages
from substrate.tasks.generate.sequence import Sequence

ACTIONS = st.tuples(st.integers(0, 2), st.lists(st.integers(0, 1), min_size=1, max_size=8), st.integers(0, 8))


@given(st.lists(ACTIONS, min_size=10, max_size=60))
def test_a_sequences_pages_always_hold_its_own_prefix(actions):
    """Three sequences come and go in a cache that just fits them. A slot stores the prefix that made it."""
    pool, cache, sequences = Pages(12), {}, {}
    for slot, tokens, rows in actions:
        sequence = sequences.setdefault(slot, Sequence(tokens, pool, 2))
        sequence.skip_cached(len(sequence.tokens) - 1)
        if not (rows := min(rows, len(sequence.tokens) - sequence.computed)):
            sequences.pop(slot).release()
            continue
        sequence.make_room(rows)
        for position in range(sequence.computed, sequence.computed + rows):
            cache[sequence.pages[position // 2], position % 2] = sequence.tokens[: position + 1]
        sequence.advance(rows)
        for each in sequences.values():
            assert all(cache[each.pages[i // 2], i % 2] == each.tokens[: i + 1] for i in range(each.computed))
    for sequence in sequences.values():
        sequence.release()
    assert pool.held == 0


def test_old_prefixes_never_spread_over_the_whole_cache():
    pool, touched = Pages(400), set()
    for first in range(200):
        sequence = Sequence([first] * 20, pool, 2)
        sequence.make_room(20)
        sequence.advance(20)
        touched.update(sequence.pages)
        sequence.release()
    assert len(touched) <= 400 // 4 + 10
    assert Sequence([199] * 20, pool, 2).skip_cached(19) == 18
