"""Takes over Dynamo's graph: a copy for the passes to rewrite, and the original to fall back on."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.utils.checkpoint import checkpoint

from ..passes.graph.editing import copy_graph, evaluate
from ..passes.graph.effects import reshapes_in_place
from ..passes.graph.spellings import spelling
from ..passes.graph.values import example, is_tensor, storage
from ..passes.shards import is_sharded
from ..torch_internals import graphs, tensors
from ..torch_internals.writes import replaying
from .writes import mark_writes


@dataclass(frozen=True)
class Captured:
    graph: Graph
    """Its inputs are Dynamo's, then `attributes`, then this rank's part of each of `sharded`."""
    root: GraphModule
    attributes: tuple[Tensor, ...] = ()
    """Weights that Dynamo put on the graph module, as it does under TORCHINDUCTOR_FREEZING."""
    sharded: tuple[int, ...] = ()
    """The positions of the inputs that are DTensor weights."""
    for_training: bool = False


class _Source(NamedTuple):
    path: str = ""
    held_as: str | None = None
    """`parameter` or `buffer`, for one of the model's own tensors."""

    @staticmethod
    def of(path: str, tensor: Tensor) -> "_Source":
        return _Source(path, "parameter" if isinstance(tensor, nn.Parameter) else "buffer")


RunBody = Callable[[Captured], Callable[..., Any]]
"""Compiles the body of a checkpoint."""


def capture(module: GraphModule, inputs: list[Any], run_body: RunBody | None = None) -> Captured:
    """With `run_body` the graph is for training, and keeps its checkpoints."""
    paths = list(map(graphs.input_path, module.graph.find_nodes(op="placeholder")))
    sources = [
        _Source(path, "parameter" if isinstance(value, nn.Parameter) else graphs.held_as(path))
        for path, value in zip(paths, inputs, strict=True)
    ]
    return _capture(module, sources, run_body)


def capture_exported(
    program: ExportedProgram, model: nn.Module
) -> tuple[Captured, dict[Node, Tensor]]:
    """Also returns the model's own tensor for each input that the caller does not give."""
    state = {
        **program.constants,
        **dict(model.named_parameters(remove_duplicate=False)),
        **dict(model.named_buffers(remove_duplicate=False)),
    }
    module, specs = program.graph_module, program.graph_signature.input_specs
    for node in list(module.graph.nodes):
        node.meta["example_value"] = node.meta.get("val")
        # These would hold on to values that fusion removes. The second export checks anew.
        if spelling(node) == "_assert_tensor_metadata":
            module.graph.erase_node(node)
    sources = [_Source.of(s.target, state[s.target]) if s.target else _Source() for s in specs]
    captured = _capture(module, sources, None)
    inputs = zip(captured.graph.find_nodes(op="placeholder"), specs, strict=True)
    return captured, {node: state[spec.target] for node, spec in inputs if spec.target}


def _capture(module: GraphModule, sources: list[_Source], run_body: RunBody | None) -> Captured:
    graph, copies, attributes = Graph(), {}, []
    for node, source in zip(module.graph.find_nodes(op="placeholder"), sources, strict=True):
        copies[node] = _add_input(graph, example(node), source)
    for node in filter(is_tensor, module.graph.find_nodes(op="get_attr")):
        if isinstance(value := operator.attrgetter(str(node.target))(module), Tensor):
            copies[node] = _add_input(graph, example(node), _Source.of(str(node.target), value))
            attributes.append(value)
    shards = {}
    for position, node in enumerate(list(graph.nodes)):
        if node.meta["source"].held_as and run_body is None and is_sharded(node):
            local = tensors.local_shard(example(node))
            node.meta["shard"] = shards[position] = _add_input(graph, local, node.meta["source"])
    graph.output(_copy_calls(module, graph, copies, "", run_body))
    mark_writes(graph)
    for node in graph.find_nodes(op="call_method", target="item"):
        # A float attribute such as `eps`, which dynamic=True leaves open, but which never changes.
        if (
            "." in node.args[0].meta.get("path", "")
            and isinstance(example(node), torch.SymFloat)
            and example(node).node.has_hint()
        ):
            graphs.pin_number(example(node))
    return Captured(graph, module, tuple(attributes), tuple(shards), run_body is not None)


