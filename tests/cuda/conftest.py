"""These tests use a GPU where there is one, and Triton's interpreter elsewhere."""

import contextlib
import functools
from unittest import mock

import pytest
import torch

from substrate.backends.cuda import gpu as real
from substrate.backends.cuda.device import CudaDevice
from tests.support.interpreter import interpreted_gpu


class LazyGpu(real.Gpu):
    """It compiles and captures a graph when that is first run, since a test uses few of a model's hundred kernels."""

    def compile(self, function, entry):
        compiled = functools.cache(functools.partial(super().compile, function, entry))

        class Kernel:
            def __getitem__(self, grid):
                return lambda *arguments: compiled()[grid](*arguments)

        return Kernel()

    def capture(self, launches):
        @functools.cache
        def captured():
            for launch in launches:  # a step gives the same when it is run again
                launch()
            torch.cuda.synchronize()
            with self.loading():
                return real.Gpu.capture(self, launches)

        return lambda: captured()()


@pytest.fixture
def gpu():
    with mock.patch.object(real, "the_gpu", LazyGpu) if torch.cuda.is_available() else interpreted_gpu():
        yield


@pytest.fixture
def device(gpu):
    with contextlib.closing(CudaDevice()) as device:
        yield device
