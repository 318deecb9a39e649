"""What qcompile assumes of torch's private interfaces."""

import torch
from torch.utils.checkpoint import checkpoint

from qcompile.torch_internals import tensors


def test_a_mark_survives_reads_and_no_write():
    weight = torch.randn(4, 4)
    start = weight.data_ptr()
    assert tensors.mark(weight)
    assert tensors.address(weight[1]) == start + 16
    weight.sum()
    assert tensors.is_marked(weight)
    weight.data[0] = 1
    assert not tensors.is_marked(weight)
    assert weight.data_ptr() == start


def test_foreign_memory_can_be_marked_only_once_moved():
    weight = torch.frombuffer(bytearray(range(16)), dtype=torch.uint8)
    assert not tensors.mark(weight)
    tensors.move_to_own_memory(weight)
    assert tensors.mark(weight)
    assert weight.tolist() == list(range(16))


def test_the_first_pass_of_reentrant_checkpointing_is_recognized():
    seen = [tensors.will_be_recomputed()]
    with torch.inference_mode():
        seen.append(tensors.will_be_recomputed())

    def body(x):
        seen.append(tensors.will_be_recomputed())
        return 2 * x

    checkpoint(body, torch.ones(1, requires_grad=True), use_reentrant=True)
    assert seen == [False, False, True]
