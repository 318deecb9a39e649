"""Turns a fused graph into a function of the model's inputs and the packed constants."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch.fx import Graph, GraphModule, Node, map_arg

from ..kernels.interface import AttentionKernel, BaseKernel, Kernel
from ..passes.finders.linears import product_of
from ..passes.fuse import fuse_norm_residuals
from ..passes.graph.editing import add_input, emit, erase_unused
from ..passes.graph.nodes import (
    CANONICAL,
    Pages,
    attention,
    attention_by,
    fused_linear,
    fused_linear_by,
    linear,
)
from ..passes.graph.spellings import call
from ..passes.graph.values import dtype
from ..passes.windows import find_windows
from ..program.program import Program
from ..program.provider import Provider
from .calls import to_expressions
from .handing_over import HandOver, device_to_compile_for
from .outline import Outline, outline
from .partitioning import Call, Emit, partition


class Piece(NamedTuple):
    provider: Provider
    program: Program
    constants: list[int]
    """Their positions among the plan's."""


class Parts(NamedTuple):
    """What a lowered graph is made of."""

    pieces: list[Piece]
    direct: list[int]
    """The constants that the calls around the programs take."""
    calls: Callable[[], list[Any]]
    """As `calls.to_expressions`."""


class Lowered(NamedTuple):
    run: Callable[..., Any]
    """Takes the graph's own inputs, and then what `bind` gave."""
    bind: Callable[[Sequence[Any]], list[Any]]
    """Takes the constants. A program resolves the addresses of its own here, once."""
    outline: Outline
    parts: Parts


def binder(
    parts: Parts, as_input: Callable[[Any], Any] = lambda constant: constant
) -> Callable[[Sequence[Any]], list[Any]]:
    loaded = [(piece.provider.load(piece.program), piece.constants) for piece in parts.pieces]

    def bind(given: Sequence[Any]) -> list[Any]:
        programs = (load([given[i] for i in constants]) for load, constants in loaded)
        return [*(as_input(given[i]) for i in parts.direct), *programs]

    return bind


def make_programs(
    graph: Graph,
    kernels: Mapping[Node, BaseKernel],
    providers: Mapping[Node, Provider],
    emit_call: Emit,
) -> None:
    """`providers` has the sites that programs may take."""
    erase_unused(reversed(graph.nodes))
    if providers:
        fuse_norm_residuals(graph)
        find_windows(graph, [node for node in providers if node.target is attention and node.users])
        partition(graph, kernels, providers, emit_call)


def make_calls(graph: Graph, kernels: Mapping[Node, BaseKernel]) -> set[Any]:
    """Turns each canonical node that is left into a plain call, and returns their functions."""
    own = set()
    for node in graph.nodes:
        if node.target is linear and _needs_no_conversion(node):
            node.target, node.args = F.linear, (node.args[0], *product_of(node)[:2])
        elif node.target in CANONICAL:
            kernel, function = kernels.get(node), node.target
            if isinstance(kernel, AttentionKernel):
                function = attention_by(kernel.attend)
            elif function is fused_linear and isinstance(kernel, Kernel) and kernel.takes_steps:
                function = fused_linear_by(kernel.run_step)
            _take_plain_arguments(node, function)
            own.add(node.target)
    return own


def lower(
    root: GraphModule, graph: Graph, kernels: Mapping[Node, BaseKernel], mode: str | None = None
) -> Lowered:
    """The graph's last inputs are the constants. `mode` is that of `torch.compile`."""
    constants = [node for node in graph.find_nodes(op="placeholder") if "constant" in node.meta]
    positions = {node: position for position, node in enumerate(constants)}
    pieces: list[Piece] = []

    def emit_call(found: Call, before: Node, values: list[Any]) -> Node:
        pieces.append(Piece(found.provider, found.program, [positions[x] for x in found.constants]))
        bound = add_input(graph, f"program_{len(pieces)}")
        return emit(
            before,
            "__call__",
            bound,
            list(found.symbols),
            found.inputs,
            found.weights,
            value=values,
        )

    providers = {node: kernel.provider for node, kernel in kernels.items() if kernel.provider}
    device = device_to_compile_for(graph, kernels)
    hand_over = None if device is None else HandOver(graph, kernels, device, mode)
    _let_kernels_append(graph, kernels)
    make_programs(graph, kernels, providers, emit_call)
    own = make_calls(graph, kernels)
    direct = [positions[node] for node in constants if node.users]
    for node in constants:
        if not node.users:
            graph.erase_node(node)
    parts = Parts(pieces, direct, functools.partial(to_expressions, graph))
    outlined = outline(graph)
    if hand_over is None:
        return Lowered(GraphModule(root, graph).forward, binder(parts), outlined, parts)
    outlined = outlined._replace(why_no_replay=hand_over.why_no_replay)
    return Lowered(hand_over.compile(root, own), binder(parts, hand_over.constant), outlined, parts)


def _needs_no_conversion(node: Node) -> bool:
    product = product_of(node)
    return product.multiply is None and all(dtype(x) is product.dtype for x in node.all_input_nodes)


def _let_kernels_append(graph: Graph, kernels: Mapping[Node, BaseKernel]) -> None:
    writers = {
        (keys.pages, keys.layer): kernel.append
        for node, kernel in kernels.items()
        if isinstance(kernel, AttentionKernel)
        and kernel.appends
        and isinstance(keys := node.args[1], Pages)
    }
    for node in graph.nodes if writers else ():
        if call(node).name == "cache_append":
            node.target = writers.get((node.args[0], node.args[4]), node.target)


def _take_plain_arguments(node: Node, function: Callable[..., Any]) -> None:
    """Generated code cannot spell a canonical node's settings, so a closure holds them."""
    template, sources = node.args, node.all_input_nodes

    def run(*values: Any) -> Any:
        return function(*map_arg(template, dict(zip(sources, values, strict=True)).__getitem__))

    run.__name__, node.meta["canonical"] = function.__name__, (function, template)
    node.target, node.args = run, tuple(sources)
