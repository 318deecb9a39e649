"""`qcompile.export`: the same passes on `torch.export`'s graph, ending in portable operators."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.fx import Graph, GraphModule, Node
from torch.utils import _pytree as pytree

from ..compiler.capture import capture_exported, why_not_rewritable
from ..compiler.lowering import make_calls, make_programs
from ..compiler.partitioning import Call
from ..compiler.planning import GraphPlanner, Place
from ..formats.format import Layout
from ..frontend.forward import suspended
from ..frontend.in_place import config_of
from ..kernels.interface import BaseKernel
from ..kernels.quantized import PackedKernel, QuantizedKernel
from ..kernels.selection import Route
from ..outputs import Outputs
from ..passes.canonicalize import canonicalize
from ..passes.finders.linears import product_of
from ..passes.fuse import fuse
from ..passes.graph import nodes
from ..passes.graph.editing import add_input, emit
from ..passes.graph.sites import LinearSite
from ..passes.graph.values import example
from ..program.provider import REFERENCE
from ..torch_internals.dynamo import unwrap
from ..torch_internals.graphs import has_data_dependent_size, sizes_of_one_stay_open
from ..weights.calibrated import calibrations
from ..weights.module_formats import round_and_pack
from ..weights.roles import roles_of
from .operators.program import Constants, describe


def export(
    model: nn.Module,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    **options: Any,
) -> ExportedProgram:
    """As `torch.export.export`. Without `dynamic_shapes`, each size that can vary does.

    The options go on top of those that the model is compiled with.
    """
    model, kwargs = unwrap(model), dict(kwargs or {})
    # An expanded example would promise strides of zero for every later call.
    args, kwargs = pytree.tree_map_only(Tensor, _unexpanded, (args, kwargs))
    config = config_of(model).with_options(**options)
    if dynamic_shapes is None:
        dynamic_shapes = _any_shape(args, kwargs)
    with torch.no_grad(), suspended(), sizes_of_one_stay_open():
        program = torch.export.export(model, args, kwargs, dynamic_shapes=dynamic_shapes)
        if config.disable:
            return program
        captured, inputs = capture_exported(program, model)
        if (reason := why_not_rewritable(captured.graph)) is not None:
            raise ValueError(f"the model cannot be exported quantized, because {reason}")
        canonicalize(captured.graph)
        graph, held = _lower(GraphPlanner(captured, config, None), inputs, model)
        quantized = _Quantized(graph, GraphModule(captured.root, graph).forward, held)
        quantized.imitate(model, program, list(kwargs))
        program = torch.export.export(quantized, args, kwargs, dynamic_shapes=dynamic_shapes)
    # These traces would only show qcompile's own files, and where they are installed.
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    return program


def _any_shape(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Past the first dimension, a size of 1 is there to broadcast."""
    shapes = torch.export.ShapesCollection()
    for x in pytree.tree_leaves((args, kwargs)):
        if isinstance(x, Tensor):
            shapes[x] = {dim: Dim.AUTO for dim, size in enumerate(x.shape) if size > 1 or dim == 0}
    return shapes


def _unexpanded(x: Tensor) -> Tensor:
    return x.contiguous() if x.layout is torch.strided and 0 in x.stride() else x


def _lower(
    planner: GraphPlanner, state: Mapping[Node, Tensor], model: nn.Module
) -> tuple[Graph, dict[Node, Tensor]]:
    """The same programs as compiling makes, each as an operator call. Also gives what they read."""
    originals = planner.captured.graph.find_nodes(op="placeholder")
    weights = [state[originals[position]] for position in planner.weights]
    routes = planner.select(roles_of(planner, weights, model))
    graph, kernels, _ = planner.route(list(map(_packing_route, planner.places, routes)))
    inputs = graph.find_nodes(op="placeholder")
    held = {
        copy: state[node] for node, copy in zip(originals, inputs, strict=False) if node in state
    }
    held |= _packed(planner, kernels, weights, model)
    kernels |= fuse(graph, kernels)
    constants, joined = Constants(), add_input(graph, "constants")

    def emit_call(call: Call, before: Node, values: list[Any]) -> Node:
        described = [*call.program.having("weight"), *call.program.having("constant")]
        tensors = [held[node] for node in (*call.weights, *call.constants)]
        description = describe(call.program, list(map(constants.offset_of, tensors, described)))
        arguments = joined, call.inputs, list(call.symbols), description
        return emit(before, torch.ops.qcompile.program.default, *arguments, value=values)

    make_programs(graph, kernels, dict.fromkeys(kernels, REFERENCE), emit_call)
    make_calls(graph, {})
    held[joined] = constants.joined(
        planner.places[0].device if planner.places else torch.device("cpu")
    )
    joined.meta["path"] = "constants"
    for node in [node for node in held if not node.users]:
        graph.erase_node(node)
    # Copies, so that training the model further leaves the program as it was.
    copies = {
        id(x): x if node is joined else x.detach().clone() for node, x in held.items() if node.users
    }
    return graph, {node: copies[id(x)] for node, x in held.items() if node.users}


