"""Python's library differs between systems, and mypy knows how."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "qcompile"


@functools.cache
def complaints(system, source):
    """Leaving out the dependencies makes this quick, and adds the same errors on each system."""
    options = "--config-file= --no-site-packages --ignore-missing-imports --no-error-summary"
    command = [sys.executable, "-m", "mypy", *options.split(), "--cache-dir", os.devnull]
    result = subprocess.run(
        [*command, "--platform", system, source], capture_output=True, text=True
    )
    assert result.returncode in (0, 1), result
    return set(result.stdout.splitlines())


@pytest.mark.parametrize("system", ["darwin", "win32"])
def test_the_package_calls_nothing_that_a_system_lacks(system):
    assert not complaints(system, PACKAGE) - complaints("linux", PACKAGE)


def test_a_call_that_windows_lacks_is_found(tmp_path):
    (source := tmp_path / "forking.py").write_text("import os\nos.fork()")
    assert complaints("win32", source) - complaints("linux", source)
