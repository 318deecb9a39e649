from pathlib import Path

import pytest


@pytest.fixture
def owners(monkeypatch):
    """The libraries that the Makefile keeps apart."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "build" / "owners")