def _add_input(graph: Graph, value: Any, source: _Source) -> Node:
    node = graph.placeholder(f"input_{len(graph.nodes)}")
    node.meta = {"example_value": value, "source": source, "path": source.path}
    node.meta["weight"] = source.held_as is not None and is_tensor(node)
    node.meta["buffer"] = source.held_as == "buffer"
    return node


def _copy_calls(
    module: GraphModule, graph: Graph, copies: dict[Node, Any], prefix: str,
    run_body: RunBody | None,
) -> Any:  # fmt: skip
    """Copies a module's calls and returns its outputs. Without `run_body`, checkpoints open."""
    for node in module.graph.nodes:
        if node in copies or graphs.is_usage_log(node):
            continue
        args, kwargs = map_arg((node.args, node.kwargs), copies.__getitem__)
        if node.op == "output":
            return args[0]
        body = graphs.checkpointed_body(module, node)
        if body is not None and run_body is None:
            inputs = dict(zip(body.graph.find_nodes(op="placeholder"), args[1:], strict=True))
            copies[node] = _copy_calls(body, graph, inputs, f"{args[0].target}.", None)
        elif (region := graphs.nested_region(module, node)) is not None:
            copies[node] = _open_region(region, graph, node, args, run_body)
        elif node.target is operator.getitem and isinstance(args[0], tuple):
            copies[node] = args[0][args[1]]
        else:
            target = prefix + node.target if node.op in ("get_attr", "call_module") else node.target
            if body is not None and run_body is not None:
                sources = [x.meta.get("source", _Source()) for x in args[1:]]
                target = _checkpointing(run_body(_capture(body, sources, run_body)), node)
                args, kwargs = args[1:], {}
            copies[node] = graph.create_node(node.op, target, args, kwargs)
            copies[node].meta["example_value"] = example(node)
    raise AssertionError("a graph ends with its output")


def _open_region(
    region: GraphModule, graph: Graph, node: Node, args: Any, run_body: RunBody | None
) -> Any:
    """One subgraph serves every call of a `nested_compile_region`, so a copy needs new values."""
    inputs = dict(zip(region.graph.find_nodes(op="placeholder"), args[2:], strict=True))
    last = next(iter(reversed(graph.nodes)))
    outputs = _copy_calls(region, graph, inputs, f"{args[0].target}.", run_body)
    results = [x for x in example(node) if isinstance(x, Tensor)]
    with replaying(results[0]), torch.set_grad_enabled(any(x.requires_grad for x in results)):
        while (last := last.next).op != "root":
            if last.op != "get_attr" and spelling(last) is not None:
                evaluate(last)
    return outputs


def _checkpointing(body: Callable[..., Any], node: Node) -> Callable[..., Any]:
    """Dynamo's own checkpoint node would recompute with other random numbers."""
    preserve = node.kwargs.get("preserve_rng_state", True)

    def checkpointed(*args: Any) -> Any:
        return checkpoint(body, *args, use_reentrant=False, preserve_rng_state=preserve)

    return checkpointed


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
    if (word := reshapes_in_place(graph)) is not None:
        return f"the graph changes a tensor's shape in place, with {word}"
    if any(
        "dual" in (spelling(node) or getattr(node.target, "__name__", "")).split("_")
        for node in graph.nodes
    ):
        return "the graph uses forward-mode differentiation"
    return None


def plain(captured: Captured) -> Callable[..., Any]:
    """Runs a captured graph as it stands now."""
    run = GraphModule(captured.root, copy_graph(captured.graph)[0]).forward
    return lambda *args: run(*args, *captured.attributes)


def as_written(module: GraphModule) -> Callable[..., Any]:
    """Dynamo's graph, with real checkpoints."""
    if not any(graphs.checkpointed_body(module, node) for node in module.graph.nodes):
        return module
    inputs = module.graph.find_nodes(op="placeholder")
    return plain(_capture(module, [_Source()] * len(inputs), plain))
