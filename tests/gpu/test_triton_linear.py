"""Triton's linear steps against the references of `qcompile.formats`."""

import pytest
import torch
from gpu_route import DEVICE, KERNELS, bound_to, moved
from support import error
from test_conditioning import HARD, ORDINARY_ERROR, error_by_channel, format_for
from test_kernels import FORMATS

from qcompile.formats import int8, product, rounding
from qcompile.formats.table import parse_format
from qcompile.kernels.registry import describe
from qcompile.passes.graph import nodes
from qcompile.passes.graph.sites import Branch, Norm, Product

CASES = [
    pytest.param(kernel, format, id=f"{name}-{format}")
    for name, kernel in KERNELS.items()
    for format in FORMATS
    if getattr(kernel, "code_type", None) == format.code_type
    and not (DEVICE == "cuda" and kernel.is_supported(describe(torch.device(DEVICE), None)))
]
HALF_ERROR = 2**-11
"""A weight-only product rounds its input to float16."""


@pytest.fixture(autouse=True)
def no_second_rows(monkeypatch):
    monkeypatch.setitem(int8.WIDE_PEAK, "dynamic", torch.inf)


def multiply(kernel, x, weight, bias=None):
    bound, packed = bound_to(kernel, weight)
    return bound(*moved((x, packed, bias))).cpu()


@pytest.mark.parametrize(("kernel", "format"), CASES)
@pytest.mark.parametrize(("tokens", "outputs", "inputs"), [(2, 40, 384), (70, 150, 200)])
def test_it_matches_the_reference(kernel, format, tokens, outputs, inputs):
    weight = rounding.quantize(torch.randn(outputs, inputs) + 0.3, format)
    x, bias = torch.randn(inputs, tokens, 1).permute(2, 1, 0), torch.randn(outputs)
    expected = product.linear(x, weight, bias, kernel.activation_scheme)
    assert error(multiply(kernel, x, weight, bias), expected) < HALF_ERROR


@pytest.mark.parametrize(("kernel", "format"), CASES)
def test_zeros_huge_values_and_nan_stay_in_their_rows(kernel, format):
    weight, x = rounding.quantize(torch.randn(16, 128), format), torch.randn(4, 128)
    x[0], x[1, 5] = 0, torch.nan
    x[2:] *= torch.tensor([[1e30], [1e-20]])
    result = multiply(kernel, x, weight)
    assert not result[0].any()
    assert result[1].isnan().all()
    for row in (2, 3):
        assert error(result[row], x[row].double() @ rounding.dequantize(weight).double().T) < 0.06


@pytest.mark.parametrize("name", ["triton_w8a8", "triton_w4a16", "triton_fp8a16"])
@pytest.mark.parametrize("case", ["a tiny column", "three directions"])
def test_a_hard_weight_is_as_accurate_as_any_other(name, case):
    weight_dtype, (matrix, x) = KERNELS[name].policy["weight_dtype"], HARD[case]()
    weight = rounding.quantize(matrix, format_for(weight_dtype))
    result = multiply(KERNELS[name], x, weight)
    assert error_by_channel(result, x @ matrix.T) < ORDINARY_ERROR[weight_dtype]
    bound, packed = bound_to(KERNELS[name], weight)
    assert error(bound.read_rows(packed, None).cpu(), rounding.dequantize(weight)) < 1e-5


def ordered(outputs, inputs):
    weight = rounding.quantize(torch.randn(outputs, inputs), parse_format("uint4,32,float16,plain"))
    format = parse_format("uint4,32,float16,ordered_a")
    return weight._replace(format=format, order=torch.arange(inputs).roll(7).int())


@pytest.mark.parametrize("format", [*FORMATS, "ordered"], ids=str)
def test_rows_are_read_back(format):
    weight = ordered(40, 80) if format == "ordered" else None
    weight = weight or rounding.quantize(torch.randn(40, 200), format)
    kernel = next(k for k in KERNELS.values() if k.code_type == weight.format.code_type)
    (bound, packed), rows = bound_to(kernel, weight), torch.tensor([[39, 0, 17]])
    expected = rounding.dequantize(weight)
    assert error(bound.read_rows(packed, rows.to(DEVICE)).cpu(), expected[rows]) < 1e-6
    assert error(bound.read_rows(packed, None).cpu(), expected) < 1e-6
    if DEVICE == "cpu":
        with pytest.raises(RuntimeError, match="out of range in a table of 40 rows"):
            bound.read_rows(packed, rows + 1)


def step_and_reference(kernel, x, norm, branches):
    """`branches` hold quantized weights."""

    def on_gpu(weight, bias):
        bound, packed = bound_to(kernel, weight)
        return Product(packed, moved(bias), x.dtype, bound.__call__)

    def in_torch(weight, bias):
        scheme = kernel.activation_scheme
        return Product(weight, bias, x.dtype, lambda *given: product.linear(*given, scheme))

    def made_with(make):
        return [
            b._replace(product=make(*b.product), gate=b.gate and make(*b.gate)) for b in branches
        ]

    own = [b._replace(residual=moved(b.residual)) for b in made_with(on_gpu)]
    run_step = nodes.fused_linear_by(own[0].product.multiply.__self__.run_step)
    results = run_step(*moved((x, norm)), own)
    expected = nodes.fused_linear(x, norm, made_with(in_torch))
    return zip((y.cpu() for y in results), expected, strict=True)


@pytest.mark.parametrize("name", ["triton_w8a8", "triton_w4a16", "triton_w8a16_sm70"])
@pytest.mark.parametrize(("tokens", "centered"), [(2, True), (9, False)])
def test_a_step_shares_its_input_among_plain_and_conditioned_weights(name, tokens, centered):
    format = format_for(KERNELS[name].policy["weight_dtype"])
    plain, skewed, gate = (
        rounding.quantize(torch.randn(outputs, 96) + offset, format)
        for outputs, offset in ((32, 0), (20, 3), (32, 3))
    )
    assert [len(w.conditioning.directions) for w in (skewed, gate)] == [1, 1]
    x, dtype = torch.randn(1, tokens, 96) + 1, torch.float32
    norm = Norm(centered, 1e-5, dtype, torch.randn(96), 1.0, torch.randn(96))
    branches = [
        Branch((skewed, torch.randn(20)), dtype, residual=torch.randn(1, tokens, 20)),
        Branch((plain, None), dtype, "silu", (gate, torch.randn(32))),
    ]
    for result, expected in step_and_reference(KERNELS[name], x, norm, branches):
        assert error(result, expected) < 2 * HALF_ERROR


def test_a_norm_follows_the_order_of_a_weights_channels():
    x, norm = torch.randn(2, 80), Norm(True, 1e-5, torch.float32, *[torch.randn(80)])
    branches = [Branch((ordered(16, 80), None), x.dtype)]
    for result, expected in step_and_reference(KERNELS["triton_w4a16"], x, norm, branches):
        assert error(result, expected) < HALF_ERROR


@pytest.mark.parametrize("activation", nodes.ACTIVATIONS)
def test_each_activation_is_in_the_product(activation):
    weight, x = rounding.quantize(torch.randn(16, 32), int8.INT8), torch.randn(16, 32)
    branches = [Branch((weight, None), x.dtype, activation)]
    ((result, expected),) = step_and_reference(KERNELS["triton_w8a8"], x, None, branches)
    assert error(result, expected) < 1e-5
