"""Finds what only the cycle collector would free."""

import contextlib
import gc


@contextlib.contextmanager
def leaving_no_cycles():
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        yield
        gc.collect()
        cyclic = {type(each) for each in gc.garbage if str(type(each).__module__).startswith("substrate.")}
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
    assert not cyclic, cyclic
