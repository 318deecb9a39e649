"""The token budget."""

import pytest
import torch

import qcompile
from qcompile.kernels import roofline


@pytest.mark.parametrize(
    ("names", "serving", "offline"),
    [
        (["TPU v5 lite", "v5e", "TPU v5e", "v5litepod-8"], 512, 1024),
        (["TPU v5p", "v5p", "TPU v5"], 256, 512),
        (["TPU v6 lite", "v6e", "tpu-v6e", "Trillium"], 1024, 2048),
        (["NVIDIA H100 80GB HBM3", "H200", "cpu", torch.device("cpu"), "A10G"], 2048, 8192),
    ],
)
def test_each_chip_has_its_budget(names, serving, offline):
    for name in names:
        assert qcompile.token_budget(name) == serving
        assert qcompile.token_budget(name, "offline") == offline


def test_the_budget_follows_from_the_hardware_and_holds_for_int8(monkeypatch):
    chip = roofline.CHIPS["TPU v6e"]
    assert roofline.balance(chip, 2) == pytest.approx(560, rel=0.01)
    assert roofline.balance(chip, 1) == pytest.approx(560, rel=0.01)
    monkeypatch.setitem(roofline.CHIPS, "TPU v6e", chip._replace(bandwidth=chip.bandwidth / 4))
    assert qcompile.token_budget("v6e") == 4096


def test_the_budget_holds_the_largest_item():
    assert qcompile.token_budget("v5p", largest_item=2500) == 2500


def test_an_unknown_usage_is_refused():
    with pytest.raises(ValueError, match="did you mean serving"):
        qcompile.token_budget("cpu", "serve")
