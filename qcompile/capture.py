"""Takes over Dynamo's graph: a copy for the passes to rewrite, and the original to fall back on."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node, map_arg

from . import torch_internals as internals
from .passes.effects import reshapes_in_place
from .passes.spellings import spelling
from .passes.values import example, is_tensor, storage


@dataclass(frozen=True)
class Captured:
    graph: Graph
    """Its inputs are Dynamo's, followed by `attributes`."""
    root: GraphModule
    attributes: tuple[Tensor, ...]
    """Weights that Dynamo put on the graph module, as it does under TORCHINDUCTOR_FREEZING."""


def capture(module: GraphModule, inputs: list[Any]) -> Captured:
    graph, copies = Graph(), {}
    for node, value in zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True):
        path = internals.input_path(node)
        is_weight = isinstance(value, nn.Parameter) or internals.is_model_tensor(path)
        copies[node] = _add_input(graph, node, path, is_weight)
    attributes = []
    for node in module.graph.find_nodes(op="get_attr"):
        if isinstance(value := operator.attrgetter(node.target)(module), Tensor) and is_tensor(
            node
        ):
            copies[node] = _add_input(graph, node, str(node.target), True)
            attributes.append(value)
    graph.output(_copy_calls(module, graph, copies, ""))
    for node in graph.find_nodes(op="call_method", target="item"):
        # A float attribute such as `eps`, which dynamic=True leaves open, but which never changes.
        if (
            "." in node.args[0].meta.get("path", "")
            and isinstance(example(node), torch.SymFloat)
            and example(node).node.has_hint()
        ):
            internals.pin_number(example(node))
    return Captured(graph, module, tuple(attributes))


def _add_input(graph: Graph, original: Node, path: str, is_weight: bool) -> Node:
    node = graph.placeholder(f"input_{len(graph.nodes)}")
    node.meta = {"example_value": example(original), "path": path}
    node.meta["weight"] = is_weight and is_tensor(node)
    return node


def _copy_calls(module: GraphModule, graph: Graph, copies: dict[Node, Any], prefix: str) -> Any:
    """Copies a module's calls, opening checkpoints, and returns its outputs."""
    for node in module.graph.nodes:
        if node in copies or internals.is_usage_log(node):
            continue
        args, kwargs = map_arg((node.args, node.kwargs), copies.__getitem__)
        if node.op == "output":
            return args[0]
        if (body := internals.checkpointed_body(module, node)) is not None:
            inputs = dict(zip(body.graph.find_nodes(op="placeholder"), args[1:], strict=True))
            copies[node] = _copy_calls(body, graph, inputs, f"{args[0].target}.")
        elif node.target is operator.getitem and isinstance(args[0], tuple):
            copies[node] = args[0][args[1]]
        else:
            target = prefix + node.target if node.op in ("get_attr", "call_module") else node.target
            copies[node] = graph.create_node(node.op, target, args, kwargs)
            copies[node].meta["example_value"] = example(node)
    raise AssertionError("a graph ends with its output")


def needs_gradients(graph: Graph) -> bool:
    # A view of a parameter says that it requires a gradient even under no_grad.
    inputs = set(map(storage, filter(is_tensor, graph.find_nodes(op="placeholder"))))
    return any(
        isinstance(example(node), Tensor)
        and example(node).requires_grad
        and not (storage(node) in inputs if is_tensor(node) else node.op == "placeholder")
        for node in graph.nodes
    )


def why_not_rewritable(graph: Graph) -> str | None:
    if needs_gradients(graph):
        return "the call needs gradients; torch.no_grad() turns the speed on"
    if (word := reshapes_in_place(graph)) is not None:
        return f"the graph changes a tensor's shape in place, with {word}"
    if any(
        "dual" in (spelling(node) or getattr(node.target, "__name__", "")).split("_")
        for node in graph.nodes
    ):
        return "the graph uses forward-mode differentiation"
    return None


def as_written(module: GraphModule) -> Callable[..., Any]:
    """Dynamo's graph with real checkpoints, since its own recompute with other random numbers."""
    for part in module.modules():
        if isinstance(part, GraphModule):
            for node in part.graph.nodes:
                if internals.checkpointed_body(part, node) is not None:
                    node.target = torch.utils.checkpoint.checkpoint
                    node.kwargs = {
                        "use_reentrant": False,
                        "preserve_rng_state": node.kwargs.get("preserve_rng_state", True),
                    }
                    part.recompile()
    return module
