"""What the manual shows stays, but for the changelog's breaks. `python -m tests.release.test_surface` records it."""

import re
import tempfile
import textwrap
from pathlib import Path

import pytest

from tests.release.manual import breaks, read_manual, shown, unexplained
from tests.release.surface import ROOT, read_surface
from tests.support.admin import complete, ok
from tests.support.checkpoints import make_checkpoint
from tests.support.destinations import Hook, declare
from tests.support.grids import grid_of
from tests.support.servers import until

RECORD = Path(__file__).with_name("surface.txt")


def recorded():
    entries = re.findall(r"^(\S.*)\n((?:  .*\n)*)", RECORD.read_text(), re.MULTILINE)
    return {subject: set(facts.split()) for subject, facts in entries}


def unexplained_breaks(surface):
    return list(map(str, unexplained(breaks(recorded(), surface), (ROOT / "CHANGELOG.md").read_text())))


def to_record(surface):
    """A name stays promised when the manual stops showing it."""
    old, new = recorded(), shown(surface, read_manual(ROOT))
    kept = (subject for subject in surface if subject in old or subject in new)
    return {subject: surface[subject] & {*old.get(subject, ()), *new.get(subject, ())} for subject in kept}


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


def test_nothing_public_has_gone_or_changed_unless_the_changelog_explains_it(surface):
    assert unexplained_breaks(surface) == []


def test_all_that_the_manual_shows_is_recorded(surface):
    record = recorded()
    new = {subject: facts - record.get(subject, set()) for subject, facts in to_record(surface).items()}
    assert {subject: facts for subject, facts in new.items() if facts or subject not in record} == {}, __doc__


def test_a_field_may_get_a_type_or_become_optional_but_may_not_go_or_change_its_number():
    old, new = {"a:any", "b:any", "c=1:bool", "d=2:bool"}, {"a:boolean", "c=1:bool?", "d=3:bool"}
    assert [each.name for each in breaks({"f": old}, {"f": new})] == ["b", "d"]


def test_only_what_the_manual_shows_is_pinned():
    surface = {
        "POST /v1/{name}/run takes": {"a_b:string", "a_b.c:string", "d=on", "d=off", "needs:e", "from:admin"},
        "POST /v1/other takes": {"a_b:string"},
        "command substrate run": {"--a-b", "--e"},
    }
    assert shown(surface, "/v1/NAME/run a_b d on") == {
        "POST /v1/{name}/run takes": {"a_b:string", "d=on", "needs:e", "from:admin"},
        "command substrate run": {"--a-b"},
    }


@pytest.mark.parametrize(
    ("changelog", "is_explained"),
    [
        ("## Unreleased\n\n### Breaks\n\n- `POST /v1/f` has lost\n  `b`; use `c`.\n\n### Fixes\n", True),
        ("## Unreleased\n\n### Breaks\n\n- `POST /v1/f` has lost b.", False),
        ("## Unreleased\n\n### Breaks\n\n- `POST /v1/f` has lost `x`.", False),
        ("## Unreleased\n\n### Breaks\n\n- `POST /v1/f/g` has lost `b`.", False),
        ("## Unreleased\n\n### Breaks\n\n- `POST /v1/f` is slower.\n- `b` is gone elsewhere.", False),
        ("## Unreleased\n\n### Breaks\n\n### Fixes\n\n- `POST /v1/f` has lost `b`.", False),
        ("## Unreleased\n\n## 0.2.0\n\n### Breaks\n\n- `POST /v1/f` has lost `b`.", False),
    ],
)
def test_a_break_is_taken_only_if_one_unreleased_item_names_it(changelog, is_explained):
    found = breaks({"POST /v1/f takes": {"a:string", "b:object", "b.x:string"}}, {"POST /v1/f takes": {"a:string"}})
    assert (len(found), unexplained(found, changelog)) == (2, [] if is_explained else found)


@pytest.mark.parametrize(
    ("now", "found"),
    [
        ({"f": {"a:string", "needs:a", "b:object"}}, []),
        ({"f": {"a:string", "b:object"}, "g": {"needs:x"}}, []),
        ({"f": {"a:string", "needs:a", "b:object", "c:object", "needs:c.x"}}, []),
        ({"f": {"a:string", "needs:a", "b:object", "a:object", "needs:a.x"}}, []),
        ({}, ["it is gone"]),
        ({"f": {"a:integer", "needs:a", "b:object"}}, ["a:string is gone"]),
        ({"f": {"a:string", "needs:a", "b:object", "needs:b"}}, ["it now needs b"]),
        ({"f": {"a:string", "needs:a", "b:object", "needs:b.x"}}, ["it now needs b.x"]),
    ],
)
def test_a_break_is_told_from_an_addition(now, found):
    assert [each.what for each in breaks({"f": {"a:string", "needs:a", "b:object"}}, now)] == found


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        today = surface_of_a_busy_node(make_checkpoint(Path(folder)))
    if broken := unexplained_breaks(today):
        raise SystemExit(
            "\n".join(["These would break a release's callers, and CHANGELOG.md does not say so:", *broken])
        )
    today = to_record(today)
    wrap = textwrap.TextWrapper(120, "  ", "  ", break_long_words=False, break_on_hyphens=False).wrap
    lines = [line for subject in sorted(today) for line in (subject, *wrap(" ".join(sorted(today[subject]))))]
    RECORD.write_text("\n".join(lines) + "\n")
