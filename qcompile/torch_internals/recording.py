"""A graph like Dynamo's, from one run on fake tensors. Unlike a tracer, it patches nothing."""

import contextlib
import copy
import logging
import operator
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode


@contextlib.contextmanager
def fake_tensors() -> Iterator[None]:
    """On this thread, new tensors have no values, and a call that fails is not logged as well."""
    from torch._subclasses.fake_tensor import FakeTensorMode, log

    def is_from_elsewhere(entry: logging.LogRecord) -> bool:
        return entry.thread != thread

    thread = threading.get_ident()
    log.addFilter(is_from_elsewhere)
    try:
        with FakeTensorMode(allow_non_fake_inputs=True):
            yield
    finally:
        log.removeFilter(is_from_elsewhere)


def fake_twin(module: nn.Module) -> nn.Module:
    """Under `fake_tensors`: a copy in eval mode, with no hooks and no `forward` of its own."""

    def fake(tensor: Tensor) -> Tensor:
        return torch.empty(tensor.shape, dtype=tensor.dtype)

    twin = object.__new__(type(module))
    nn.Module.__init__(twin)
    twin.training = False
    for name, value in vars(module).items():
        if name not in vars(twin) and name != "forward":
            vars(twin)[name] = copy.copy(value) if type(value) in (list, dict, set) else value
    tables: dict[str, Any] = {"_parameters": fake, "_buffers": fake, "_modules": fake_twin}
    for table, convert in tables.items():
        members = vars(module)[table].items()
        vars(twin)[table] = {name: None if x is None else convert(x) for name, x in members}
    return twin


def record(run: Callable[[], Any], inputs: Mapping[str, Tensor]) -> Graph:
    """The calls that `run` makes, where each of the fake `inputs` is a placeholder of its name."""
    recorder = _Recorder()
    for name, tensor in inputs.items():
        recorder.bind(recorder.graph.placeholder(name), tensor)
    with recorder:
        result = run()
    recorder.graph.output(recorder.nodes_for(result))
    return recorder.graph


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        self.graph = Graph()
        self._nodes: dict[int, Node] = {}

    def bind(self, node: Node, value: Any) -> None:
        node.meta["example_value"] = value
        if isinstance(value, Tensor):
            self._nodes[id(value)] = node
            return
        for index, part in enumerate(value):
            if isinstance(part, Tensor):
                self.bind(self.graph.call_function(operator.getitem, (node, index)), part)

    def nodes_for(self, values: Any) -> Any:
        def node_for(value: Any) -> Any:
            if isinstance(value, Tensor) and id(value) not in self._nodes:
                self.bind(self.graph.placeholder(f"tensor_{len(self._nodes)}"), value)
            return self._nodes.get(id(value), value)

        return map_aggregate(values, node_for)

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        parts = result if isinstance(result, tuple | list) else [result]
        if any(isinstance(part, Tensor) for part in parts):
            self.bind(self._add_call(function, *self.nodes_for((args, kwargs or {}))), result)
        return result

    def _add_call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Node:
        name = function.__name__
        if name == "__get__":
            return self.graph.call_function(getattr, (*args, function.__self__.__name__))
        if getattr(Tensor, name, None) is not function:
            return self.graph.call_function(function, args, kwargs)
        if name.startswith("__") and hasattr(operator, name):
            return self.graph.call_function(getattr(operator, name), args)
        return self.graph.call_method(name, args, kwargs)
