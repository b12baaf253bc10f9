"""What a release has made public stays. `python -m tests.release.test_surface` adds new names to surface.txt."""

import re
import tempfile
import textwrap
from pathlib import Path

import pytest

from tests.release.surface import read_surface
from tests.support.admin import complete, ok
from tests.support.checkpoints import make_checkpoint
from tests.support.destinations import Hook, declare
from tests.support.grids import grid_of
from tests.support.servers import until

RECORD = Path(__file__).with_name("surface.txt")


def recorded():
    entries = re.findall(r"^(\S.*)\n((?:  .*\n)*)", RECORD.read_text(), re.MULTILINE)
    return {subject: set(facts.split()) for subject, facts in entries}


def breaks(old, new):
    found = [f"{subject} is gone" for subject in old.keys() - new.keys()]
    for subject in old.keys() & new.keys():
        known = {"", *(fact.partition(":")[0] for fact in old[subject])}
        found += [f"{subject}: {x} is gone" for x in old[subject] - new[subject] if not x.startswith("needs:")]
        needs = [fact.removeprefix("needs:") for fact in new[subject] - old[subject] if fact.startswith("needs:")]
        found += [f"{subject} now needs {name}" for name in needs if name.rpartition(".")[0] in known]
    return sorted(found)


def surface_of_a_busy_node(tiny):
    """Some metrics are there only in a Grid, or after a request, a route or a probe."""
    with grid_of() as grid:
        grid.start("a", f"tiny={tiny}")
        hook = Hook().start()
        ok(declare(grid["a"], "route", hook.url))
        ok(complete(grid["a"], "tiny", budget_ms=60_000))
        grid["a"].post("/v1/completions", json={"model": "tiny", "prompt": "x", "max_tokens": 200, "budget_ms": 0.01})
        until(lambda: hook.taken and "substrate_overloads_total{" in grid["a"].get("/metrics").text)
        hook.close()
        return read_surface(grid["a"])


@pytest.fixture(scope="module")
def surface(tiny):
    return surface_of_a_busy_node(tiny)


def test_nothing_public_has_gone_or_changed(surface):
    assert breaks(recorded(), surface) == []


def test_nothing_has_become_public_by_accident(surface):
    record = recorded()
    new = {subject: facts - record.get(subject, set()) for subject, facts in surface.items()}
    assert {subject: facts for subject, facts in new.items() if facts or subject not in record} == {}, __doc__


@pytest.mark.parametrize(
    ("now", "found"),
    [
        ({"f": {"a:string", "needs:a", "b:object"}}, []),
        ({"f": {"a:string", "b:object"}, "g": {"needs:x"}}, []),
        ({"f": {"a:string", "needs:a", "b:object", "c:object", "needs:c.x"}}, []),
        ({}, ["f is gone"]),
        ({"f": {"a:integer", "needs:a", "b:object"}}, ["f: a:string is gone"]),
        ({"f": {"a:string", "needs:a", "b:object", "needs:b"}}, ["f now needs b"]),
        ({"f": {"a:string", "needs:a", "b:object", "needs:b.x"}}, ["f now needs b.x"]),
    ],
)
def test_a_break_is_told_from_an_addition(now, found):
    assert breaks({"f": {"a:string", "needs:a", "b:object"}}, now) == found


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        today = surface_of_a_busy_node(make_checkpoint(Path(folder)))
    if broken := breaks(recorded(), today):
        raise SystemExit("\n".join(["These would break a release's callers:", *broken]))
    wrap = textwrap.TextWrapper(120, "  ", "  ", break_long_words=False, break_on_hyphens=False).wrap
    lines = [line for subject in sorted(today) for line in (subject, *wrap(" ".join(sorted(today[subject]))))]
    RECORD.write_text("\n".join(lines) + "\n")
