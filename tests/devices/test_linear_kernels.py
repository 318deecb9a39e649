"""Every provider's linear kernels against the references of `qcompile.formats`."""

import pytest
import torch
from providers import KERNELS, multiply
from support import error
from test_conditioning import HARD, ORDINARY_ERROR, error_by_channel, format_for
from test_kernels import FORMATS

from qcompile.formats import int8, product, rounding

CASES = [
    pytest.param(kernel, format, id=f"{name}-{format}")
    for name, kernel in KERNELS.items()
    for format in FORMATS
    if name.startswith(("onednn", "ipex", "xla"))
    and not name.endswith("_xpu")
    and getattr(kernel, "code_type", None) == format.code_type
]
OWN_FORMAT_KERNELS = list(
    {case.values[0]: 0 for case in CASES if case.values[0].code_type.name != "uint8"}
)
pytestmark = pytest.mark.usefixtures("interpreted_pallas")


@pytest.mark.parametrize(("kernel", "format"), CASES)
@pytest.mark.parametrize(("tokens", "outputs", "inputs"), [(1, 64, 384), (70, 100, 200)])
def test_it_matches_the_reference(kernel, format, tokens, outputs, inputs, monkeypatch):
    monkeypatch.setitem(int8.WIDE_PEAK, kernel.activation_scheme, kernel.wide_peak)
    weight = rounding.quantize(torch.randn(outputs, inputs) + 0.3, format)
    x, bias = torch.randn(inputs, tokens, 1).permute(2, 1, 0), torch.randn(outputs)
    expected = product.linear(x, weight, bias, kernel.activation_scheme)
    # A float input keeps the 11 bits of float16. These two products keep the 8 of bfloat16.
    bits = 8 if kernel.name in ("ipex_w4a16", "xla_w8a8_tpu") else 11
    assert error(multiply(kernel, x, weight, bias), expected) < 2**-bits


@pytest.mark.parametrize("kernel", OWN_FORMAT_KERNELS, ids=lambda kernel: kernel.name)
def test_a_hard_weight_is_as_accurate_as_any_other(kernel):
    weight_dtype = kernel.policy["weight_dtype"]
    for case in ("a tiny column", "three directions"):
        matrix, x = HARD[case]()
        result = multiply(kernel, x, rounding.quantize(matrix, format_for(weight_dtype)), None)
        assert error_by_channel(result, x @ matrix.T) < ORDINARY_ERROR[weight_dtype]


@pytest.mark.parametrize(("kernel", "format"), CASES)
def test_zeros_huge_values_and_nan_stay_in_their_rows(kernel, format):
    weight, x = rounding.quantize(torch.randn(64, 128), format), torch.randn(4, 128)
    x[0], x[1, 5] = 0, torch.nan
    x[2:] *= torch.tensor([[1e30], [1e-20]])
    result = multiply(kernel, x, weight, None)
    assert not result[0].any()
    assert result[1].isnan().all()
    for row in (2, 3):
        assert error(result[row], x[row].double() @ rounding.dequantize(weight).double().T) < 0.04
