import gc
import random
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from support import mlp, serving, tiny
from transformers import BertModel

import qcompile


def resident_megabytes():
    gc.collect()
    return int(re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1e3


def test_10000_calls_of_mixed_shapes_from_4_threads_are_right_in_flat_memory():
    model, draw = qcompile.compile(tiny(BertModel)), random.Random(0)
    inputs = [torch.randint(256, (draw.randint(1, 8), draw.randint(2, 100))) for _ in range(100)]
    expected = [model(ids)[0] for ids in inputs]

    @torch.no_grad()
    def is_right(index):
        return torch.allclose(model(inputs[index])[0], expected[index], atol=0.02)

    sizes = []
    with ThreadPoolExecutor(4) as pool:
        for _ in range(10):
            assert all(pool.map(is_right, draw.choices(range(100), k=1000)))
            sizes.append(resident_megabytes())
    # A leak of one output, or of 2 kB, in each call would show.
    assert sizes[-1] - sizes[1] < 16, sizes


def test_a_tight_loop_of_writes_beside_two_servers_loses_none():
    model, x = qcompile.compile(mlp()), torch.randn(5, 64)
    expected, weight = model(x), model[0].weight

    with serving(model, x):
        for _ in range(500):
            for _ in range(10):
                weight.neg_()
                weight.data.neg_()
            assert torch.equal(model(x), expected)
