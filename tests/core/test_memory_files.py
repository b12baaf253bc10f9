import errno
import os
import resource
from pathlib import Path

import pytest

import substrate
from substrate.core.memory_files import new_memory_file


def test_a_file_in_memory_holds_what_is_written_and_reaches_no_child():
    with os.fdopen(new_memory_file("notes"), "wb", 0) as file:
        file.write(b"kept")
        assert (path := Path(f"/proc/self/fd/{file.fileno()}")).read_bytes() == b"kept"
        assert str(path.readlink()).startswith("/memfd:notes")
        assert not os.get_inheritable(file.fileno())


def test_running_out_of_descriptors_is_the_usual_error():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        with pytest.raises(OSError) as raised:
            new_memory_file("notes")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert raised.value.errno == errno.EMFILE


@pytest.mark.parametrize("use", ["os.memfd_create(", "socket.TCP_NOTSENT_LOWAT"])
def test_nothing_needs_what_condas_python_lacks(use):
    assert [path.name for path in Path(substrate.__file__).parent.rglob("*.py") if use in path.read_text()] == []
