"""What qcompile assumes of torch's private interfaces."""

import torch
from torch.utils.checkpoint import checkpoint

from qcompile.torch_internals import tensors


def test_an_address_is_that_of_the_first_element():
    weight = torch.randn(4, 4)
    assert tensors.address(weight[1]) == weight.data_ptr() + 16


def test_use_counts_show_each_holder():
    weight = torch.nn.Parameter(torch.randn(4, 4))

    def counts():
        return *tensors.storage_uses([weight.untyped_storage()]), tensors.tensor_uses(weight)

    assert counts() == (2, 1)
    holders = [weight.data, weight.detach().numpy()]
    assert counts() == (4, 1)
    holders[:] = [torch._C.ScriptList([weight])]
    assert counts() == (2, 2)


def test_an_operation_on_a_view_raises_the_version():
    weight = torch.randn(4, 4)
    before = tensors.version(weight)
    with torch.inference_mode():
        weight[1].neg_()
    assert tensors.version(weight) > before


def test_the_first_pass_of_reentrant_checkpointing_is_recognized():
    seen = [tensors.will_be_recomputed()]
    with torch.inference_mode():
        seen.append(tensors.will_be_recomputed())

    def body(x):
        seen.append(tensors.will_be_recomputed())
        return 2 * x

    checkpoint(body, torch.ones(1, requires_grad=True), use_reentrant=True)
    assert seen == [False, False, True]
