"""Made-up regexes and choices. Each is refused with our own error, or allows just the texts that it should."""

import itertools
import random
import re

import pytest

from substrate.core.errors import RequestError
from substrate.core.generation import Constraint
from substrate.tasks.generate.grammar.grammars import constraint_grammar
from substrate.tasks.generate.grammar.matcher import Lexicon
from substrate.tasks.generate.grammar.patterns import portable, regular_parts
from substrate.tasks.generate.grammar.strings import conditions
from tests.support.spoiling import or_refused, quick_and_long

# Python and the grammar give these the same meaning, in any order that both take.
PLAIN = [*'ab1/\n"|()', "[ab]", "[^a]", "[/\n]", r"\d", r"\/", r"\\", r"\.", "(?:", "a*", "b+", ".?", "(a|b){2}", "é"]
ODD = [*"\\[]{}^$*?-#&~ \0\r\x7f🙂", "(?i)", "(?x)", "(?=", r"\1", r"\b", r"\p{L}", "[[:alpha:]]", r"\u", "{99999}"]
TEXTS = ["".join(each) for length in range(3) for each in itertools.product("ab1/\n\\é", repeat=length)]
END = 255


@pytest.fixture(scope="module")
def allowed():
    lexicon = Lexicon([bytes([byte]) for byte in range(256)], [END])

    def allowed(constraint, texts):
        matcher = constraint_grammar(constraint).compile(lexicon)
        return {text for text in texts if matcher.allows(*text.encode(), END)}

    return allowed


@quick_and_long
def test_a_regex_allows_what_pythons_matches(share, allowed):
    chance, compared = random.Random(0), 0
    for _ in range(int(5000 * share)):
        regex = "".join(chance.choices(PLAIN, k=chance.randint(1, 4)))
        with or_refused(regex, RequestError):
            found = allowed(Constraint("regex", regex), TEXTS)
            assert found == {text for text in TEXTS if re.fullmatch(regex, text)}
            compared += 1
    assert compared > 2000 * share


@quick_and_long
def test_any_other_regex_is_kept_or_refused(share, allowed):
    chance = random.Random(0)
    for _ in range(int(5000 * share)):
        regex = "".join(chance.choices(PLAIN + ODD, k=chance.randint(1, 6)))
        with or_refused(regex, RequestError):
            allowed(Constraint("regex", regex), TEXTS[:2])


@quick_and_long
def test_choices_allow_themselves_and_nothing_else(share, allowed):
    chance = random.Random(0)
    for _ in range(int(2000 * share)):
        texts = ["".join(chance.choices([*PLAIN, *ODD, "\x85", "\u2028"], k=chance.randint(1, 3))) for _ in range(6)]
        assert allowed(Constraint("choice", choices=tuple(texts[:3])), texts + TEXTS) == set(texts[:3])


@pytest.mark.parametrize("opening", ["[", "[^", "[[:a", r"[\]"])
def test_classes_that_never_close_are_not_each_read_to_the_end(opening):
    """That would take hours."""
    pattern = opening * 300_000
    assert portable(pattern).startswith("[") and regular_parts(pattern) == [pattern]
    assert len(conditions({"allOf": [{"pattern": pattern}]})) == 1
