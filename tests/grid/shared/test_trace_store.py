"""Real nodes, NATS and ClickHouse. Nodes without a model leave a trace of each request too."""

from tests.support.admin import ok
from tests.support.clickhouse import clickhouse
from tests.support.grids import grid_of
from tests.support.servers import KEY, run_command, until


def test_counts_match_the_clients_after_clickhouse_and_a_node_are_killed():
    def ask(name, count):
        replies = [grid[name].post("/v1/embeddings", json={"model": "m", "input": "a"}) for _ in range(count)]
        assert {reply.status_code for reply in replies} == {404}
        sent.extend(reply.headers["x-request-id"] for reply in replies)

    def report(at):
        reply = grid[at].get("/v1/report").json()
        return [(x["model"], x["offered"], x["fell_back"]) for x in reply.get("data", ())], reply.get("missing", [])

    def has_unsent(name):
        return grid.nodes("a")[name]["has_unsent"]

    with clickhouse() as store:
        flags, sent = ["--device", "none", "--trace-store", store.url], []
        with grid_of(a=flags, b=flags[:2]) as grid:
            ask("a", 20)
            ask("b", 20)
            until(lambda: [x["reason"] for x in report("a")[1]] == ["no_trace_store"])
            assert [(x["node"], x["reason"]) for x in report("b")[1]] == [("a", "trace_store")]
            grid.stop("b")
            grid.start("b", *flags)
            until(lambda: report("a") == ([(None, 40, 0)], []))

            ask("a", 30)
            store.kill()
            ask("a", 30)
            ask("b", 30)
            until(lambda: has_unsent("a") and has_unsent("b"))
            assert grid["a"].get("/v1/report").json()["error"]["code"] == "trace_store_unavailable"
            reports = [{"id": sent[0]}, {"id": sent[-1]}, {"id": "lost", "model": "any text"}]
            ok(grid["a"].post("/v1/traces/fallbacks", json={"data": reports}))
            grid.kill("b")
            store.start()
            until(lambda: not has_unsent("a") and [x["node"] for x in report("a")[1]] == ["b"])
            said = run_command("usage", "--csv", "--base-url", grid.servers["a"].url, SUBSTRATE_API_KEY=KEY)
            assert "b has sent nothing to this trace store since" in said.stderr

            grid.restart("b")
            until(lambda: report("b") == ([(None, len(sent) + 1, 3)], []))
            assert sorted(x["id"] for x in grid.traces("a")) == sorted([*sent, "lost"])
            assert ok(grid["a"].get("/v1/capacity"))["tenants"][0]["requests"] == len(sent) + 1
            assert "p%40ss" not in (log := grid.servers["a"].log.read_text()) and "p@ss" not in log
