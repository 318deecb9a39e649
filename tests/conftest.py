import os

import pytest
import torch
from support import ISAS

from qcompile.kernels.registry import kernel_for

# Parallel workers that each took every core would only wait for each other.
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def clean_slate(monkeypatch):
    """No QCOMPILE variable, no compiled graph, a fixed seed and no gradients."""
    for name in list(os.environ):
        if name.startswith("QCOMPILE_"):
            monkeypatch.delenv(name)
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def forget_kernels():
    kernel_for.cache_clear()


@pytest.fixture(params=ISAS)
def each_isa(request, monkeypatch):
    """For the operators, which remember their kernels."""
    monkeypatch.setenv("QCOMPILE_ISA", request.param)
    forget_kernels()
    yield
    forget_kernels()


@pytest.fixture
def threads():
    """Sets torch's count of threads, until the test ends."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
