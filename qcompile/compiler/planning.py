"""From a canonical graph to a function: select each site's kernel, fuse, and lower."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node

from ..config import Config
from ..kernels.interface import Kernel
from ..kernels.quantized import PackedKernel
from ..kernels.registry import all_kernels, describe
from ..kernels.selection import ALL, SKIPPED, Route, check_kernel_names, select
from ..passes.finders.attention import attention_site, nearest_weight
from ..passes.finders.experts import stack_of
from ..passes.finders.linears import WeightView, linear_site, parameter_of, product_of, weight_view
from ..passes.fuse import fuse
from ..passes.graph import nodes
from ..passes.graph.editing import copy_graph
from ..passes.graph.sites import LinearSite, Site
from ..passes.graph.spellings import call
from ..passes.graph.values import example
from ..torch_internals.graphs import dotted
from ..weights import naming
from ..weights.training import straight_through
from .capture import Captured
from .comparing import Compare, add_comparisons
from .lowering import lower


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


@dataclass(frozen=True)
class Plan:
    routes: list[Route]
    """One per place."""
    folds: list[int]
    """The places whose constants follow the graph's own inputs."""
    run: Callable[..., Any] | None
    """None if no place has a kernel."""


class Planner:
    def __init__(
        self,
        captured: Captured,
        config: Config,
        reason_to_leave: str | None,
        mode: str | None = None,
    ) -> None:
        self._mode = mode
        self.captured = captured
        self.config = config
        self.reason_to_leave = reason_to_leave
        inputs = captured.graph.find_nodes(op="placeholder")
        self.weights: list[int] = []
        """The positions of the inputs that the places refer to."""
        self.paths: list[str] = []
        self._inputs = {node: position for position, node in enumerate(inputs)}
        self._indices: dict[Node, int] = {}
        self._kernels = all_kernels()
        self._plans: dict[tuple[frozenset[int], frozenset[int]], Plan] = {}
        if reason_to_leave is None:
            self.places = [place for node in captured.graph.nodes if (place := self._place(node))]
        else:
            self.places = []
            for node in inputs:
                if node.meta["weight"] and example(node).dim() > 1:
                    self._index(node)

    def plan(self, weights: Sequence[Tensor], model: nn.Module | None) -> Plan:
        """Instances that share this graph may differ in its skipped and output layers."""
        roles = self._roles(weights, model)
        if roles not in self._plans:
            self._plans[roles] = self._lower(self._routes(*roles))
        return self._plans[roles]

    def routes(self, weights: Sequence[Tensor], model: nn.Module | None) -> list[Route]:
        return self._routes(*self._roles(weights, model))

    def plan_comparison(self, plan: Plan, compare: Compare) -> Plan:
        """Runs in float, and gives `compare` each kernel's result on the same input."""
        return self._lower(plan.routes, compare)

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

    def _roles(
        self, weights: Sequence[Tensor], model: nn.Module | None
    ) -> tuple[frozenset[int], frozenset[int]]:
        """The places that `skip` matches, and those that are the model's output layer."""
        names = {} if model is None else naming.tensor_names(model)
        skipped, outputs = set(), set()
        for index, place in enumerate(self.places):
            if place.weight is not None:
                weight, globs = (
                    weights[place.weight],
                    self.config.for_device(place.device.type).skip,
                )
                aliases = names.get(id(weight)) or [dotted(self.paths[place.weight])]
                if naming.is_skipped(place.kind, aliases, globs):
                    skipped.add(index)
                if naming.is_output_layer(model, weight, aliases):
                    outputs.add(index)
            elif "*" in self.config.for_device(place.device.type).skip:
                skipped.add(index)
        if model is not None and weights:
            naming.warn_of_unmatched(model, self.config.for_device(weights[0].device.type).skip)
        return frozenset(skipped), frozenset(outputs)

    def _routes(self, skipped: frozenset[int], outputs: frozenset[int]) -> list[Route]:
        return [self._route(i, i in skipped, i in outputs) for i in range(len(self.places))]

    def _route(self, index: int, is_skipped: bool, is_output_layer: bool) -> Route:
        place = self.places[index]
        if place.site is None or is_skipped:
            return Route(None, {ALL: place.left or SKIPPED})
        config = self.config.for_device(place.device.type)
        if index == 0:
            check_kernel_names(config, self._kernels)
        site = place.site
        if isinstance(site, LinearSite):
            site = replace(site, is_output_layer=is_output_layer)
        return select(site, config, describe(place.device, config.isa), self._kernels)

    def _lower(self, routes: list[Route], compare: Compare | None = None) -> Plan:
        chosen = {i: route.kernel for i, route in enumerate(routes) if route.kernel is not None}
        if not chosen:
            return Plan(routes, [], None)
        for kernel in chosen.values():
            kernel.load()
        graph, copies = copy_graph(self.captured.graph)
        sites = {i: copies[node] for i in chosen if (node := self.places[i].node) is not None}
        if compare is not None:
            sites = add_comparisons(sites, compare)
        folds = [i for i, kernel in chosen.items() if kernel.kind == "linear" and kernel.folds]
        kernels: dict[Node, Kernel] = {sites[i]: kernel for i, kernel in chosen.items()}
        with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
            for i, kernel in chosen.items():
                if i in folds or isinstance(kernel, PackedKernel):
                    constant = graph.placeholder(f"constant_{i}") if i in folds else None
                    self._use_kernel(sites[i], kernel, constant)
        kernels = {} if self.captured.for_training else kernels | fuse(graph, kernels)
        return Plan(routes, folds, lower(self.captured.root, graph, kernels, self._mode))

    def _use_kernel(self, site: Node, kernel: Kernel, constant: Node | None) -> None:
        """Without a constant, the kernel reads the packed weight that the model holds."""
        if "experts" in site.meta:
            x, _, ends, _ = call(site).args
            site.target, site.args, site.kwargs = kernel.multiply_experts, (x, constant, ends), {}
            return
        weight, bias, dtype, _ = product_of(site)
        if not self.captured.for_training:
            site.update_arg(1, nodes.Product(constant or weight, bias, dtype, kernel.__call__))
        elif constant is not None:
            site.target = straight_through(kernel, dtype)
            site.args = site.args[0], weight, bias, constant
