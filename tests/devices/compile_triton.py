"""Compiles, with no GPU, what the Triton kernels would launch on one. Prints how many programs."""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import mangle_type

from qcompile.formats import rounding
from qcompile.formats.table import choose_format, parse_format
from qcompile.kernels.triton import KERNELS, launching
from qcompile.passes.graph.sites import Heads, LinearSite, Pages, Scores

LEVEL = int(sys.argv[1])
SHARED_BYTES = {70: 96 << 10, 80: 99 << 10, 89: 99 << 10, 90: 227 << 10}
"""The least of each generation: sm86 has sm89's."""
FORMATS = [
    *(choose_format(weight_dtype, None, 4352) for weight_dtype in ("int8", "fp8")),
    *map(
        parse_format,
        ["fp8,128,float32,plain", "uint4,64,bfloat16,rotated", "uint8,128,float16,plain"],
    ),
]
compiled = []


def compile_instead(program, grid, *arguments, **options):
    signature, constants, attributes = {}, {}, {}
    for position, (parameter, value) in enumerate(zip(program.params, arguments, strict=True)):
        if parameter.is_constexpr or value is None:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
        elif isinstance(value, tuple):
            signature[parameter.name] = ("i32",) * len(value)
        else:
            signature[parameter.name] = mangle_type(value)
        if isinstance(value, torch.Tensor):
            attributes[position,] = [["tt.divisibility", 16]]
    source = triton.compiler.ASTSource(program, signature, constants, attributes)
    binary = triton.compile(source, GPUTarget("cuda", LEVEL, 32), options)
    assert binary.asm["cubin"]
    assert binary.metadata.shared <= SHARED_BYTES[LEVEL], (constants, binary.metadata.shared)
    compiled.append(binary)


def every_way(_, *ways):
    return lambda: [way() for way in ways]


launching.launch, launching.faster = compile_instead, every_way
torch._int_mm = lambda a, b: torch.empty(len(a), b.shape[1], dtype=torch.int32)
weights = {format: rounding.quantize(torch.zeros(5120, 4352), format) for format in FORMATS}
for kernel in (kernel for kernel in KERNELS if LEVEL in kernel.capabilities):
    if kernel.kind == "attention":
        for dtype in (torch.int8, torch.float8_e4m3fn, torch.float8_e5m2):
            cache = torch.zeros(2, 1, 2, 2, 64, 128, dtype=dtype), torch.zeros(2, 1, 2, 2, 64)
            keys = Pages(*cache, torch.zeros(1, 2).int(), torch.ones(1).int(), 0, 9, torch.half)
            scores = Scores(0.1, keep=torch.ones(1, 1, 2, 9).bool())
            kernel.attend(Heads(torch.zeros(1, 8, 2, 128).half()), keys, scores, torch.half)
        continue
    for format in (format for format in FORMATS if format.code_type == kernel.code_type):
        bound = kernel.bind(LinearSite(4352, 5120, format=str(format)))
        for tokens in (1, 2048):
            bound(torch.zeros(tokens, 4352).half(), bound.lay_out(weights[format]), None)
print(len(compiled))
