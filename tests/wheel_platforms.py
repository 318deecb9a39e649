"""cibuildwheel accepts pyproject.toml, and would build a wheel for each platform and no other."""

import subprocess
import sys

WHEELS = {
    "linux": {"manylinux_x86_64", "manylinux_aarch64"},
    "macos": {"macosx_arm64"},
    "windows": {"win_amd64"},
}

for system, expected in WHEELS.items():
    options = "--print-build-identifiers", "--platform", system, "--archs", "all"
    printed = subprocess.check_output([sys.executable, "-m", "cibuildwheel", *options], text=True)
    assert {name.partition("-")[2] for name in printed.split()} == expected, printed
