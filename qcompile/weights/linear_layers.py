"""Which modules are linear layers: the one rule for saving, loading and calibrating.

A module is one if its `weight` is a parameter that its `forward` uses only in products. The pass
that finds products when a model is compiled decides that here too, so no class is named.
"""

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Graph, Node

from ..passes.canonicalize import canonicalize_linears
from ..passes.finders.linears import product_of
from ..passes.graph import nodes
from ..passes.graph.spellings import uncast, viewed
from ..passes.graph.values import shape, strides
from ..torch_internals.recording import fake_tensors, fake_twin, record
from .owners import use_by_owners


class LinearLayer(NamedTuple):
    module: nn.Module
    is_transposed: bool = False
    """Whether the weight is stored as [in_features, out_features]."""
    multiplies_its_input: bool = True
    """False if the module changes its input before the product."""
    is_plain: bool = True
    """Whether it is `x @ W.T + bias` and no more, so that a packed layer computes the same."""
    is_read_by_owner: bool = False
    """Whether the code of a module above it has a path that reads the weight directly."""

    @property
    def weight(self) -> nn.Parameter:
        return self.module.get_parameter("weight")

    @property
    def matrix(self) -> Tensor:
        """[out_features, in_features]."""
        return self.oriented(self.weight)

    def oriented(self, tensor: Tensor) -> Tensor:
        """From the way the weight is stored to [out_features, in_features], or back."""
        return tensor.T if self.is_transposed else tensor


def linear_layers(model: nn.Module) -> dict[str, LinearLayer]:
    """By module path. A module that the model holds twice is there twice."""
    layers = {}
    for path, module in model.named_modules(remove_duplicate=False):
        if (layer := as_linear_layer(module)) is not None:
            use = use_by_owners(model, path)
            # Of a layer that is never called, its own `forward` tells nothing.
            if use.calls or not use.reads_weight:
                layers[path] = layer._replace(is_read_by_owner=use.reads_weight)
    return layers


def as_linear_layer(module: nn.Module) -> LinearLayer | None:
    """Runs no hook, and changes nothing in the module."""
    # A parametrized or pruned weight is computed on each call, and is not among these.
    weight = dict(module.named_parameters(recurse=False)).get("weight")
    if weight is None or weight.dim() != 2 or not weight.is_floating_point():
        return None
    if type(module).forward is nn.Linear.forward:
        return LinearLayer(module)
    if type(module).forward is nn.Embedding.forward:
        return None
    for leading in ((2, 3), (6,)):
        for width in dict.fromkeys(weight.shape[::-1]):
            if (graph := _graph_of(module, (*leading, width))) is not None:
                return _layer_in(graph, module)
    return None


def _graph_of(module: nn.Module, input_shape: tuple[int, ...]) -> Graph | None:
    """None if the module does not take one tensor of this shape."""
    with fake_tensors(), torch.no_grad():
        twin = fake_twin(module)
        weights = dict(twin.named_parameters(recurse=False))
        x = torch.empty(input_shape, dtype=weights["weight"].dtype)
        try:
            graph = record(lambda: twin.forward(x), {"input": x} | weights)
        except Exception:  # The input is a guess, and a module may reject it in any way.
            return None
    for node in graph.find_nodes(op="placeholder"):
        node.meta["weight"] = node.target == "weight"
    canonicalize_linears(graph)
    return graph


def _layer_in(graph: Graph, module: nn.Module) -> LinearLayer | None:
    inputs = {node.target: node for node in graph.find_nodes(op="placeholder")}
    products = _products_with(inputs["weight"])
    if not products:
        return None
    # Each product takes whole rows of the matrix, which runs along one dimension of the weight.
    rows, columns = shape(inputs["weight"])
    matrices = [product_of(node).weight for node in products]
    views = {(shape(matrix)[1], strides(matrix)) for matrix in matrices}
    is_transposed = views == {(rows, (1, columns))}
    if not is_transposed and views != {(columns, (columns, 1))}:
        return None
    first = products[0]
    is_plain = (
        graph.find_nodes(op="output")[0].args[0] is first
        and first.args[0] is inputs["input"]
        and shape(matrices[0]) in ((rows, columns), (columns, rows))
        and product_of(first).bias is inputs.get("bias")
        and {name for name, _ in module.named_parameters()} <= {"weight", "bias"}
        and not list(module.buffers())
        and len(inspect.signature(type(module).forward).parameters) == 2
    )
    is_direct = all(_origin(node.args[0]) is inputs["input"] for node in products)
    return LinearLayer(module, is_transposed, is_direct, is_plain)


def _products_with(weight: Node) -> list[Node] | None:
    """None if anything else reads the weight's values."""
    products = []
    for user in weight.users:
        if user.target is nodes.linear and product_of(user).weight is weight:
            products.append(user)
        elif _origin(user) is _origin(weight) and (further := _products_with(user)) is not None:
            products += further
        else:
            return None
    return products


def _origin(value: Any) -> Any:
    """Looks through views and casts."""
    while (source := viewed(value := uncast(value))) is not None:
        value = source
    return value
