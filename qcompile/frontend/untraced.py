"""Quantizes the linear layers of code that runs as Python, with no trace.

A function mode sees each product with one of the model's weights. The backend compiles it as a
graph of one node, which serves any number of rows and every layer of that shape.
"""

import contextlib
import math
import weakref
from collections.abc import Callable, Hashable, MutableMapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, UntypedStorage, nn
from torch.fx import Graph, GraphModule
from torch.overrides import TorchFunctionMode

from ..passes.graph.editing import evaluate
from ..torch_internals.dynamo import is_tracing, other_tracer
from ..torch_internals.modules import innermost_mode, outside_innermost_mode
from ..torch_internals.steering import with_open_rows
from ..torch_internals.writes import replaying
from ..weights.store import model_tensors
from .adapters import is_in_adapter

Backend = Callable[[GraphModule, list[Any]], Callable[..., Any]]


class _Product(NamedTuple):
    x: Any
    weight: Any
    bias: Any
    is_transposed: bool
    """Whether the weight is [in_features, out_features]."""


def _linear(input: Any, weight: Any, bias: Any = None) -> _Product:
    return _Product(input, weight, bias, False)


def _matmul(input: Any, other: Any, **options: Any) -> _Product | None:
    return None if options else _Product(input, other, None, True)


def _addmm(input: Any, mat1: Any, mat2: Any, **options: Any) -> _Product | None:
    return None if options or mat1.dim() != 2 else _Product(mat1, mat2, input, True)


_SPELLINGS: dict[Any, Callable[..., _Product | None]] = {
    F.linear: _linear,
    torch.addmm: _addmm,
    torch.matmul: _matmul,
    Tensor.matmul: _matmul,
    Tensor.__matmul__: _matmul,
}


class LayerGraphs:
    """One model's graphs of a single product."""

    def __init__(self, backend: Backend, model: Callable[[], nn.Module | None]) -> None:
        self._backend, self._model = backend, model
        self._is_own: MutableMapping[UntypedStorage, bool] = weakref.WeakKeyDictionary()
        self._graphs: dict[Hashable, Callable[..., Any]] = {}

    def is_own(self, weight: Tensor) -> bool:
        """Whether it is the model's. A hook's probe is not, and an adapter stays in float."""
        if (storage := weight.untyped_storage()) not in self._is_own:
            named = model_tensors(self._model())
            own = {x.untyped_storage(): not is_in_adapter(name) for name, x in named}
            self._is_own.update({storage: False} | own)
        return self._is_own[storage]

    def run(self, product: _Product) -> Tensor:
        x, weight, bias, is_transposed = product
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        inputs = [rows, weight] if bias is None else [rows, weight, bias]
        device = x.device.type
        autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        dtypes = tuple(tensor.dtype for tensor in inputs)
        key = weight.shape, weight.stride(), is_transposed, dtypes, x.device, autocast
        if (graph := self._graphs.get(key)) is None:
            graph = self._backend(_graph_of(inputs, is_transposed), inputs)
            graph = self._graphs.setdefault(key, graph)
        y: Tensor = graph(*inputs)[0]
        return y.view(*x.shape[:-1], y.shape[-1])


def _graph_of(inputs: list[Tensor], is_transposed: bool) -> GraphModule:
    graph, examples = Graph(), with_open_rows(*inputs)
    x, weight, *bias = nodes = [graph.placeholder(f"input_{i}") for i in range(len(inputs))]
    for node, example in zip(nodes, examples, strict=True):
        node.meta["example_value"] = example
    with replaying(examples[0]):
        if is_transposed:
            evaluate(weight := graph.call_method("t", (weight,)))
        evaluate(y := graph.call_function(F.linear, (x, weight, *bias)))
    graph.output((y,))
    module = GraphModule(nn.Module(), graph)
    module.meta["is_untraced"] = True
    return module


class QuantizedProducts(TorchFunctionMode):
    def __init__(self, graphs: LayerGraphs) -> None:
        self._graphs = graphs

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if function in _SPELLINGS and not types and not is_tracing():
            product = _SPELLINGS[function](*args, **kwargs or {})
            if product is not None and self._takes(product := _untransposed(product)):
                return self._graphs.run(product)
        return function(*args, **kwargs or {})

    def _takes(self, product: _Product) -> bool:
        """What torch would reject is left to torch, too."""
        x, weight, bias, is_transposed = product
        if type(weight) is not nn.Parameter or weight.dim() != 2 or not isinstance(x, Tensor):
            return False
        if weight.layout is not torch.strided or not self._graphs.is_own(weight):
            return False
        outputs, inputs = weight.shape[::-1] if is_transposed else weight.shape
        others = [x] if bias is None else [x, bias]
        is_cast = torch.is_autocast_enabled(weight.device.type)
        return (
            not torch.is_grad_enabled()
            and all(y.layout is torch.strided and not y.is_nested for y in others)
            and all(y.device == weight.device and y.is_floating_point() for y in others)
            and (is_cast or all(y.dtype is weight.dtype for y in others))
            and x.shape[-1:] == (inputs,)
            and math.prod(x.shape) > 0
            and (bias is None or (bias.shape, bias.stride()) == ((outputs,), (1,)))
            and other_tracer() is None
        )


def _untransposed(product: _Product) -> _Product:
    """Finds the parameter in `x @ weight.T`."""
    view = product.weight
    base = getattr(view, "_base", None)
    if type(base) is not nn.Parameter or base.dim() != 2:
        return product
    layouts = ((x.shape, x.stride(), x.storage_offset(), x.dtype) for x in (view, base.t()))
    if next(layouts) != next(layouts):
        return product
    return product._replace(weight=base, is_transposed=not product.is_transposed)


def not_quantizing() -> contextlib.AbstractContextManager[object]:
    """For a part that sees to its own layers. No graph fits a call under the mode."""
    is_quantizing = isinstance(innermost_mode(), QuantizedProducts)
    return outside_innermost_mode() if is_quantizing else contextlib.nullcontext()
