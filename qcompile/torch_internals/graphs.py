"""What Dynamo's graphs say of their inputs and sizes."""

import re
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node


def open_sizes_allowed() -> Any:
    """Without this, some operators of older releases reject a fake tensor of dynamic shape."""
    from torch._dispatch.python import enable_python_dispatcher

    return enable_python_dispatcher()


def sizes_of_one_stay_open(is_on: bool = True) -> Any:
    """Tracing would otherwise take an example's size of 1 to be fixed."""
    import torch.fx.experimental._config as shape_config

    return shape_config.patch(backed_size_oblivious=is_on)  # type: ignore[attr-defined]


def sizes_as_traced(graph: Graph) -> Any:
    """For operators that run on a graph's example values after its guards have been made."""
    modes = (getattr(node.meta.get("example_value"), "fake_mode", None) for node in graph.nodes)
    sizes = getattr(next(filter(None, modes), None), "shape_env", None)
    return sizes_of_one_stay_open(hasattr(sizes, "keeps_ones_open"))


def has_data_dependent_size(example: Any) -> bool:
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    return bool(free_unbacked_symbols(example))


def simpler_sizes(example: Any) -> dict[Any, Any]:
    """For each expression that a graph's guards hold equal to a shorter one, that shorter one."""
    if (sizes := example.fake_mode.shape_env) is None:
        return {}
    asserted = (fact for facts in sizes.deferred_runtime_asserts.values() for fact in facts)
    facts = (sizes.replace(fact.expr) for fact in (*sizes.guards, *asserted))
    sides = (
        sorted(f.args, key=lambda x: (x.count_ops(), len(x.free_symbols), str(x)))
        for f in facts
        if f.is_Equality
    )
    return {longer: shorter for shorter, longer in sides}


def input_path(node: Node) -> str:
    """How Dynamo reaches an input, such as `L['self']._modules['fc']._parameters['weight']`."""
    name = getattr(getattr(node, "_dynamo_source", None), "name", "")
    return str(name() if callable(name) else name)


def held_as(path: str) -> str | None:
    """`parameter` or `buffer`, if an `input_path` ends in one of a module's own tensors."""
    found = re.search(r"\._(parameter|buffer)s\['[^']*'\]$", path)
    return None if found is None else found[1]


def dotted(path: str) -> str:
    """An `input_path` in the style of `named_parameters`."""
    if "[" not in path:
        return path
    parts = re.findall(r"\._(?:modules|parameters|buffers)\['([^']*)'\]", path)
    return ".".join(parts or re.findall(r"\w+", path)[-1:])


def pin_number(symbol: Any) -> float:
    """A symbolic number's present value, on which the graph is then guarded."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    return guard_scalar(symbol)


def _subgraph(graph: GraphModule, node: Node, operator_name: str) -> GraphModule | None:
    if getattr(node.target, "__name__", None) != operator_name:
        return None
    body: GraphModule = getattr(graph, node.all_input_nodes[0].target)  # type: ignore[arg-type]
    return body


def checkpointed_body(graph: GraphModule, node: Node) -> GraphModule | None:
    """The subgraph, if a node is Dynamo's stand-in for `torch.utils.checkpoint`."""
    return _subgraph(graph, node, "tag_activation_checkpoint")


def nested_region(graph: GraphModule, node: Node) -> GraphModule | None:
    """The subgraph, if a node calls a `nested_compile_region`. Its inputs follow two arguments."""
    return _subgraph(graph, node, "invoke_subgraph")


def is_mode_switch(node: Node) -> bool:
    """Of gradients or autocast, which a compiler resolves."""
    names = "_set_grad_enabled", "_enter_autocast", "_exit_autocast"
    return getattr(node.target, "__name__", None) in names


def is_usage_log(node: Node) -> bool:
    return node.target is torch._C._log_api_usage_once
