"""Lets a launch begin before the one ahead of it has ended, on GPUs of compute capability 9.0 or more.

A small step is hundreds of launches of a few microseconds, and memory would be idle between every two. So a program
starts early, and finds its tile. Until it has called `wait` it reads only the step, which no kernel writes, and it
writes nothing. `SM` is the compute capability, times ten.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def wait(SM: tl.constexpr) -> None:
    """For the end of the launch ahead."""
    if SM >= 90:
        gdc_wait()


@triton.jit
def release(SM: tl.constexpr) -> None:
    """The next launch may begin once every program of this one has said so, or has ended."""
    if SM >= 90:
        gdc_launch_dependents()


@triton.jit
def finish(SM: tl.constexpr) -> None:
    """Even a launch with nothing to do must wait, since the next one waits only for it."""
    if tl.program_id(0) + tl.program_id(1) == 0:
        wait(SM)
