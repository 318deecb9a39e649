"""Writes the steps of the nodes whose channels are last."""

from collections.abc import Sequence
from dataclasses import replace

from torch.fx import Node

from ..kernels.interface import BaseKernel
from ..kernels.quantized import QuantizedKernel
from ..passes.graph import nodes, sites
from ..program.steps.convolution import (
    ChannelNorm,
    Convolution,
    FloatConvolution,
    Patches,
    Pooling,
    Taps,
)
from ..program.steps.elementwise import Elementwise
from ..program.steps.linear import Branch, Product
from ..program.steps.norm import BatchNorm
from ..program.values import View, require
from ..program.writer import regrouped, required
from .operands import GraphWriter

# Along fewer elements than this, a copy spends its time in moving from one run to the next.
_SHORT_RUN = 16


def _images(writer: GraphWriter, x: View) -> View:
    x = x if x.rank == 4 else x.with_dimension(1)
    if x.is_dense_from(-1) or not isinstance(x.shape[3], int) or x.shape[3] >= _SHORT_RUN:
        return writer.with_dense_rows(x)  # type: ignore[no-any-return]
    dense, planes = writer.value("scratch", x.dtype, x.shape), [0, 3, 1, 2]
    writer.add(Elementwise("copy", True, (x.permuted(planes),), dense.permuted(planes)))
    return dense


def _patches(taps: Sequence[sites.Taps], output: View) -> Patches:
    rows, columns = (Taps(*along[:4]) for along in (sites.Taps(1), *taps)[-2:])
    return Patches(rows, columns, *(1, *output.shape[1:-1])[-2:])


def _batch_norm(writer: GraphWriter, norm: sites.BatchNorm) -> BatchNorm:
    return BatchNorm(norm.epsilon, *map(writer.with_dense_rows, norm[1:]))


def _matrix(result: View) -> View:
    return required(regrouped(result, result.rank - 1))


def _convolution(writer: GraphWriter, node: Node, kernel: BaseKernel | None) -> None:
    require(kernel, "it has no kernel")
    x, product, taps, groups, epilogue = writer.operands(node.args)
    x, output, weight = _images(writer, x), writer.result(node), product.weight
    if not isinstance(kernel, QuantizedKernel):
        weight = writer.with_dense_rows(writer.grouped(weight, 1))
    branch = Branch(
        Product(weight, writer.with_dense_rows(product.bias)),
        _matrix(output),
        epilogue.activation or "none",
        residual=writer.matrix(epilogue.residual),
        batch_norm=epilogue.batch_norm and _batch_norm(writer, epilogue.batch_norm),
        rectified=epilogue.rectified,
    )
    if isinstance(kernel, QuantizedKernel):
        rounding, patches = kernel.rounding, _patches(taps, output)
        if rounding.activation_scheme == "dynamic" and patches.taps > 1:
            rounding = replace(rounding, activation_scheme="patches")
        writer.add(Convolution(x, patches, rounding, branch))
    else:
        writer.add(FloatConvolution(x, _patches(taps, output), groups, branch))


def _pooling(writer: GraphWriter, node: Node, _: object) -> None:
    (x, taps, kind), output = writer.operands(node.args), writer.result(node)
    writer.add(Pooling(kind, _images(writer, x), _patches(taps, output), _matrix(output)))


def _channel_norm(writer: GraphWriter, node: Node, _: object) -> None:
    x, norm, groups, activation = writer.operands(node.args)
    output = required(regrouped(writer.result(node), 1, x.rank - 1))
    x = writer.with_dense_rows(writer.grouped(x, 1, x.rank - 1))
    writer.add(ChannelNorm(x, _batch_norm(writer, norm), groups, activation or "none", output))


WRITERS = {
    nodes.convolution: _convolution,
    nodes.pooling: _pooling,
    nodes.channel_norm: _channel_norm,
}
"""By a node's target. Each takes the writer, the node and its kernel."""
