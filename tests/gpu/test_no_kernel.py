"""The CPU stands in for Apple's and AMD's GPUs."""

import pytest
import torch
from support import INT8_ERROR, compiled, error, mlp, rewritten
from test_kernels import FORMATS

import qcompile
from qcompile.compiler import handing_over
from qcompile.formats import packing, product, rounding
from qcompile.formats.format import Layout
from qcompile.formats.table import parse_format
from qcompile.kernels import metal, registry, unpacked
from qcompile.passes.graph.sites import LinearSite
from qcompile.weights.layers import QuantizedLinear

generated = torch._inductor.metrics


@pytest.fixture
def only(monkeypatch):
    def use(*kernels):
        for kernel in kernels:
            monkeypatch.setattr(kernel, "device_type", "cpu")
        monkeypatch.setattr(registry, "_KERNELS", list(kernels))
        registry.kernel_for.cache_clear()

    monkeypatch.setitem(handing_over.COMPILERS, "cpu", "inductor")
    monkeypatch.setattr(handing_over, "_warned_of", set())
    yield use
    registry.kernel_for.cache_clear()


@pytest.fixture
def cpus_own_4_bits(monkeypatch):
    """The CPU's operators have other names, and take one code to an element."""

    def convert(pairs, tiles):
        codes = torch.stack([pairs >> 4, pairs & 15], -1).flatten(1).int()
        return torch._convert_weight_to_int4pack_for_cpu(codes, tiles)

    monkeypatch.setattr(torch, "_convert_weight_to_int4pack", convert)
    monkeypatch.setattr(torch, "_weight_int4pack_mm", torch._weight_int4pack_mm_for_cpu)


def test_inductor_takes_a_graph_with_no_kernel_and_one_warning_says_so(only):
    only()
    model, x, before = mlp(), torch.randn(3, 64), generated.generated_kernel_count
    with pytest.warns(UserWarning, match="no kernel for a graph on cpu") as caught:
        results = [compiled(model, dynamic=False)(x), qcompile.compile(mlp())(x)]
    assert len([w for w in caught if "no kernel" in str(w.message)]) == 1
    assert error(results[0], model(x)) < 1e-6
    assert generated.generated_kernel_count > before


def test_a_packed_weight_is_unpacked_once(only, monkeypatch):
    only(unpacked.KERNELS[1])
    monkeypatch.setitem(handing_over.COMPILERS, "cpu", "aot_eager")
    weight = rounding.quantize(torch.randn(64, 128), parse_format("fp8,0,float32,plain"))
    layer = QuantizedLinear(packing.pack(weight), Layout(weight.format, 64, 128)).eval()
    calls, unpack = [], packing.unpack
    monkeypatch.setattr(packing, "unpack", lambda *given: calls.append(0) or unpack(*given))
    qcompile.compile(layer)
    for x in torch.randn(3, 2, 128):
        assert error(layer(x), x @ rounding.dequantize(weight).T) < 1e-6
    assert len(calls) == 1


def test_apples_product_runs_inside_inductors_code(only):
    only(*metal.KERNELS)
    model, x = mlp(), torch.randn(3, 64)
    assert 0 < error(compiled(model)(x), model(x)) < INT8_ERROR
    assert [site.kernel for site in rewritten(model)] == ["metal_w8a16"] * 2


@pytest.mark.usefixtures("cpus_own_4_bits")
@pytest.mark.parametrize(
    "format", [f for f in FORMATS if f.code_type.name in ("int8", "uint4")], ids=str
)
def test_apples_products_match_the_reference(format):
    kernel = next(kernel for kernel in metal.KERNELS if kernel.code_type == format.code_type)
    site = LinearSite(250, 70, format=str(format), stored=True)
    if format.group_size == 96:
        assert "whole groups" in kernel.can_implement(site)
        return
    assert kernel.can_implement(site) is None
    weight, x, bias = (
        rounding.quantize(torch.randn(70, 250), format),
        torch.randn(3, 250),
        torch.randn(70),
    )
    bound = kernel.bind(site)
    result = bound(x, bound.prepare(packing.pack(weight)), bias)
    assert error(result, product.linear(x, weight, bias, "none")) < 2**-14
