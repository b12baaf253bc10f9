import ctypes
import errno
import hashlib
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import xxhash

from substrate.compiler.build import build_library
from substrate.core.errors import SetupError
from substrate.core.folders import cache_folder
from substrate.registry.blueprints.sources import Source
from substrate.store.cache import cached, checksum, content_digest
from tests.support.checkpoints import make_checkpoint
from tests.support.rot import cut_short, reported, rot

KILLED_WHILE_WRITING = """
import os
from substrate.store.cache import cached
cached("test", ["killed"], lambda path: (path.write_text("half"), os.kill(os.getpid(), 9)))
"""


def compile_and_watch(folder):
    activities = set()
    return Source(str(folder)).read().compile(lambda activity, _: activities.add(activity))[0], activities


def test_a_killed_build_leaves_nothing_that_is_trusted():
    assert subprocess.run([sys.executable, "-c", KILLED_WHILE_WRITING]).returncode == -9
    assert cached("test", ["killed"], lambda path: path.write_text("whole")).read_text() == "whole"


@pytest.mark.parametrize("suffix", ["", ".sums", ".other"])
@pytest.mark.parametrize("harm", [rot, cut_short, lambda path: path.write_bytes(b""), lambda x: x.write_text("{}")])
def test_an_entry_is_made_again_with_one_line_if_any_file_of_it_is_damaged(harm, suffix, caplog):
    def entry():
        def make(path):
            made.extend(each.write_text("whole") for each in (path, path.with_suffix(".other")))

        return cached("test", [suffix, repr(harm)], make, lambda path: [path.with_suffix(".other")])

    made = []
    harm((path := entry()).with_suffix(suffix))
    assert [entry().with_suffix(each).read_text() for each in ("", ".other")] == ["whole", "whole"]
    assert (len(made), reported(caplog)) == (4, [str(path)])


def test_a_slow_check_deletes_nothing_that_another_has_made_again(monkeypatch):
    def entry():
        return cached("test", ["slow"], lambda path: made.append(path.write_text("whole")))

    def overtaken(path):
        monkeypatch.setattr("substrate.store.cache.checksum", checksum)
        damaged = checksum(path)
        entry()
        return damaged

    made = []
    rot(entry())
    monkeypatch.setattr("substrate.store.cache.checksum", overtaken)
    assert (entry().read_text(), len(made)) == ("whole", 2)


def test_running_out_of_descriptors_is_no_damage(monkeypatch):
    def refuse(_):
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    path = cached("test", ["descriptors"], lambda path: path.write_text("whole"))
    monkeypatch.setattr("substrate.store.cache.checksum", refuse)
    with pytest.raises(SetupError, match="Too many open files"):
        cached("test", ["descriptors"], lambda path: path.write_text("other"))
    assert (path.read_text(), path.with_suffix(".sums").exists()) == ("whole", True)


def test_a_checksum_covers_every_piece_of_a_large_file(tmp_path):
    (path := tmp_path / "large").write_bytes(data := np.random.default_rng(0).bytes(2**25 + 5))
    assert checksum(path) == xxhash.xxh3_128_hexdigest(data)


def test_a_damaged_digest_is_not_believed(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (path := tmp_path / "file").write_bytes(data := bytes(2**25))  # a small one's is not kept
    content_digest(path)
    rot(min(tmp_path.glob("substrate/hashes/*")))
    assert content_digest(path) == hashlib.sha256(data).hexdigest()


@pytest.mark.full
def test_a_program_is_not_linked_with_a_damaged_runtime(caplog, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    build_library("int first;")
    for path in (runtimes := cache_folder() / "runtimes").glob("?" * 32):
        path.write_bytes(path.read_bytes()[::-1])
    assert ctypes.CDLL(build_library("int second;"))
    assert [Path(each).parent for each in reported(caplog)] == [runtimes]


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
    assert (retrained.library, activities) == (first.library, {"calibrating", "packing weights"})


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
