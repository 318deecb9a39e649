import pytest
import torch
from support import compiled, error, mlp, rewritten

from qcompile.kernels import libraries


@pytest.mark.parametrize(
    ("options", "kernel"),
    [
        ({"kernels": "ipex", "weight_dtype": "int4"}, "ipex_w4a16"),
        ({"kernels": "ipex"}, "ipex_w8a16"),
        ({"kernels": "onednn"}, "onednn_w8a8"),
    ],
)
def test_a_named_provider_agrees_with_our_kernels_and_follows_updates(options, kernel):
    model, x = mlp(), torch.randn(3, 5, 64)
    for _ in range(2):
        expected = compiled(model, **options | {"kernels": "cpu"})(x)
        assert error(compiled(model, **options)(x), expected) < 0.02
        model[0].weight.neg_()
    assert [site.kernel for site in rewritten(model)] == [kernel] * 2


def test_a_library_without_the_operator_says_what_to_install():
    with pytest.raises(ImportError, match=r"no operator torch_ipex\.absent; install intel"):
        libraries.load_operator("intel_extension_for_pytorch", "torch_ipex.absent")
