"""On an accelerator, the device's own compiler takes the rewritten graph."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node

from ..formats import pages
from ..kernels import libraries
from ..kernels.interface import BaseKernel
from ..passes.graph.editing import erase_unused
from ..passes.graph.spellings import call
from ..passes.graph.values import SYMBOLIC, example, is_tensor, number, storage
from ..torch_internals.dynamo import compile_nested
from ..torch_internals.tensors import unwatched
from .replayable import inputs_of_replay, returned_memory, why_not_replayable, written_memory
from .replaying import RECORDERS, Replayer

COMPILERS = {"cuda": "inductor", "mps": "inductor", "xla": "openxla"}

_PLAIN_TORCH = {"cache_append": pages.append, "cache_read": pages.read}
"""The operators check their tables on the host, which would stall the device."""


def device_to_compile_for(graph: Graph, kernels: Mapping[Any, BaseKernel]) -> torch.device | None:
    """None if the graph is to run call by call."""
    if kernels:
        types = {kernel.device_type for kernel in kernels.values()}
    else:
        types = {device.type for device in _devices(graph) if _has_inductor(device)}
    if len(types) != 1 or not types <= COMPILERS.keys():
        return None
    return next(device for device in _devices(graph) if device.type in types)


def _devices(graph: Graph) -> set[torch.device]:
    return {example(node).device for node in graph.nodes if is_tensor(node)}


def _has_inductor(device: torch.device) -> bool:
    has_triton = device.type != "cuda" or libraries.version_of("triton") is not None
    return COMPILERS.get(device.type) == "inductor" and has_triton


_warned_of: set[str] = set()


def warn_of_no_kernel(device_type: str, reason: str) -> None:
    """Once for each type of device."""
    if device_type not in _warned_of:
        _warned_of.add(device_type)
        text = f"qcompile has no kernel for a graph on {device_type}, so Inductor runs it in float"
        warnings.warn(f"{text}: {reason}", stacklevel=1)


class HandOver:
    """Reads the graph while its nodes are canonical, and compiles it once they are plain calls."""

    def __init__(
        self, graph: Graph, kernels: Mapping[Node, BaseKernel], device: torch.device,
        mode: str | None,
    ) -> None:  # fmt: skip
        """`mode` is that of `torch.compile`."""
        self._graph, self._device, self._mode = graph, device, mode
        self._backend = COMPILERS[device.type]
        _fix_known_numbers(graph)
        erase_unused(reversed(graph.nodes))
        self._written, self._returned = written_memory(graph), returned_memory(graph)
        self.why_no_replay = (
            why_not_replayable(graph, kernels) if device.type in RECORDERS else None
        )

    def constant(self, constant: Any) -> Any:
        """A parameter has fixed sizes, and a CUDA graph of Inductor's reads it where it lies."""
        if self._backend == "openxla":
            return constant
        if isinstance(constant, tuple):
            return tuple(map(self.constant, constant))
        return nn.Parameter(constant, False) if isinstance(constant, Tensor) else constant

    def compile(self, root: GraphModule, own: set[Any]) -> Callable[..., Any]:
        """`own` are the functions that Dynamo need not look into, as AOTAutograd traces them."""
        graph, given = self._graph, self._graph.find_nodes(op="placeholder")
        positions = [position for position, node in enumerate(given) if node.users]
        inputs = [given[position] for position in positions]
        read_only = [position for position, node in enumerate(inputs) if self._is_read_only(node)]
        kinds = inputs_of_replay(inputs, self._written)
        is_dynamic = self._backend != "openxla" and any(
            isinstance(example(node), SYMBOLIC) for node in given
        )
        for node in list(graph.nodes):
            node.target, node.meta = _PLAIN_TORCH.get(call(node).name, node.target), {}
            if node.op == "placeholder" and not node.users:
                graph.erase_node(node)
        torch.compiler.allow_in_graph(list(own))
        forward = GraphModule(root, graph).forward
        compiled = compile_nested(forward, self._backend, self._mode, is_dynamic)
        run = functools.partial(_with_unwatched, compiled, read_only)
        if self._device.type in RECORDERS and self.why_no_replay is None and self._mode is None:
            run = Replayer(run, kinds, self._device)  # type: ignore[assignment]
        return lambda *arguments: run(*map(arguments.__getitem__, positions))

    def _is_read_only(self, node: Node) -> bool:
        """Of the matrices that may also be packed, such as a tied embedding."""
        return (
            self._device.type not in ("mps", "xla")
            and bool(node.meta.get("weight"))
            and example(node).dim() > 1
            and storage(node) not in (*self._written, *self._returned)
        )


def _with_unwatched(run: Callable[..., Any], positions: Sequence[int], *inputs: Any) -> Any:
    """Inductor asks for write pointers to all that it reads, which would look like an update."""
    own = list(inputs)
    for position in positions:
        own[position] = unwatched(own[position])
    return run(*own)


def _fix_known_numbers(graph: Graph) -> None:
    """Reading an attribute such as `eps` from its tensor would end Dynamo's graph."""
    for node in graph.find_nodes(op="call_method", target="item"):
        if isinstance(example(node), torch.SymFloat) and (value := number(node)) is not None:
            node.replace_all_uses_with(value)
            graph.erase_node(node)
