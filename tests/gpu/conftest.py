"""These tests run on a GPU if there is one. Otherwise CPU tensors take the GPU's route."""

import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Gives the CUDA graphs that are recorded meanwhile."""
    from gpu_route import take_the_route

    from qcompile.kernels.registry import kernel_for

    kernel_for.cache_clear()
    yield take_the_route(monkeypatch)
    kernel_for.cache_clear()
