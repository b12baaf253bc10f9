"""These tests use a GPU where there is one, and Triton's interpreter elsewhere."""

import contextlib

import pytest
import torch

from substrate.backends.cuda.device import CudaDevice
from tests.support.interpreter import interpreted_gpu


@pytest.fixture
def gpu():
    with contextlib.nullcontext() if torch.cuda.is_available() else interpreted_gpu():
        yield


@pytest.fixture
def device(gpu):
    with contextlib.closing(CudaDevice()) as device:
        yield device
