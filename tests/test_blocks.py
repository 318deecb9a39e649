"""The formats with two levels of scales, and embeddings that read a packed table."""

import random

import pytest
import torch
from support import Apply, compiled, programs
from test_kernels import PROVIDERS, kernel_and_constant
from torch import nn

from qcompile.formats import packing, product, rounding
from qcompile.formats.format import Layout, Quantized
from qcompile.formats.rotation import padded_size
from qcompile.formats.table import parse_format
from qcompile.weights.layers import QuantizedEmbedding, QuantizedLinear

BLOCKS = [
    "uint5,32,float16,plain",
    "uint6,16,float16,plain",
    "uint6,32,float32,plain",
    "uint4_min,32,float16,plain",
    "uint5_min,32,float16,plain",
    "fp4,16,bfloat16,plain",
    "fp4,32,bfloat16,plain",
    "nf4,16,float32,plain",
    "nf4,128,float32,plain",
]


def random_weight(format, outputs, inputs):
    """Nothing rounds to the formats of `BLOCKS`, so their parts are drawn."""
    if not format.code_type.factor_count:
        return rounding.quantize(torch.randn(outputs, inputs) + format.conditioned, format)
    codes = torch.randint(2**format.code_type.bits, (outputs, padded_size(inputs))).byte()
    scales = torch.randn(outputs, format.group_count(inputs)).to(format.scale_dtype)
    parts = format.extra_parts(inputs).items()
    extras = {name: torch.randn(outputs, width).to(dtype) for name, (dtype, width) in parts}
    return Quantized(format, inputs, codes, scales, **extras)


@pytest.mark.parametrize("format", map(parse_format, BLOCKS), ids=str)
def test_packing_keeps_every_bit_and_adds_little(format):
    weight = random_weight(format, 50, 512)
    unpacked = packing.unpack(packed := packing.pack(weight), Layout(format, 50, 512))
    torch.testing.assert_close(unpacked[2:], weight[2:], rtol=0, atol=0)
    assert packed.shape[1] * 8 / 512 <= format.code_type.bits + 2.25


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize("format", map(parse_format, BLOCKS), ids=str)
def test_kernels_match_the_reference_and_a_row_alone_has_the_same_bits(provider, format):
    draw = random.Random(f"{provider}{format}")
    for scheme, tokens in zip(["dynamic", "none"] * 3, [1, 2, 3, 7, 33, 33], strict=True):
        outputs, inputs = draw.choice([1, 17, 100, 272]), draw.choice([16, 96, 256, 800])
        weight, bias = random_weight(format, outputs, inputs), torch.randn(outputs)
        x = torch.randn(tokens, inputs) * torch.rand(inputs) ** 4
        kernel, constant = kernel_and_constant(provider, weight, scheme)
        result, expected = kernel(x, constant, bias), product.linear(x, weight, bias, scheme)
        scale = x.norm() * rounding.dequantize(weight).norm() / inputs**0.5 + expected.norm()
        assert (result - expected).norm() < (1e-4 if scheme == "none" else 2e-6) * scale
        assert provider == "aten" or torch.equal(kernel(x[-1:], constant, bias), result[-1:])


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize("format", map(parse_format, BLOCKS), ids=str)
def test_the_largest_codes_and_inputs_do_not_saturate(provider, format):
    weight = random_weight(format, 16, 256)
    largest = format.code_type.levels(torch.arange(2**format.code_type.bits).byte()).argmax()
    weight.codes.fill_(largest)
    kernel, constant = kernel_and_constant(provider, weight, "dynamic")
    x = torch.tensor([[1.0], [-1.0]]).expand(2, 256)
    expected = x @ rounding.dequantize(weight).T
    assert (kernel(x, constant, None) - expected).norm() < 1e-5 * expected.norm()


def test_a_packed_table_is_read_within_the_program_of_its_layers(each_isa):
    others = ["uint4,32,float16,plain", "uint8,64,bfloat16,plain", "fp8,128,float32,plain"]
    conditioned = ["int8,0,float32,rotated,conditioned", "fp8,0,float32,plain,conditioned"]
    tables = nn.ModuleList()
    for format in map(parse_format, [*BLOCKS, *others, *conditioned]):
        packed, layout = packing.pack(random_weight(format, 40, 288)), Layout(format, 40, 288)
        tables.append(QuantizedEmbedding(packed, layout, nn.Embedding(40, 288)))
    head = QuantizedLinear(packed, layout)
    model = Apply(
        lambda m, ids: [t(ids) for t in m.tables] + [m.head(m.tables[0](ids))],
        tables=tables,
        head=head,
    )
    ids = torch.randint(40, (9, 5)).T
    torch.testing.assert_close(compiled(model)(ids), model(ids), rtol=1e-6, atol=1e-6)
    (program,) = programs(model)
    assert sum(type(step).__name__ == "Lookup" for step in program.steps) >= len(tables)
    with pytest.raises(IndexError, match="out of range"):
        compiled(model)(ids + 20)
