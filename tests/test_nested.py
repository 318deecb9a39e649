"""4-bit weights whose values are also int8 codes, as qcompile/formats/uint4.py describes."""

import dataclasses

import pytest
import torch
from support import ISAS, error
from test_kernels import kernel_and_constant

from qcompile.formats import product, rounding
from qcompile.formats.table import choose_format

each_isa = pytest.mark.parametrize("isa", ISAS)


def nested(matrix, group_size=None):
    weight = rounding.quantize(matrix, choose_format("int4", group_size, matrix.shape[1]))
    assert weight.format.nested
    return weight


def uneven(outputs, inputs):
    """Rows of all sizes, some with one large block and some whose rotation is one-sided."""
    matrix = torch.randn(outputs, inputs) * torch.logspace(-20, 20, outputs)[:, None]
    matrix[::3, 128:256] *= 30
    matrix[1::3, 0] = 50 * matrix[1::3].amax(1)
    matrix[5] = 0
    return matrix


@pytest.mark.parametrize("group_size", [32, 64, 128])
def test_each_row_is_int8_codes_times_a_power_of_two(group_size):
    weight = nested(uneven(64, 416), group_size)
    values = rounding.code_values(weight).double()
    units = (values.abs().amax(1, keepdim=True).clamp_min(1e-40) / 127).log2().ceil().exp2()
    assert torch.equal(values / units, (values / units).round())
    assert weight.format.code_type.why_malformed(weight) is None


@pytest.mark.parametrize("group_size", [32, 64, 128])
def test_nesting_loses_no_more_than_free_scales(group_size):
    matrix = torch.randn(256, 1024) * torch.rand(256, 1).exp2()
    weight = nested(matrix, group_size)
    free = rounding.quantize(matrix, dataclasses.replace(weight.format, nested=False))
    errors = [error(rounding.dequantize(x), matrix) for x in (weight, free)]
    assert errors[0] < 1.01 * errors[1]


@each_isa
@pytest.mark.parametrize("scheme", ["dynamic", "none"])
def test_any_run_of_a_rows_groups_is_nested_too(isa, scheme):
    """Tensor parallelism cuts rows, which can leave a part without the largest scale."""
    whole = nested(uneven(80, 384))._replace(conditioning=None)
    part = whole._replace(
        in_features=128,
        codes=whole.codes[:, :128],
        scales=whole.scales[:, :4],
        zeros=whole.zeros[:, :4],
    )
    kernel, constant = kernel_and_constant(f"cpu_*_{isa}", part, scheme)
    for tokens in (1, 7, 40):
        x = torch.randn(tokens, 128)
        result, expected = kernel(x, constant, None), product.linear(x, part, None, scheme)
        sizes = rounding.dequantize(part).double().norm(dim=1) * 128**0.5
        assert ((result - expected).abs() <= 1e-5 * sizes).all()


@each_isa
def test_sums_too_large_for_float32_have_the_same_bits_alone_and_in_a_batch(isa):
    weight = nested(torch.randn(32, 40960))
    x = rounding.dequantize(weight)[:20]
    kernel, constant = kernel_and_constant(f"cpu_*_{isa}", weight, "dynamic")
    alone = torch.cat([kernel(row, constant, None) for row in x.split(1)])
    assert torch.equal(kernel(x, constant, None), alone)


@each_isa
@pytest.mark.parametrize("tokens", [1, 20])
def test_a_nan_in_a_weight_reaches_only_its_own_output(isa, tokens):
    matrix = torch.randn(32, 256)
    matrix[3, 200] = torch.nan
    kernel, constant = kernel_and_constant(f"cpu_*_{isa}", nested(matrix), "dynamic")
    result = kernel(torch.randn(tokens, 256), constant, None)
    assert torch.equal(result.isnan(), (torch.arange(32) == 3).expand(tokens, 32))


def test_a_layer_too_wide_for_int32_keeps_free_scales():
    assert not choose_format("int4", None, 2**16 + 1).nested
