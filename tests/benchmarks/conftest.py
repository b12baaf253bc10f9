import gc
import re
import sys

import pytest

NUMBER = r"[-+]?\d[\d,]*(\.\d+)?(e[-+]\d+)?"
WILDCARDS = {"#": NUMBER, "?": f"({NUMBER}|-)", "*": ".*"}


def words_of(text):
    """Its lines, without what lays out a table."""
    return [line for each in text.splitlines() if (line := " ".join(re.sub("[|`]", " ", each).split()))]


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs a benchmark's `main`, which must print the lines of `prints` in that order, among any others.

    In them, # is a number and * is any text. ? is a number, or the dash of a figure that depends on speed to exist,
    such as a percentile of the refusals."""

    def run(benchmark, *arguments, prints):
        monkeypatch.setattr(sys, "argv", [benchmark.__name__, *map(str, arguments)])
        benchmark.main()
        lines = iter(words_of(printed := capsys.readouterr().out))
        for expected in words_of(prints):
            pattern = "".join(WILDCARDS.get(each) or re.escape(each) for each in expected)
            assert any(re.fullmatch(pattern, line) for line in lines), f"no line `{expected}` in:\n{printed}"

    yield run
    gc.unfreeze()
