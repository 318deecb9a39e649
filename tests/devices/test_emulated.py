"""Instruction sets that this CPU lacks: Arm under qemu-user, and AMX with AVX-512 in plain C++."""

import subprocess
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import error
from test_blocks import BLOCKS, random_weight
from test_kernels import FORMATS, tolerance

from qcompile.formats import int8, packing, product, rounding
from qcompile.formats.format import SCALE_DTYPES
from qcompile.formats.table import parse_format
from qcompile.kernels.cpu import CODE_TYPES

BUILD = Path(__file__).parents[2] / "build"
ARM = "qemu-aarch64", "-cpu", "max", "-L", "/usr/aarch64-linux-gnu", BUILD / "arm" / "step"
COMMANDS = {"neon_dot": ARM, "neon_i8mm": ARM, "portable": ARM, "amx": [BUILD / "amx" / "step"]}
each_isa = pytest.mark.parametrize("isa", COMMANDS)


def run_step(folder, words, *tensors):
    for index, tensor in enumerate(tensors):
        (folder / str(index)).write_bytes(tensor.numpy().tobytes())
    command = [*COMMANDS[words[0]], *map(str, [*words, *range(len(tensors))])]
    result = subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE)
    return torch.frombuffer(bytearray(result.stdout), dtype=torch.float32)


def run_linear(folder, isa, x, weight, scheme):
    format, (tokens, inputs) = weight.format, x.shape
    words = [isa, "linear", tokens, inputs, len(weight.codes), CODE_TYPES.index(format.code_type)]
    words += [format.group_width(inputs), format.code_type.activation_span(format)]
    words += [SCALE_DTYPES.index(format.scale_dtype), int(format.rotated)]
    words += [int(int8.WIDE_PEAK[scheme]), int(format.conditioned), int(format.nested)]
    return run_step(folder, words, x, packing.pack(weight)).view(tokens, -1)


@each_isa
@pytest.mark.parametrize("scheme", ["dynamic", "none"])
@pytest.mark.parametrize("format", [*FORMATS, *map(parse_format, BLOCKS)], ids=str)
def test_linear_matches_the_reference(isa, scheme, format, tmp_path):
    for tokens, outputs, inputs in [(1, 64, 384), (3, 200, 256), (23, 50, 200)]:
        weight, x = random_weight(format, outputs, inputs), torch.randn(tokens, inputs)
        result = run_linear(tmp_path, isa, x, weight, scheme)
        assert error(result, product.linear(x, weight, None, scheme)) < tolerance(format, scheme)


@pytest.mark.parametrize("scheme", ["dynamic", "none"])
@pytest.mark.parametrize("shape", [(16, 16, 64), (33, 200, 96), (70, 100, 416)], ids=str)
def test_the_matrix_unit_gives_the_bits_of_vnni(scheme, shape, tmp_path, capfd):
    tokens, outputs, inputs = shape
    weight = rounding.quantize(torch.randn(outputs, inputs), int8.INT8)
    x = torch.randn(tokens, inputs)
    few = torch.cat([run_linear(tmp_path, "amx", rows, weight, scheme) for rows in x.split(3)])
    (in_self_check,) = set(capfd.readouterr().err.split())
    assert torch.equal(run_linear(tmp_path, "amx", x, weight, scheme), few)
    assert int(capfd.readouterr().err) > int(in_self_check)


def test_a_matrix_unit_with_wrong_sums_is_not_used(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("BROKEN_MATRICES", "1")
    weight = rounding.quantize(torch.randn(16, 64), int8.INT8)
    with pytest.raises(subprocess.CalledProcessError):
        run_linear(tmp_path, "amx", torch.randn(16, 64), weight, "dynamic")
    assert "this CPU lacks amx" in capfd.readouterr().err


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
@pytest.mark.parametrize("queries", [1, 7, 40])
@pytest.mark.parametrize("case", ATTENTION)
def test_attention_matches_torchs(isa, queries, case, tmp_path):
    kind, setting, limit = ATTENTION[case]
    q, k, v = torch.randn(queries, 3, 32), torch.randn(300, 3, 32), torch.randn(300, 3, 32)
    result = run_step(tmp_path, [isa, kind, 3, queries, 300, 32, setting], q, k, v)
    keep = torch.arange(300) <= torch.arange(300 - queries, 300)[:, None]
    heads = (x.transpose(0, 1) for x in (q, k, v))
    expected = F.scaled_dot_product_attention(*heads, keep, scale=0.25).transpose(0, 1)
    assert error(result, expected.flatten()) < limit
