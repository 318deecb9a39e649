"""Gathers runs of native nodes into programs, so that a whole transformer is one native call."""

from collections.abc import Mapping

from torch.fx import Graph, Node

from ..kernels.cpu.native import NativeKernel
from ..kernels.interface import Kernel
from ..passes.graph import nodes
from ..passes.graph.editing import is_pure
from ..passes.graph.effects import Effects, written
from ..passes.graph.sizes import Sizes
from .layouts import Tokens, outside_inputs, tokens_of
from .steps import build_program


class _Group:
    def __init__(self, kernel: NativeKernel, effects: Effects) -> None:
        self.kernel = kernel
        self.effects = effects
        self.tokens: Tokens | None = None
        self.members: list[Node] = []
        self.results: set[Node] = set()
        self.waiting: list[Node] = []
        """Other nodes that need a member's result, and so move to after the program."""
        self.later: set[Node] = set()
        self.written: set[object] = set()

    def feeds(self, node: Node) -> bool:
        sources = node.all_input_nodes
        return any(x in self.later for x in sources) or bool(
            self.written & self.effects.memory(sources)
        )

    def admits(self, node: Node, tokens: Tokens) -> bool:
        joined = tokens if self.tokens is None else self.tokens.join(tokens)
        return joined is not None and not self.later & outside_inputs(node, joined, self.results)

    def add(self, node: Node, tokens: Tokens) -> None:
        self.tokens = tokens if self.tokens is None else self.tokens.join(tokens)
        self.members.append(node)
        self.later.add(node)
        self.results.add(node)
        self.written |= self.effects.memory(written(node) or [])

    def defer(self, node: Node) -> None:
        self.later.add(node)
        if any(x.target is nodes.fused_linear and x in self.results for x in node.all_input_nodes):
            self.results.add(node)
        else:
            self.waiting.append(node)


def group_native_nodes(graph: Graph, kernels: Mapping[Node, Kernel]) -> None:
    native = {node: kernel for node, kernel in kernels.items() if isinstance(kernel, NativeKernel)}
    if not native:
        return
    effects, sizes = Effects(graph), Sizes(graph)
    # Norms, rotary embeddings and cache writes have no kernel of their own, and join any program.
    default = next(iter(native.values()))
    group = _Group(default, effects)

    def close(before: Node, kernel: NativeKernel) -> _Group:
        if group.tokens is not None:
            build_program(
                group.members, group.waiting, group.tokens, native, group.kernel, sizes, before
            )
        return _Group(kernel, effects)

    for node in list(graph.nodes):
        kernel = native.get(node, group.kernel)
        tokens = tokens_of(node, node in native, group.tokens)
        if tokens is not None:
            if kernel.isa != group.kernel.isa or not group.admits(node, tokens):
                group = close(node, kernel)
                tokens = tokens_of(node, node in native, None) or tokens
            group.add(node, tokens)
        elif node.op == "output" or effects.has_effect(node):
            group = close(node, kernel)
        elif group.feeds(node):
            if is_pure(node) and not group.written & effects.memory(node.all_input_nodes):
                group.defer(node)
            else:
                group = close(node, kernel)
