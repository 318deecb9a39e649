"""The operator of a layer whose outputs come from several packed weights, in one native call.

vLLM joins queries, keys and values. Each is packed on its own, as it is everywhere else, since each
has its own conditioning.
"""

import functools
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from ...export.operators.library import operator
from ...formats import packing
from ...kernels.cpu.linear import NativeLinear
from ...kernels.interface import digest
from ...passes.graph.sites import Branch, Product
from ...program.provider import Bound
from ...program.sizes import symbol
from ...program.writer import Writer

_KERNELS: dict[str, Sequence[NativeLinear]] = {}


def key_for(kernels: Sequence[NativeLinear]) -> str:
    """The operator's last argument. It is the same in every process, as cached graphs need."""
    key = digest([kernel.config_hash for kernel in kernels])
    _KERNELS[key] = kernels
    return key


@functools.cache
def _program(
    key: str, dtype: torch.dtype, bias_dtype: torch.dtype | None
) -> tuple[Bound, list[tuple[int, ...]]]:
    """For any count of rows. Also gives the shapes of a row and of the other tensors."""
    writer, rows, kernels = Writer(), symbol(0), _KERNELS[key]
    inputs, outputs = kernels[0].layout.in_features, sum(k.layout.out_features for k in kernels)
    x = writer.value("input", dtype, [rows, inputs])
    bias = None if bias_dtype is None else writer.value("input", bias_dtype, [outputs])
    y, start = writer.value("output", dtype, [rows, outputs]), 0
    for kernel, alike in itertools.groupby(kernels):
        branches, results = [], []
        for layout in (each.layout for each in alike):
            weight = writer.value("weight", packing.DTYPE, packing.packed_shape(layout))
            part = bias and bias.narrowed(0, start, layout.out_features)
            branches.append(Branch(Product(weight, part, dtype), dtype))
            results.append(y.narrowed(1, start, layout.out_features))
            start += layout.out_features
        writer.linear(kernel.rounding, x, None, branches, dict(enumerate(results)))
    run = kernels[0].provider.load(writer.program(writer.steps, [y.value], 1)[0])(())
    biases = [(outputs,)] * (bias is not None)
    return run, [(inputs,), *biases, *(packing.packed_shape(k.layout) for k in kernels)]


def _fake(x: Tensor, weights: list[Tensor], bias: Tensor | None, outputs: int, key: str) -> Tensor:
    return x.new_empty(x.shape[0], outputs)


@operator(
    "joined_linear(Tensor x, Tensor[] weights, Tensor? bias, int outputs, str key) -> Tensor", _fake
)
def _run(x: Tensor, weights: list[Tensor], bias: Tensor | None, outputs: int, key: str) -> Tensor:
    biases = [] if bias is None else [bias]
    run, shapes = _program(key, x.dtype, None if bias is None else bias.dtype)
    # Native code trusts them.
    if (found := [x.shape[1:], *[tensor.shape for tensor in biases + weights]]) != shapes:
        raise ValueError(f"the layer takes rows and tensors of the shapes {shapes}, got {found}")
    return run([x.shape[0]], [x, *biases], weights)[0]


def multiply(
    x: Tensor, weights: list[Tensor], bias: Tensor | None, outputs: int, key: str
) -> Tensor:
    """`x @ W.T + bias`, where `weights` are the packed runs of rows of `W`."""
    y: Tensor = torch.ops.qcompile.joined_linear.default(
        x.reshape(-1, x.shape[-1]), weights, bias, outputs, key
    )
    return y.view(*x.shape[:-1], outputs)
