"""The main job, for an environment with only torch and qcompile."""

import shutil
import sys
import unittest

import torch

sys.modules.setdefault("transformers", None)
assert not any(map(shutil.which, ("cc", "c++", "gcc", "g++", "clang")))

model = torch.nn.TransformerEncoderLayer(256, 4, batch_first=True).eval()
x, fast = torch.randn(2, 32, 256), torch.compile(model, backend="qcompile")
with torch.no_grad():
    assert 0 < (fast(x) - model(x)).norm() < 0.03 * model(x).norm()

import qcompile  # noqa: E402
from qcompile.cli import main  # noqa: E402

assert all(site.kernel.startswith("cpu_") for site in qcompile.explain(fast).sites)
for feature in (
    lambda: qcompile.load("."),
    lambda: qcompile.KVCache,
    lambda: qcompile.save(model, "x"),
):
    with unittest.TestCase().assertRaisesRegex(ImportError, "pip install transformers"):  # noqa: PT027
        feature()
assert main(["doctor"]) == 0
assert main(["bench"]) != 0
print("done")
