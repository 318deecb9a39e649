"""Writes the steps of each node that a program can compute."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Node

from ..kernels.interface import BaseKernel
from ..kernels.quantized import QuantizedKernel
from ..passes.graph import nodes
from ..passes.graph.spellings import call
from ..passes.graph.values import example, is_tensor
from ..program.records import views
from ..program.steps.step import Step
from ..program.values import ProgramError, require
from .convolutions import WRITERS
from .operands import GraphWriter
from .rules import RULES, arithmetic, results_of

# With a side this short, a product's time is that of reading its input or writing its result.
_THIN = 64


class Translation(NamedTuple):
    steps: list[Step]
    reads: set[Node]
    """The tensors whose memory the steps read. None of them is a view."""
    results: list[Node]


def translate(
    writer: GraphWriter, node: Node, kernels: Mapping[Node, BaseKernel]
) -> Translation | None:
    """`kernels` has the sites that programs may take. None leaves the node as written."""
    writer.steps = []
    try:
        _write(writer, node, kernels.get(node))
    except ProgramError:
        return None
    found = [
        (writer.nodes.get(view.value), use) for step in writer.steps for view, use in views(step)
    ]
    results = list(dict.fromkeys(x for x, use in found if x is not None and use == "result"))
    reads = {x for x, _ in found if x is not None}.difference(results)
    return Translation(writer.steps, reads, results) if writer.steps else None


def _write(writer: GraphWriter, node: Node, kernel: BaseKernel | None) -> None:
    name, args = call(node)
    if node.target in WRITERS:
        WRITERS[node.target](writer, node, kernel)
        return
    if kernel is not None:
        _write_site(writer, node, kernel, *writer.operands(node.args))
        return
    values = [example(x) for x in (node, *node.all_input_nodes)]
    require(
        all(x.is_cpu for x in values if isinstance(x, Tensor)), "only sites run on other devices"
    )
    if node.target is nodes.activation:
        arithmetic(str(node.args[1]), writer, node, node.args[0])
    elif node.target in (nodes.norm, nodes.norm_with_residual):
        x, norm, *residual = writer.operands(node.args)
        writer.norm(x, norm, residual[0] if residual else None, writer.result(node))
    elif node.target is nodes.rotary:
        writer.rotary(writer.operands(node.args)[0], writer.result(node))
    elif node.target is nodes.linear:
        x, product = writer.operands(node.args)
        require(
            product.multiply is None and min(product.weight.shape) <= _THIN, "torch's is faster"
        )
        writer.float_linear(x, product, writer.result(node))
    elif name == "cache_append":
        writer.append(*writer.operands(args))
    elif (
        name in RULES
        and writer.source_of(node) is None
        and (is_tensor(node) or name in ("sort", "max"))
    ):
        RULES[name](writer, node, *args)


def _write_site(writer: GraphWriter, node: Node, kernel: BaseKernel, *operands: Any) -> None:
    if node.target is nodes.attention:
        query, keys, scores, _ = operands
        writer.attention(kernel.format == "int8", query, keys, scores, writer.result(node))
        return
    assert isinstance(kernel, QuantizedKernel)
    if node.target is nodes.experts:
        x, product, ends = operands
        writer.experts(kernel.rounding, x, product.weight, ends, writer.result(node))
    else:
        results = {index: writer.result(part) for index, part in results_of(node).items()}
        x, norm, branches = operands
        writer.linear(kernel.rounding, x, norm, branches, results)
