"""Ten times the stored traces, and no more work: counted in the steps of SQLite's virtual machine."""

import contextlib

import pytest

from substrate.core.traces import Fallback, Trace
from substrate.evaluation import blocks
from substrate.evaluation.blocks import pack_one, read_blocks
from substrate.evaluation.report import report
from substrate.evaluation.traces import MIGRATIONS, Retention, Selection, add_fallback, add_trace, prune, read_traces
from substrate.store.database import open_database

SIZES = 3 * 4096, 30 * 4096
# Trace n has the time n. The oldest few are all that the tenant `quiet` has, and all that failed.
FILL = """WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < ?)
INSERT INTO traces (record, id, time, tenant, model, outcome, streamed, input_tokens, output_tokens, fell_back)
SELECT n, n, n, iif(n < 20, 'quiet', 'loud'), 'm', iif(n < 20, 'failed', iif(n % 2, 'answered', 'refused')), 0, 0, 0, 0
FROM numbers"""


@pytest.fixture(scope="module")
def databases(tmp_path_factory):
    with contextlib.ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocks, "_STALE_ALLOWED", 1)
        opened = {}
        for size in SIZES:
            path = tmp_path_factory.mktemp("growth") / "traces.sqlite"
            opened[size] = database = stack.enter_context(contextlib.closing(open_database(path, MIGRATIONS)))
            database.execute(FILL, (size,))
            while pack_one(database):
                pass
        yield opened


def steps(database, work):
    counted = []
    database.execute("BEGIN")
    database.set_progress_handler(lambda: counted.append(None), 1)
    work()
    database.set_progress_handler(None, 0)
    database.execute("ROLLBACK")
    return len(counted)


def page(after=None, **selection):
    return lambda database, size: read_traces(database, Selection(**selection), after, 100)


WORK = {
    "the newest": page(),
    "by id": page(id="500"),
    "a tenant's by id": page(id="500", tenant="loud"),
    "a late page": page("500"),
    "a late page of a window": page("500", since=1, until=10**9),
    "a tenant's late page": page("500", tenant="loud", until=10**9),
    "an old window": page(since=100, until=150),
    "a rare outcome": page(outcome="failed"),
    "an outcome that none has": page(outcome="missed"),
    "a quiet tenant's": page(tenant="quiet"),
    "a quiet tenant's, of what others have much of": page(tenant="quiet", model="m", outcome="refused"),
    "a trace": lambda x, size: add_trace(x, b"new", Trace(id="7", time=size, tenant="loud", outcome="answered")),
    "a fallback": lambda x, size: add_fallback(x, b"new", "loud", Fallback("500", 0, None, None, "late")),
    "tidying with nothing to do": lambda x, size: (prune(x, Retention(size, 2**40), size), pack_one(x)),
    "expiry by age": lambda x, size: prune(x, Retention(1, 2**40), size),
    "expiry by size": lambda x, size: prune(x, Retention(size, 1), size),
}


@pytest.mark.parametrize("name", WORK)
def test_it_takes_no_more_steps_with_ten_times_the_traces(databases, name):
    few, many = (steps(x, lambda x=x, size=size: WORK[name](x, size)) for size, x in databases.items())
    assert 0 < many <= 1.1 * few


def test_a_report_reads_only_the_blocks_of_its_window(databases):
    for size, database in databases.items():
        since, until = size - 5000, size - 1000
        assert sum(map(len, read_blocks(database, since, until))) <= 2 * 4096
        assert sum(map(len, read_blocks(database, 1, 5))) == 4095  # nothing of the newest, which is not packed
        assert report(database, Selection(since=since, until=until), [], None)[0]["offered"] == 4000
        assert report(database, Selection(since=4095, until=4097), [], None)[0]["offered"] == 2
