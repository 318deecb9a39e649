"""A canonical graph's sites, and the kernel that each of them gets."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ..config import Config
from ..formats import packing
from ..kernels.interface import BaseKernel, Kernel
from ..kernels.quantized import PackedKernel
from ..kernels.registry import all_kernels, describe
from ..kernels.selection import ALL, SKIPPED, Route, check_kernel_names, select
from ..passes.finders.attention import attention_site, nearest_weight
from ..passes.finders.convolutions import convolution_site
from ..passes.finders.experts import stack_of
from ..passes.finders.linears import WeightView, linear_site, parameter_of, product_of, weight_view
from ..passes.graph import nodes
from ..passes.graph.editing import add_input, copy_graph
from ..passes.graph.sites import LinearSite, Site
from ..passes.graph.spellings import call
from ..passes.graph.values import example
from ..torch_internals.tensors import new_fake
from .capture import Captured
from .comparing import Compare, add_comparisons
from .lowering import Lowered
from .straight_through import straight_through


@dataclass(frozen=True)
class Place:
    """A site as the graph knows it. The graph may serve many instances, so it has no name."""

    kind: str
    weight: int | None
    """Which of `Planner.weights` it multiplies by or, for attention, its queries come from."""
    view: WeightView | None
    device: torch.device
    node: Node | None
    site: Site | None
    left: str | None = None


class Roles(NamedTuple):
    """Instances that share a graph may differ in these places."""

    skipped: frozenset[int]
    output_layers: frozenset[int]


class Routed(NamedTuple):
    """A copy of the graph in which each site calls its kernel."""

    graph: Graph
    kernels: dict[Node, BaseKernel]
    folds: list[int]
    """The places whose constants follow the graph's own inputs."""


@dataclass(frozen=True)
class Plan:
    routes: list[Route]
    """One per place."""
    folds: list[int]
    lowered: Lowered | None
    """None if no place has a kernel."""


class Planner:
    """Knows a graph's places, which is enough to select their kernels."""

    reason_to_leave: str | None = None
    attributes: tuple[Tensor, ...] = ()
    sharded: tuple[int, ...] = ()
    """Both as in `Captured`."""
    is_untraced = False
    """Whether the graph is one layer's, and was written without a trace."""

    def __init__(
        self, config: Config, places: list[Place], weights: list[int], paths: list[str]
    ) -> None:
        self.config, self.places, self.paths = config, places, paths
        self.weights = weights
        """The positions of the inputs that the places refer to."""
        self._kernels = all_kernels()
        self._routes: dict[tuple[Site, torch.device], Route] = {}

    def select(self, roles: Roles) -> list[Route]:
        places = range(len(self.places))
        return [self._route(i, i in roles.skipped, i in roles.output_layers) for i in places]

    def _route(self, index: int, is_skipped: bool, is_output_layer: bool) -> Route:
        place = self.places[index]
        if place.site is None or is_skipped:
            return Route(None, {ALL: place.left or SKIPPED})
        site = place.site
        if isinstance(site, LinearSite):
            site = replace(site, is_output_layer=is_output_layer)
        if (site, place.device) not in self._routes:
            config = self.config.for_device(place.device.type)
            check_kernel_names(config, self._kernels)
            device = describe(place.device, config.isa)
            self._routes[site, place.device] = select(site, config, device, self._kernels)
        return self._routes[site, place.device]


