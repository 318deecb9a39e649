"""The Triton programs compile for each GPU, at a real model's sizes."""

import json
from pathlib import Path

import pytest
from support import run_process

SHARED_BYTES = {"sm70": 64 << 10, "sm80": 99 << 10, "sm90": 227 << 10, "gfx942": 64 << 10}
"""The least of each generation: sm75 has that of sm70 here, and sm86 and sm89 that of sm80."""


@pytest.mark.parametrize("target", SHARED_BYTES)
def test_each_program_fits_its_target(target):
    script = Path(__file__).with_name("compile_triton.py")
    programs = list(map(json.loads, run_process(script, target, TRITON_INTERPRET="0").splitlines()))
    names = {"round_tokens", "multiply", "dequantize", "append", "attend", "merge"}
    assert {found["program"] for found in programs} == names
    for found in programs:
        assert found["shared"] <= SHARED_BYTES[target], found
        assert found["spilled"] <= 512, found
        if found["program"] in ("multiply", "attend"):
            assert found["tensor_cores"] == (target != "sm70"), found
    if target == "sm70":
        # One for each format, since many tokens go to cuBLAS.
        assert sum(found["program"] == "multiply" for found in programs) == 3
