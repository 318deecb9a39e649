"""The int8 product alone, through `torch.compile`, as a share of this machine's roofs."""

import itertools
import statistics

import roofs
import torch
from torch import nn

from qcompile.cli.timing import time_round
from qcompile.kernels import roofline
from qcompile.messages import table

# Tokens, the sizes that the input passes through, and how many times with other weights.
CASES = {
    "BERT 768 x 768, 128 tokens": (128, (768, 768), 12),
    "BERT 768 x 3072 and back, 128 tokens": (128, (768, 3072, 768), 12),
    "4096 x 4096, 1 token, 400 MB": (1, (4096, 4096), 24),
    "576 x 1536 and back, 1 token, 350 MB": (1, (576, 1536, 576), 200),
}


@torch.no_grad()
def measure(tokens, sizes, repeats):
    shapes = list(itertools.pairwise(sizes)) * repeats
    model = nn.Sequential(*(nn.Linear(*shape) for shape in shapes))
    torch.compiler.reset()
    fast, x = torch.compile(model, backend="qcompile"), torch.randn(tokens, sizes[0])
    fast(x)
    shares, times = [], []
    for _ in range(9):
        machine = roofs.measure()
        times.append(time_round(lambda: fast(x), 0.3))
        limit = repeats * sum(
            roofline.seconds(machine, tokens, *shape) for shape in shapes[: len(sizes) - 1]
        )
        shares.append(limit / times[-1])
    bound = "memory" if tokens < roofline.balance(machine) else "compute"
    return [f"{1e3 * statistics.median(times):.2f}", bound, f"{statistics.median(shares):.0%}"]


if __name__ == "__main__":
    rows = [[name, *measure(*case)] for name, case in CASES.items()]
    print(*table([["layers", "ms", "bound by", "share of the roof"], *rows]), sep="\n")