class GraphPlanner(Planner):
    """Finds the places in a graph, and routes them to their kernels."""

    def __init__(self, captured: Captured, config: Config, reason_to_leave: str | None) -> None:
        super().__init__(config, [], [], [])
        self.captured, self.reason_to_leave = captured, reason_to_leave
        self.attributes, self.sharded = captured.attributes, captured.sharded
        self.is_untraced = "is_untraced" in captured.root.meta
        inputs = captured.graph.find_nodes(op="placeholder")
        self._inputs = {node: position for position, node in enumerate(inputs)}
        self._indices: dict[Node, int] = {}
        if reason_to_leave is None:
            self.places = [place for node in captured.graph.nodes if (place := self._place(node))]
        else:
            for node in inputs:
                if node.meta["weight"] and example(node).dim() > 1:
                    self._index(node)

    def route(self, routes: list[Route], compare: Compare | None = None) -> Routed:
        """With `compare`, the graph runs in float, and that gets each kernel's result beside it."""
        chosen = {i: route.kernel for i, route in enumerate(routes) if route.kernel is not None}
        graph, copies = copy_graph(self.captured.graph)
        sites = {i: copies[node] for i in chosen if (node := self.places[i].node) is not None}
        if compare is not None:
            sites = add_comparisons(sites, compare)
        folds = {
            i: None for i, kernel in chosen.items() if isinstance(kernel, Kernel) and kernel.folds
        }
        for i, kernel in chosen.items():
            kernel.load()
            if isinstance(kernel, Kernel) and (i in folds or isinstance(kernel, PackedKernel)):
                constant = self._add_constant(graph, i, kernel) if i in folds else None
                self._use_kernel(sites[i], kernel, constant)
        return Routed(graph, {sites[i]: kernel for i, kernel in chosen.items()}, list(folds))

    def _index(self, parameter: Node | None) -> int | None:
        if parameter is not None and parameter not in self._indices:
            self._indices[parameter] = len(self.weights)
            self.weights.append(self._inputs[parameter])
            self.paths.append(parameter.meta["path"])
        return None if parameter is None else self._indices[parameter]

    def _place(self, node: Node) -> Place | None:
        if node.target is nodes.linear:
            weight = product_of(node).weight
            parameter = parameter_of(weight)
            assert parameter is not None
            view = weight_view(weight, parameter)
            return Place(
                "linear",
                self._index(parameter),
                view,
                example(node).device,
                node,
                linear_site(node),
            )
        if node.target is nodes.convolution:
            parameter, by_taps, layer = convolution_site(node)
            device = example(node).device
            return Place("convolution", self._index(parameter), by_taps, device, node, layer)
        if (site := node.meta.get("experts")) is not None:
            parameter, view = stack_of(node)
            return Place("linear", self._index(parameter), view, example(node).device, node, site)
        if node.target is nodes.attention:
            anchor = self._index(nearest_weight(node))
            return Place(
                "attention", anchor, None, example(node).device, node, attention_site(node)
            )
        if "left" in node.meta:
            kind, parameter, reason = node.meta["left"]
            return Place(
                kind, self._index(parameter), None, example(node).device, None, None, reason
            )
        return None

    def _add_constant(self, graph: Graph, index: int, kernel: Kernel) -> Node:
        place, constant = self.places[index], add_input(graph, f"constant_{index}")
        assert place.weight is not None
        assert place.view is not None
        constant.meta |= {"constant": index, "path": self.paths[place.weight]}
        if isinstance(kernel, PackedKernel) and place.node is not None:
            stack = place.view.shape[:-2] if place.kind == "linear" else ()
            shape = *stack, *packing.packed_shape(kernel.layout)
            constant.meta["example_value"] = new_fake(example(place.node), shape, packing.DTYPE)
        return constant

    def _use_kernel(self, site: Node, kernel: Kernel, constant: Node | None) -> None:
        """Without a constant, the kernel reads the packed weight that the model holds."""
        if "experts" in site.meta:
            x, stack, ends, *_ = call(site).args
            multiply = kernel.multiply_experts
            product = nodes.Product(constant or stack, None, example(site).dtype, multiply)
            site.target, site.args, site.kwargs = nodes.experts, (x, product, ends), {}
            return
        weight, bias, dtype, _ = product_of(site)
        if not self.captured.for_training:
            site.update_arg(1, nodes.Product(constant or weight, bias, dtype, kernel.__call__))
        elif constant is not None:
            site.target = straight_through(kernel, dtype)
            site.args = site.args[0], weight, bias, constant
