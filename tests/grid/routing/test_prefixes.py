"""A prompt goes where its beginning is cached."""

from substrate.grid.peers.member import Member
from substrate.grid.routing.router import Router
from tests.support.admin import cached_tokens, complete
from tests.support.grids import computed_by, grid_of, joined
from tests.support.servers import eventually, http_to


async def test_a_conversation_returns_to_its_cached_prefix(tiny, monkeypatch):
    """The entry is told that both are equally fast, since a node that seems 2.5 times slower rightly loses it."""
    monkeypatch.setattr(Member, "step_ms", lambda *_: 1000.0)
    monkeypatch.setattr(Router, "learn", lambda *_: None)
    with grid_of(a=[f"tiny={tiny}"], b=[f"tiny={tiny}"]) as grid:
        async with joined(grid) as site, http_to(site) as http:
            await eventually(lambda: len(site.grid.members.linked) == 3)
            homes = set()
            for topic in "abcdef":
                first, second = [await complete(http, "tiny", prompt=topic * length) for length in (600, 700)]
                assert (computed_by(second), cached_tokens(second) > 500) == (computed_by(first), True)
                homes.add(computed_by(first))
            assert homes == {"a", "b"}
