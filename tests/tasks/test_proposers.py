from hypothesis import given
from hypothesis import strategies as st

from substrate.tasks.generate.proposers import PromptLookup


def after(prompt, answer, most=15):
    lookup = PromptLookup(prompt)
    for token in answer:
        lookup.note(token)
    lookup.renew(most)
    return lookup


@given(st.lists(st.sampled_from([0, 1, 2, 0xD800, 262_000]), min_size=2, max_size=60), st.integers(0, 15))
def test_guesses_follow_an_earlier_place_of_the_last_tokens(tokens, most):
    lookup = after(tokens[:1], tokens[1:], most)
    assert len(lookup.draft_tokens) == len(lookup.chances) <= most
    assert list(lookup.chances) == sorted(lookup.chances, reverse=True)
    if quoted := lookup.draft_tokens and [tokens[-1], *lookup.draft_tokens]:
        assert any(tokens[start : start + len(quoted)] == quoted for start in range(len(tokens)))


def test_the_longest_match_wins_over_the_latest():
    assert after([1, 2, 3, 4, 5, 9, 3, 7], [1, 2, 3]).draft_tokens[:2] == [4, 5]


def test_chances_rise_while_an_answer_quotes_and_fall_while_it_does_not():
    prompt = list(range(200))
    assert after(prompt, prompt[:60]).chances[10] > 0.5
    assert not after(prompt, [token * 37 % 200 for token in range(60)]).draft_tokens
