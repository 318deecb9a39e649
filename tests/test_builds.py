"""What lets one source build for every compiler and system. Each wheel runs these too."""

import platform
import re
import sys
from pathlib import Path

import pytest
from support import ISAS, run_python

from qcompile.kernels.cpu import native

SOURCES = Path(__file__).parents[1] / "csrc"
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def test_one_header_includes_the_operating_systems():
    compilers = {"arm_neon.h", "cpuid.h", "immintrin.h", "xmmintrin.h"}
    including = {
        path.relative_to(SOURCES).as_posix()
        for path in SOURCES.glob("*/*")
        for header in re.findall(r"#include <(.*\.h)>", path.read_text("utf-8"))
        if header not in compilers and not header.startswith("nanobind/")
    }
    assert including == {"runtime/os.h"}


def test_the_module_brings_no_openmp_runtime_of_its_own():
    code = """
        import importlib.util, sys
        try:
            spec = importlib.util.spec_from_file_location("_native", sys.argv[1])
            spec.loader.exec_module(importlib.util.module_from_spec(spec))
        except ImportError as error:
            print(error)
    """
    assert "torch has loaded no OpenMP runtime" in run_python(code, native.module().__file__)


@on_linux
def test_torch_runs_on_the_threads_that_a_kernel_started():
    code = """
        import os, torch
        from support import ISAS
        from test_kernels import FORMATS, kernel_and_constant, rounding

        torch.set_num_threads(1)
        x = torch.randn(512, 512)
        weight = rounding.quantize(x, FORMATS[0])
        kernel, constant = kernel_and_constant(f"cpu_*_{ISAS[0]}", weight, "dynamic")
        torch.set_num_threads(4)
        for call in (lambda: kernel(x, constant, None), x.sin):
            before = set(os.listdir("/proc/self/task"))
            call()
            print(len(set(os.listdir("/proc/self/task")) - before))
    """
    assert run_python(code).split() == ["3", "0"]


@on_linux
@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86")
def test_it_finds_the_instruction_sets_that_linux_does():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    avx2 = {"avx2", "fma", "f16c"}
    avx512 = avx2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512_vnni"}
    needs = {
        "avx512_bf16": avx512 | {"avx512_bf16"},
        "avx512_vnni": avx512,
        "avx_vnni": avx2 | {"avx_vnni"},
        "avx2": avx2,
        "portable": set(),
    }
    # AMX must also pass a check of its own.
    assert [isa for isa in ISAS if isa != "amx"] == [isa for isa in needs if needs[isa] <= flags]
