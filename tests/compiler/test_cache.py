import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from substrate.compiler.build import build_library
from substrate.compiler.cache import cached
from substrate.core.errors import SetupError
from substrate.node.blueprints.sources import Source
from tests.support.checkpoints import make_checkpoint

KILLED_WHILE_WRITING = """
import os
from substrate.compiler.cache import cached
cached("test", ["killed"], lambda path: (path.write_text("half"), os.kill(os.getpid(), 9)))
"""


def compile_and_watch(folder):
    activities = set()
    return Source(str(folder)).read().compile(lambda activity, _: activities.add(activity))[0], activities


def test_a_killed_build_leaves_nothing_that_is_trusted():
    assert subprocess.run([sys.executable, "-c", KILLED_WHILE_WRITING]).returncode == -9
    assert cached("test", ["killed"], lambda path: path.write_text("whole")).read_text() == "whole"


def test_an_entry_cut_short_is_made_again():
    cached("test", ["cut"], lambda path: path.write_text("whole")).write_text("wh")
    assert cached("test", ["cut"], lambda path: path.write_text("whole")).read_text() == "whole"


def test_builders_that_race_build_once():
    builds = []

    def make(path):
        builds.append(path.write_text("x"))
        time.sleep(0.1)

    with ThreadPoolExecutor() as threads:
        assert len(set(threads.map(lambda _: cached("test", ["race"], make), range(4)))) == 1
    assert len(builds) == 1


def test_entries_are_found_by_content_and_not_by_place(tmp_path):
    first, activities = compile_and_watch(make_checkpoint(tmp_path / "a", seed=11))
    assert "packing weights" in activities
    copy, activities = compile_and_watch(shutil.copytree(tmp_path / "a", tmp_path / "b"))
    assert (copy.weights, activities) == (first.weights, set())
    retrained, activities = compile_and_watch(make_checkpoint(tmp_path / "a", seed=12))
    assert (retrained.library, activities) == (first.library, {"packing weights"})


def test_an_unusable_cache_or_compiler_is_named(tmp_path, monkeypatch):
    with pytest.raises(SetupError, match="the C compiler failed"):
        build_library("not C")
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(SetupError, match="CC names no-such-compiler"):
        build_library("")
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    with pytest.raises(SetupError, match="cannot write to the cache"):
        cached("test", [], print)