def _packing_route(place: Place, route: Route) -> Route:
    """Whichever kernel this machine would use, the program holds the format's own bytes."""
    kernel, site = route.kernel, place.site
    if not isinstance(site, LinearSite) or (kernel and kernel.kind == "convolution"):
        return route
    # Experts whose count of rows depends on the data can be no step, and have no operator.
    is_ragged = (
        site.experts and place.node is not None and has_data_dependent_size(example(place.node))
    )
    if not isinstance(kernel, QuantizedKernel) or is_ragged:
        return Route(None, {})
    portable = PackedKernel("export_{}", kernel.code_type, kernel.activation_scheme)
    return Route(portable.bind(dataclasses.replace(site, format=str(kernel.layout.format))), {})


def _packed(
    planner: GraphPlanner,
    kernels: Mapping[Node, BaseKernel],
    weights: Sequence[Tensor],
    model: nn.Module,
) -> dict[Node, Tensor]:
    """The bytes for each constant. A layer that no program takes calls `quantized_linear`."""
    calibrated, shared, found = calibrations(weights, model), dict[object, Tensor](), {}
    for node, kernel in kernels.items():
        if not isinstance(kernel, PackedKernel):
            continue
        product, (format, *features) = product_of(node), kernel.layout
        stored = nodes.Stored(str(format), features[0], features[1], kernel.activation_scheme)
        node.update_arg(1, product._replace(multiply=stored))
        if kernel.folds:
            place = planner.places[product.weight.meta["constant"]]
            assert place.weight is not None
            assert place.view is not None
            weight, known = weights[place.weight], calibrated.get(place.weight)
            if (key := (id(weight), place.view, format)) not in shared:
                bits = None if known is None else known.packed_for(weight, place.view, kernel)
                shared[key] = _round(place.view.of(weight), kernel.layout) if bits is None else bits
            found[product.weight] = shared[key]
    return found


def _round(weight: Tensor, layout: Layout) -> Tensor:
    if weight.dim() != 3:
        return round_and_pack(weight.flatten(1), layout)
    return torch.stack([round_and_pack(expert, layout) for expert in weight])


class _Quantized(nn.Module):
    """Runs the rewritten graph behind the model's signature, and holds only what that reads."""

    def __init__(self, graph: Graph, run: Callable[..., Any], held: Mapping[Node, Tensor]) -> None:
        super().__init__()
        self._run = run
        self._names: list[str | None] = []
        names: dict[int, str] = {}
        for node in graph.find_nodes(op="placeholder"):
            if (tensor := held.get(node)) is not None and id(tensor) not in names:
                name = node.meta["path"].replace(".", "_") + "_packed" * ("constant" in node.meta)
                names[id(tensor)] = f"{name}_{len(names)}" if hasattr(self, name) else name
                self.register_buffer(names[id(tensor)], tensor)
            self._names.append(None if tensor is None else names[id(tensor)])

    def imitate(self, model: nn.Module, program: ExportedProgram, keywords: list[str]) -> None:
        def forward(*args: Any, **kwargs: Any) -> Any:
            given = iter(pytree.tree_leaves((args, [kwargs[name] for name in keywords])))
            inputs = [next(given) if name is None else getattr(self, name) for name in self._names]
            return _portable(pytree.tree_unflatten(self._run(*inputs), program.call_spec.out_spec))

        vars(forward)["__signature__"] = inspect.signature(model.forward)
        vars(self)["forward"] = forward


def _portable(result: Any) -> Any:
    """Without the classes that only the model's own code defines."""
    if dataclasses.is_dataclass(result) and not isinstance(result, Mapping):
        result = Outputs(vars(result))
    elif hasattr(result, "_asdict"):
        result = Outputs(result._asdict())
    if isinstance(result, Mapping):
        kind = dict if type(result) is dict else Outputs
        return kind((name, _portable(value)) for name, value in result.items())
    return type(result)(map(_portable, result)) if type(result) in (tuple, list) else result
