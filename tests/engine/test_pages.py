from itertools import product

from hypothesis import given
from hypothesis import strategies as st

from substrate.engine.pages import Pages
from substrate.engine.scheduler.jobs import Queue
from substrate.engine.sequence import Sequence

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


LONG_ACTIONS = st.tuples(st.integers(0, 2), st.integers(0, 24), st.integers(1, 24), st.integers(0, 4), st.booleans())


@given(st.sampled_from([(1,), (5,), (4, 0, 4), (2, 7)]), st.lists(LONG_ACTIONS, min_size=20, max_size=60))
def test_a_sequence_holds_what_its_windows_see_and_no_more_than_its_queue_allows(windows, actions):
    """As above, with prompts that part ways at any point, and with steps that are dropped."""
    queue = Queue(4, 1, page_rows=2, windows=windows)
    pool, cache, sequences = Pages(3 * queue.pages_for(24)), {}, {}

    def place(sequence, position, table):
        return sequence.pages[position // 2 * len(windows) + table], position % 2

    for slot, shared, length, rows, dropped in actions:
        tokens = ([0] * shared + [1] * length)[:length]
        sequence = sequences.setdefault(slot, Sequence(tokens, pool, 2, windows=windows))
        sequence.skip_cached(len(sequence.tokens) - 1)
        if not (rows := min(rows, len(sequence.tokens) - sequence.computed)):
            sequences.pop(slot).release()
            continue
        sequence.make_room(rows)
        assert sum(page >= 0 for page in sequence.pages) <= queue.pages_for(len(sequence.tokens))
        for position, table in product(range(sequence.computed, sequence.computed + rows), range(len(windows))):
            cache[place(sequence, position, table)] = table, sequence.tokens[: position + 1]
        sequence.advance(0 if dropped else rows)
        for each, (table, window) in product(sequences.values(), enumerate(windows)):
            for position in range(max(each.computed + 1 - window, 0) if window else 0, each.computed):
                assert cache[place(each, position, table)] == (table, each.tokens[: position + 1])
    for sequence in sequences.values():
        sequence.release()
    assert pool.held == 0


def test_a_prompt_goes_on_from_a_prefix_of_which_only_the_last_window_is_left():
    pool = Pages(12)
    first = Sequence(range(100), pool, 2, windows=(5,))
    for _ in range(50):
        first.make_room(2)
        first.advance(2)
        assert pool.held <= 2
    first.release()
    assert Sequence(range(101), pool, 2, windows=(5,)).skip_cached(100) == 100
    assert Sequence(range(51), pool, 2, windows=(5,)).skip_cached(50) == 0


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
