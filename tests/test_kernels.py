"""Each linear kernel against the plain PyTorch reference of its format."""

import random
import sys
import threading

import pytest
import torch
from support import ISAS, error

from qcompile.config import Config
from qcompile.formats import packing, product, rounding
from qcompile.formats.format import Layout
from qcompile.formats.int8 import INT8
from qcompile.formats.table import parse_format
from qcompile.kernels.registry import all_kernels, describe
from qcompile.kernels.selection import select
from qcompile.passes.graph.sites import LinearSite

FP8 = parse_format("fp8,0,float32,plain")
FORMATS = [
    INT8,
    FP8,
    *map(
        parse_format,
        [
            "uint4,64,bfloat16,rotated",
            "uint4,32,bfloat16,rotated,nested",
            "uint4,128,bfloat16,rotated,nested",
            "uint4,128,float16,plain",
            "uint4,96,float32,plain",
            "uint8,0,float32,plain",
            "uint8,64,float16,plain",
            "fp8,128,float32,plain",
        ],
    ),
]
PROVIDERS = [*(f"cpu_*_{isa}" for isa in ISAS), "aten"]
each_format = pytest.mark.parametrize("format", FORMATS, ids=str)
each_scheme = pytest.mark.parametrize("scheme", ["dynamic", "none"])
each_provider = pytest.mark.parametrize("provider", PROVIDERS)


def kernel_and_constant(provider, weight, scheme):
    """The provider's kernel for a quantized weight, and its constant."""
    site = LinearSite(weight.in_features, len(weight.codes), format=str(weight.format), stored=True)
    config = Config(kernels=[provider], activation_scheme=scheme).for_device("cpu")
    kernel = select(site, config, describe(torch.device("cpu"), None), all_kernels()).kernel
    return kernel, kernel.prepare(packing.pack(weight))


def tolerance(format, scheme):
    """Sums differ only in their order, but for FP8, whose float input has 16 bits or more."""
    return 1e-4 if scheme == "none" or format.code_type.name == "fp8" else 2e-6


@each_provider
@each_scheme
@each_format
def test_kernels_match_the_reference_on_random_shapes(provider, scheme, format):
    draw = random.Random(f"{provider}{scheme}{format}")
    for _ in range(8):
        tokens = draw.choice([1, 2, 5, 7, 33, 200])
        outputs, inputs = draw.choice([1, 17, 64, 100, 272]), draw.choice([3, 32, 100, 384, 1025])
        dtype = draw.choice([torch.float32, torch.float32, torch.bfloat16, torch.float16])
        weight = rounding.quantize(torch.randn(outputs, inputs) + 0.3, format)
        x = (torch.randn(inputs, tokens).T * torch.rand(inputs) ** 4).to(dtype)
        bias = draw.choice([None, torch.randn(outputs)])
        kernel, constant = kernel_and_constant(provider, weight, scheme)
        result, expected = kernel(x, constant, bias), product.linear(x, weight, bias, scheme)
        limit = max(tolerance(format, scheme), torch.finfo(dtype).eps)
        # A single sum may cancel, so the scale is that of the operands.
        scale = x.double().norm() * outputs**0.5 + expected.norm()
        assert (result - expected).norm() < limit * scale, (tokens, outputs, inputs, dtype)


@each_scheme
@each_format
def test_the_reference_is_as_close_to_float_as_its_step_allows(scheme, format):
    matrix, x = torch.randn(64, 384), torch.randn(32, 384)
    result = product.linear(x, rounding.quantize(matrix, format), None, scheme)
    limit = {"int8": 0.012, "uint8": 0.012, "fp8": 0.04, "uint4": 0.11}[format.code_type.name]
    assert limit / 4 < error(result, x @ matrix.T) < limit


@each_provider
@each_format
@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_extreme_values_and_broken_rows_leave_the_rest_right(provider, format, size):
    matrix, x = torch.randn(48, 128), torch.randn(8, 128) * size
    matrix[5], x[0], x[1, 7], x[2, 9] = 0, 0, torch.nan, torch.inf
    weight = rounding.quantize(matrix, format)
    kernel, constant = kernel_and_constant(provider, weight, "dynamic")
    result = kernel(x, constant, None)
    assert not result[0].any()
    assert not result[1:3, :5].isfinite().any()
    assert error(result[3:], x[3:].double() @ rounding.dequantize(weight).double().T) < 0.04


@each_provider
@pytest.mark.parametrize("format", [INT8, parse_format("uint8,0,float32,plain")], ids=str)
def test_full_range_codes_do_not_saturate(provider, format):
    weight = rounding.quantize(torch.randn(32, 256), format)
    weight.codes.fill_(127 if format == INT8 else 255)
    x = torch.zeros(3, 256).index_fill(1, torch.tensor([0, 128]), 1) + (format != INT8)
    kernel, constant = kernel_and_constant(provider, weight, "dynamic")
    assert error(kernel(x, constant, None), product.linear(x, weight, None, "dynamic")) < 1e-6


