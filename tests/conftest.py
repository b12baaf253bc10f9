import asyncio
import os
import tempfile
from pathlib import Path

import hypothesis
import pytest

# Downloads stay where the user has them; all that Substrate writes goes to a folder of this run's own.
os.environ.setdefault("HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "huggingface")))
# Workers share only the cache, to compile each program once. With one state, a command would wait for others' servers.
_HOME = tempfile.TemporaryDirectory(prefix="substrate-tests-")
for _kind in ("DATA", "STATE") if "PYTEST_XDIST_WORKER" in os.environ else ("CACHE", "DATA", "STATE"):
    os.environ[f"XDG_{_kind}_HOME"] = f"{_HOME.name}/{_kind.lower()}"
# Where this is set, each of some hundreds of servers and commands would compile all of the source again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
for _name in [name for name in os.environ if name.startswith(("SUBSTRATE_", "OTEL_"))]:
    del os.environ[_name]

pytest_plugins = ["tests.support.fixtures"]


def pytest_configure(config):
    examples = 40 if "not full" in config.option.markexpr else 100  # unless a property asks for its own number
    hypothesis.settings.register_profile(
        "seeded", derandomize=True, deadline=None, database=None, max_examples=examples
    )
    hypothesis.settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Much of `make test` goes on compiling tiny models. These flags take a third as long, for the same bits."""
    folder = item.path.relative_to(Path(__file__).parent).parts[0]
    is_quick = "not full" in item.config.option.markexpr and folder not in ("real", "docs", "release")
    os.environ["CC_FLAGS"] = "-O2 -fno-unroll-loops -DINLINE=static -DUNROLL=" * is_quick


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Runs each `async def` test in an event loop of its own."""
    if not asyncio.iscoroutinefunction(pyfuncitem.obj):
        return None
    asyncio.run(pyfuncitem.obj(**{name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}))
    return True


def pytest_sessionfinish(session):
    """A skipped test proves nothing, so it fails the run."""
    if session.config.pluginmanager.get_plugin("terminalreporter").stats.get("skipped"):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
