"""`qcompile.export`: the same passes on `torch.export`'s graph, ending in portable operators."""

import dataclasses
import inspect
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.fx import Graph, Node
from torch.utils import _pytree as pytree

from ..compiler.capture import capture_exported, why_not_rewritable
from ..compiler.lowering import lower
from ..compiler.planning import Planner
from ..frontend.forward import suspended
from ..frontend.in_place import config_of
from ..kernels.quantized import QuantizedKernel
from ..outputs import Outputs
from ..passes.canonicalize import canonicalize
from ..passes.finders.linears import product_of
from ..passes.fuse import fuse
from ..passes.graph import nodes
from ..passes.graph.editing import emit, erase_unused, substitute
from ..passes.graph.values import example
from ..torch_internals.dynamo import unwrap
from ..torch_internals.graphs import sizes_of_one_stay_open
from ..weights.calibrated import calibrations
from ..weights.module_formats import round_and_pack
from .operators.fused import encode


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
        _use_operators(Planner(captured, config, None), inputs, model)
        used = {
            node: inputs[node] for node in captured.graph.find_nodes(op="placeholder")
            if node in inputs and node.users
        }  # fmt: skip
        for node in inputs.keys() - used.keys():
            captured.graph.erase_node(node)
        quantized = _Quantized(captured.graph, lower(captured.root, captured.graph, {}), used)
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


def _use_operators(planner: Planner, inputs: dict[Node, Tensor], model: nn.Module) -> None:
    """Rewrites the planner's graph, and adds the packed weights to `inputs`."""
    graph = planner.captured.graph
    placeholders = graph.find_nodes(op="placeholder")
    weights = [inputs[placeholders[position]] for position in planner.weights]
    calibrated, teams = calibrations(weights, model), {}
    packed: dict[object, Node] = {}
    for place, route in zip(planner.places, planner.routes(weights, model), strict=True):
        node, kernel = place.node, route.kernel
        if node is None or kernel is None or "experts" in node.meta:
            continue
        if place.kind == "attention":
            node.meta["format"] = kernel.format
        elif isinstance(kernel, QuantizedKernel):
            assert place.weight is not None
            assert place.view is not None
            format, *features = kernel.layout
            stored = nodes.Stored(str(format), features[0], features[1], kernel.activation_scheme)
            product, key = product_of(node), (id(weights[place.weight]), place.view, format)
            if not kernel.stored and key not in packed:
                weight, known = weights[place.weight], calibrated.get(place.weight)
                bits = None if known is None else known.packed_for(weight, place.view, kernel)
                with graph.inserting_after(placeholders[-1]):
                    packed[key] = graph.placeholder(f"packed_{len(packed)}")
                packed[key].meta["path"] = f"{planner.paths[place.weight]}_packed"
                inputs[packed[key]] = (
                    round_and_pack(place.view.of(weight), kernel.layout) if bits is None else bits
                )
            node.update_arg(
                1, product._replace(weight=packed.get(key, product.weight), multiply=stored)
            )
            teams[node] = kernel
    for node in fuse(graph, teams):
        substitute(node, torch.ops.qcompile.fused_linear.default, *encode(node.args, Node))
    for node in graph.find_nodes(op="call_function", target=nodes.attention):
        if "format" in node.meta:
            arguments = encode([*node.args, node.meta["format"]], Node)
            call = emit(node, torch.ops.qcompile.attention.default, *arguments, value=[])
            node.replace_all_uses_with(emit(node, operator.getitem, call, 0, value=example(node)))
    erase_unused(reversed(graph.nodes))


class _Quantized(nn.Module):
    """Runs the rewritten graph behind the model's signature, and holds only what that reads."""

    def __init__(self, graph: Graph, run: Callable[..., Any], held: Mapping[Node, Tensor]) -> None:
        super().__init__()
        self._run = run
        self._names: list[str | None] = []
        names: dict[int, str] = {}
        for node in graph.find_nodes(op="placeholder"):
            if (tensor := held.get(node)) is not None and id(tensor) not in names:
                name = node.meta["path"].replace(".", "_")
                names[id(tensor)] = f"{name}_{len(names)}" if hasattr(self, name) else name
                # A copy, so that training the model further leaves the program as it was.
                self.register_buffer(names[id(tensor)], tensor.detach().clone())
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
