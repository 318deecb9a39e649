"""The Arm kernels, cross-compiled and run under qemu-user."""

import subprocess
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import error
from test_blocks import BLOCKS, random_weight
from test_kernels import FORMATS, tolerance

from qcompile.formats import int8, packing, product
from qcompile.formats.format import SCALE_DTYPES
from qcompile.formats.table import parse_format
from qcompile.kernels.cpu import CODE_TYPES

PROGRAM = Path(__file__).parents[2] / "build" / "arm" / "step"
QEMU = "qemu-aarch64", "-cpu", "max", "-L", "/usr/aarch64-linux-gnu"
each_isa = pytest.mark.parametrize("isa", ["neon_dot", "neon_i8mm", "portable"])


def run_step(folder, words, *tensors):
    for index, tensor in enumerate(tensors):
        (folder / str(index)).write_bytes(tensor.numpy().tobytes())
    command = [*QEMU, PROGRAM, *map(str, [*words, *range(len(tensors))])]
    result = subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE)
    return torch.frombuffer(bytearray(result.stdout), dtype=torch.float32)


@each_isa
@pytest.mark.parametrize("scheme", ["dynamic", "none"])
@pytest.mark.parametrize("format", [*FORMATS, *map(parse_format, BLOCKS)], ids=str)
def test_linear_matches_the_reference(isa, scheme, format, tmp_path):
    for tokens, outputs, inputs in [(1, 64, 384), (23, 50, 200)]:
        weight, x = random_weight(format, outputs, inputs), torch.randn(tokens, inputs)
        words = [isa, "linear", tokens, inputs, outputs, CODE_TYPES.index(format.code_type)]
        words += [format.group_width(inputs), format.code_type.activation_span(format)]
        words += [SCALE_DTYPES.index(format.scale_dtype), int(format.rotated)]
        result = run_step(
            tmp_path,
            [*words, int(int8.WIDE_PEAK[scheme]), int(format.conditioned)],
            x,
            packing.pack(weight),
        )
        expected = product.linear(x, weight, None, scheme)
        assert error(result, expected.flatten()) < tolerance(format, scheme)


# The kind of step, its last number, and the error of its rounding.
ATTENTION = {
    "float": ("attention", 0, 1e-5),
    "int8": ("attention", 1, 0.03),
    "float32 pages": ("paged", 0, 1e-5),
    "bfloat16 pages": ("paged", 1, 0.01),
    "float16 pages": ("paged", 2, 1e-3),
    "int8 pages": ("paged", 4, 0.02),
    "e4m3 pages": ("paged", 5, 0.08),
    "e5m2 pages": ("paged", 6, 0.16),
}


@each_isa
@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("case", ATTENTION)
def test_attention_matches_torchs(isa, queries, case, tmp_path):
    kind, setting, limit = ATTENTION[case]
    q, k, v = torch.randn(queries, 3, 32), torch.randn(300, 3, 32), torch.randn(300, 3, 32)
    result = run_step(tmp_path, [isa, kind, 3, queries, 300, 32, setting], q, k, v)
    keep = torch.arange(300) <= torch.arange(300 - queries, 300)[:, None]
    heads = (x.transpose(0, 1) for x in (q, k, v))
    expected = F.scaled_dot_product_attention(*heads, keep, scale=0.25).transpose(0, 1)
    assert error(result, expected.flatten()) < limit
