import base64
import gc
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from benchmarks.soak.evidence import buffers_of, files_holding, shared_files, threads_outside_pools
from substrate.backends.cpu.memory import Buffer
from substrate.core.memory_files import new_memory_file


def test_a_prompt_is_found_as_it_is_and_in_base64(tmp_path):
    contents = [b"\0 a secret word \0", *(base64.b64encode(b"x" * n + b"a secret word, and more") for n in range(3))]
    for number, content in enumerate([*contents, b"a secret"]):
        (tmp_path / str(number)).write_bytes(content)
    found = files_holding(["absent", "a secret word"], [tmp_path, tmp_path / "gone", *tmp_path.iterdir()])
    assert found == {tmp_path / name for name in "0123"}


def test_a_prompt_is_found_in_shared_memory_for_as_long_as_that_is_open():
    with os.fdopen(new_memory_file("parcel"), "wb", 0) as file:
        file.write(b"a shared secret")
        assert len(files_holding(["shared secret"], shared_files(psutil.Process()))) == 1
    assert not files_holding(["shared secret"], shared_files(psutil.Process()))


def test_a_pools_threads_count_only_past_its_size():
    script = """
import threading, time
from substrate.core.threads import thread_pool
def leak():
    threading.Thread(target=time.sleep, args=[60]).start()
pool, all_busy = thread_pool(3, "a name that is too long"), threading.Barrier(3)
print(list(pool.map(lambda _: all_busy.wait(), range(3))), flush=True)
input()
print(pool.submit(leak).result(), flush=True)
input()
"""
    with subprocess.Popen([sys.executable, "-c", script], 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        try:
            child.stdout.readline()
            process = psutil.Process(child.pid)
            assert (process.num_threads(), threads_outside_pools(process)) == (4, 1)
            child.stdin.write(b"\n")
            child.stdout.readline()
            assert (process.num_threads(), threads_outside_pools(process)) == (5, 2)
        finally:
            child.kill()


@pytest.mark.full
def test_a_short_soak_passes():
    command = [sys.executable, "-m", "benchmarks.soak", "--tiny", "--minutes", "0.6", "--rate", "20"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "passed  the meter matches" in done.stdout


def test_a_large_buffer_counts_whole_once_it_is_mapped_however_little_is_filled():
    gc.collect()
    mapped, filled = buffers_of(process := psutil.Process())
    (buffer := Buffer(2**28)).bytes[: 2**24] = 1
    now = buffers_of(process)
    assert (now[0] - mapped, now[1] - filled) == pytest.approx((len(buffer.bytes), 2**24), abs=2**22)
