"""Which engines `--device` and `--threads` make, on a machine with two NUMA nodes of eight cores."""

import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from substrate.core import machine
from substrate.core.errors import SetupError
from substrate.server import settings
from substrate.server.config import Options


@pytest.fixture
def engines(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    monkeypatch.setattr(settings, "numa_nodes", lambda: [set(range(8)), set(range(8, 16))])
    monkeypatch.setattr(settings, "physical_cores", len)
    monkeypatch.setattr(settings, "usable_threads", lambda: 16)
    return lambda **given: {x.name: x.threads for x in settings.settle([], Options(**given), None).devices}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {"cpu:0-7": 8, "cpu:8-15": 8}),
        ({"threads": 12}, {"cpu:0-7": 6, "cpu:8-15": 6}),
        ({"threads": 4}, {"cpu:0-7": 4}),
        ({"device": "cuda"}, {"cuda": 16}),
        ({"device": ["CUDA", " cpu:0-3, 6"]}, {"cpu:0-3,6": 5, "cuda": 16}),
        ({"device": "cpu:0,2,cuda"}, {"cpu:0,2": 2, "cuda": 16}),
        ({"device": ["cpu:0", "cpu:4-15"], "threads": 2}, {"cpu:0": 1, "cpu:4-15": 1}),
    ],
)
def test_there_is_an_engine_for_each_group_of_cores(engines, options, expected):
    assert engines(**options) == expected


@pytest.mark.parametrize(
    ("device", "words"),
    [
        ("gpu", "it takes auto, cpu, cuda or"),
        ("cpu:3-1", "not a list of cores"),
        ("cpu:", "not a list of cores"),
        ("cpu:8-16", "may use cores 0-15, and not 16"),
        (["cpu:0-4", "cpu:4-7"], "core 4 is in two devices"),
        (["cpu", "cpu:1"], "core 1 is in two devices"),
    ],
)
def test_a_wrong_device_is_named(engines, device, words):
    with pytest.raises(SetupError, match=f"^--device: .*{words}"):
        engines(device=device)


def test_numa_nodes_have_only_the_cores_that_may_be_used(tmp_path, monkeypatch):
    for node, cores in {0: "0-1,4-5\n", 1: "2-3\n", 2: "\n", 10: "6\n"}.items():
        (folder := tmp_path / f"sys/devices/system/node/node{node}").mkdir(parents=True)
        (folder / "cpulist").write_text(cores)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 4, 5, 6})
    assert machine.numa_nodes(tmp_path) == [{0, 4, 5}, {6}]
    assert machine.has_several_numa_nodes(tmp_path) and not machine.has_several_numa_nodes(tmp_path / "none")


@given(st.sets(st.integers(0, 40), min_size=1))
def test_a_list_of_cores_is_read_as_it_is_spelled(cores):
    assert machine.parse_cores(machine.spell_cores(cores)) == cores
