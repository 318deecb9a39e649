"""These tests run in the environment of `make test-devices`, and need no accelerator."""

import functools
import os

import pytest

os.environ.update(PJRT_DEVICE="CPU", JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1")


@pytest.fixture
def interpreted_pallas(monkeypatch):
    from jax.experimental import pallas

    interpreted = functools.partial(pallas.pallas_call, interpret=True)
    monkeypatch.setattr(pallas, "pallas_call", interpreted)