@pytest.mark.parametrize("isa", ISAS)
@each_format
def test_a_token_gets_the_same_bits_alone_and_in_a_batch(isa, format):
    weight, x = rounding.quantize(torch.randn(80, 384), format), torch.randn(41, 384)
    kernel, constant = kernel_and_constant(f"cpu_*_{isa}", weight, "dynamic")
    alone = torch.cat([kernel(row, constant, None) for row in x.split(1)])
    assert torch.equal(kernel(x, constant, None), alone)


@pytest.mark.parametrize("isa", ISAS)
@each_format
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_folding_gives_the_reference_bytes(isa, format, dtype):
    matrix = torch.randn(200, 50).to(dtype).T
    weight = rounding.quantize(matrix, format)
    kernel, _ = kernel_and_constant(f"cpu_*_{isa}", weight, "dynamic")
    for source in (matrix, matrix.contiguous()):
        folded = packing.unpack(kernel.round_to_nearest(source), kernel.layout)
        assert torch.equal(rounding.dequantize(folded), rounding.dequantize(weight))


@each_provider
def test_every_finite_fp8_code_has_torchs_value(provider):
    codes = torch.arange(256, dtype=torch.uint8)
    codes[codes & 127 == 127] = 0
    weight = rounding.quantize(torch.ones(32, 256), FP8)
    weight.codes.view(torch.uint8).copy_(codes)
    weight.scales.fill_(1)
    kernel, constant = kernel_and_constant(provider, weight, "none")
    result = kernel(torch.eye(256) * 448, constant, None)[:, 0] / 448
    assert torch.equal(result, codes.view(torch.float8_e4m3fn).float())


@pytest.mark.usefixtures("each_isa")
@pytest.mark.parametrize("inputs", [3, 96, 200, 384])
def test_rows_of_a_table_are_the_references(inputs):
    weight, rows = (
        rounding.quantize(torch.randn(40, inputs), INT8),
        torch.tensor([[39, 0], [17, 0]]),
    )
    arguments = str(INT8), 40, inputs
    result = torch.ops.qcompile.dequantize(packing.pack(weight), rows, *arguments)
    assert torch.equal(result, rounding.dequantize(weight)[rows])
    with pytest.raises(IndexError, match="table of 40 rows"):
        torch.ops.qcompile.dequantize(packing.pack(weight), rows + 1, *arguments)


def test_another_thread_runs_while_a_kernel_does():
    weight, x = rounding.quantize(torch.randn(2048, 2048), INT8), torch.randn(256, 2048)
    kernel, constant = kernel_and_constant("cpu_*_portable", weight, "dynamic")
    worker, seen = threading.Thread(target=kernel, args=(x, constant, None)), []
    worker.start()
    while (frame := sys._current_frames().get(worker.ident)) is not None:
        seen.append(frame.f_code.co_name)
    # Holding the GIL, the worker could be caught there only between two of its own instructions.
    assert seen.count("_run") > 100


@each_format
def test_the_operators_pass_opcheck(format):
    packed = packing.quantize_and_pack(torch.randn(40, 64), format)
    settings = str(format), 40, 64
    with torch.enable_grad():
        x, bias = torch.randn(3, 64, requires_grad=True), torch.randn(40, requires_grad=True)
        arguments = x, packed, bias, *settings, "dynamic"
        torch.library.opcheck(torch.ops.qcompile.quantized_linear, arguments)
    torch.library.opcheck(torch.ops.qcompile.dequantize, (packed, torch.tensor([3]), *settings))


@pytest.mark.parametrize(
    "change",
    [
        {"x": torch.randn(3, 63)},
        {"x": torch.randn(3, 64).double()},
        {"weight": torch.zeros(48, 8, dtype=torch.int8)},
        {"bias": torch.randn(39)},
        {"format": "uint4,32,bfloat16,rotated"},
        {"format": "nonsense"},
        {"out_features": 400},
        {"in_features": 0, "x": torch.randn(3, 0)},
        {"activation_scheme": "static"},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_wrong_argument_never_reaches_native_code(change):
    packed = torch.zeros(packing.packed_shape(Layout(INT8, 40, 64)), dtype=torch.int8)
    arguments = {"x": torch.randn(3, 64), "weight": packed, "bias": None, "format": str(INT8)}
    arguments |= {"out_features": 40, "in_features": 64, "activation_scheme": "dynamic"}
    with pytest.raises(ValueError, match=r"must|packs to|not a format"):
        torch.ops.qcompile.quantized_linear(**arguments | change)
