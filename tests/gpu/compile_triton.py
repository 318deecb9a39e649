"""Compiles, with no GPU, what the Triton kernels would launch on one.

Prints a line of JSON for each program: its name, its grid, and what the binary uses.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from qcompile.formats import packing
from qcompile.formats.table import choose_format
from qcompile.kernels.interface import Device
from qcompile.kernels.triton import KERNELS
from qcompile.passes.graph.nodes import fused_linear_by
from qcompile.passes.graph.sites import Branch, Heads, LinearSite, Norm, Pages, Product, Scores

NAME = sys.argv[1]
IS_AMD = NAME.startswith("gfx")
TARGET = GPUTarget("hip", NAME, 64) if IS_AMD else GPUTarget("cuda", int(NAME[2:]), 32)
CAPABILITY = None if IS_AMD else divmod(TARGET.arch, 10)
DEVICE = Device("cuda", NAME * IS_AMD, CAPABILITY, libraries={"triton": triton.__version__})
OUTPUTS, INPUTS = 8192, 28672
"""Llama 70B's widest layer."""


def spilled_bytes(binary):
    if IS_AMD:
        return int(re.search(r"\.private_segment_fixed_size:\s*(\d+)", binary.asm["amdgcn"])[1])
    with tempfile.NamedTemporaryFile() as file:
        file.write(binary.asm["cubin"])
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        )
    return int(re.search(rb"STACK:(\d+)", usage)[1])


def compile_instead(program, *arguments, warmup, **options):
    binary = real_run(program, *arguments, warmup=True, **options)
    code = binary.asm["amdgcn" if IS_AMD else "ptx"]
    found = {
        "program": program.__name__,
        "grid": [*options["grid"]],
        "shared": binary.metadata.shared,
        "spilled": spilled_bytes(binary),
        "tensor_cores": bool(re.search(r"mma\.|mma_async|v_mfma", code)),
    }
    print(json.dumps(found), flush=True)


def attend(kernel):
    cases = (torch.half, 99, 128), (torch.float32, 1, 256), (torch.float8_e4m3fn, 1, 128)
    for dtype, tokens, size in cases:
        pages = torch.zeros(2, 1, 2, 8, 64, size, dtype=dtype)
        scales = torch.zeros(pages.shape[:-1]) if dtype.itemsize == 1 else None
        cache = pages, scales, torch.zeros(1, 2).int(), torch.ones(1).int(), 0
        query = torch.zeros(1, 32, tokens, size).half()
        if tokens == 1:
            kernel.append(*cache, query[:, :8], query[:, :8])
        scores = Scores(0.1, keep=torch.ones(1, 1, 1, 128).bool(), causal=True, from_end=True)
        kernel.attend(Heads(query), Pages(*cache, 128, torch.half), scores, torch.half)


def multiply(kernel, format):
    bound = kernel.bind(LinearSite(INPUTS, OUTPUTS, format=str(format)))
    packed = torch.empty(packing.packed_shape(bound.layout), dtype=packing.DTYPE)
    product = Product(packed, None, torch.half, bound.__call__)
    norm = Norm(False, 1e-6, torch.half, torch.ones(INPUTS).half())
    for tokens in (1, 128):
        x = torch.empty(tokens, INPUTS, dtype=torch.half)
        fused_linear_by(bound.run_step)(x, norm, [Branch(product, torch.half, "silu", product)])
    bound.read_rows(packed, torch.zeros(1).long())


real_run, JITFunction.run = JITFunction.run, compile_instead
triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: TARGET,
    )
)
torch.version.hip = "any" if IS_AMD else None
torch.nn.functional.linear = lambda x, weight, _: x.new_empty(len(x), len(weight))
supported = [kernel for kernel in KERNELS if kernel.is_supported(DEVICE) is None]
for kernel in supported:
    kernel.load()
attend(next(kernel for kernel in supported if kernel.kind == "attention"))
for weight_dtype in ("int8", "int4", "fp8"):
    format = choose_format(weight_dtype, None, INPUTS)
    multiply(next(k for k in supported if getattr(k, "code_type", 0) == format.code_type), format)
