import os

import pytest

from substrate.core.machine import usable_memory, usable_threads

GIB = 2**30


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))

    def write(files):
        for name, text in {"proc/meminfo": "MemAvailable:  8388608 kB", "proc/self/cgroup": "0::/a/b", **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        return tmp_path

    return write


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({}, 8),
        ({"sys/fs/cgroup/a/b/cpu.max": "max 100000"}, 8),
        ({"sys/fs/cgroup/a/b/cpu.max": "max 100000", "sys/fs/cgroup/a/cpu.max": "350000 100000"}, 3),
        ({"sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        (
            {
                "proc/self/cgroup": "4:cpu,cpuacct:/docker/x",
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "200000",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
            },
            2,
        ),
        ({f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": str(n % 4) for n in range(8)}, 4),
    ],
)
def test_threads_follow_the_quota_and_the_cores(machine, files, threads):
    assert usable_threads(machine(files)) == threads


def test_memory_follows_the_tightest_limit(machine):
    assert usable_memory(machine({"sys/fs/cgroup/a/b/memory.max": "max"})) == 8 * GIB
    assert usable_memory(machine({"sys/fs/cgroup/a/memory.max": str(GIB)})) == GIB
