"""Finds products with a weight, and makes them `nodes.linear`."""

import operator
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ..graph import nodes
from ..graph.editing import emit, replace, sole_user, substitute
from ..graph.effects import Effects
from ..graph.sites import LinearSite
from ..graph.spellings import call, uncast, viewed
from ..graph.values import (
    all_equal,
    columns_of,
    dimension_order,
    dtype,
    example,
    is_contiguous,
    is_float,
    is_tensor,
    number,
    offset,
    pin,
    shape,
    strides,
)


class WeightView(NamedTuple):
    """Where an [out_features, in_features] matrix, or a stack of them, lies within a parameter."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def of(self, parameter: Tensor) -> Tensor:
        start = parameter.storage_offset() + self.offset
        return parameter.detach().as_strided(self.shape, self.strides, start)


def parameter_of(weight: Any) -> Node | None:
    """The input that `weight` is, or is a fixed view of, if that input is one of the model's."""
    if not is_tensor(weight) or not all(
        isinstance(n, int) for n in (*strides(weight), offset(weight))
    ):
        return None
    while (source := viewed(weight)) is not None:
        weight = source
    return weight if weight.meta.get("weight") else None


def why_not_packed(parameter: Node, effects: Effects) -> str | None:
    if parameter.meta.get("buffer"):
        return "a buffer, such as a filter bank, was not trained to bear rounding"
    return "the graph itself changes the weight" if effects.is_written(parameter) else None


def weight_view(weight: Node, parameter: Node) -> WeightView:
    return WeightView(shape(weight), strides(weight), offset(weight) - offset(parameter))


def product_of(node: Node) -> nodes.Product:
    product = node.args[1]
    assert isinstance(product, nodes.Product)
    return product


def linear_site(node: Node) -> LinearSite:
    weight, _, _, stored = product_of(node)
    out_features, in_features = _features(node)
    if stored is not None:
        return LinearSite(in_features, out_features, dtype(node), format=stored.format, stored=True)
    return LinearSite(in_features, out_features, dtype(node), dtype(weight), _is_low_rank(node))


def _features(node: Node) -> tuple[int, ...]:
    weight, _, _, stored = product_of(node)
    return shape(weight) if stored is None else (stored.out_features, stored.in_features)


def find_linears(graph: Graph, effects: Effects) -> None:
    for node in list(graph.nodes):
        operands = None if node.meta.get("erased") or not is_tensor(node) else _operands(node)
        if operands is not None:
            _make_linear(node, *operands, effects)
        elif call(node).name == "quantized_linear":
            _make_stored_linear(node, *call(node).args)
    for node in graph.find_nodes(op="call_function", target=nodes.linear):
        node = _absorb_bias(_keep_leading_dimensions(node, effects), effects)
        _split_gate(node, effects)


def _operands(node: Node) -> tuple[Any, Any, Any, bool] | None:
    """The input, weight and bias of a product, and whether the weight is stored transposed."""
    name, args = call(node)
    if name == "linear":
        return args[0], args[1], args[2], False
    if name == "addmm":
        return args[1], args[2], args[0], True
    if name == "matmul":
        return args[0], args[1], None, True
    if name == "einsum":
        equation, *tensors = args
        tensors = list(tensors[0]) if isinstance(tensors[0], list | tuple) else tensors
        return _einsum_operands(equation, tensors) if isinstance(equation, str) else None
    return None


def _einsum_operands(equation: str, tensors: list[Node]) -> tuple[Any, Any, Any, bool] | None:
    parts = re.fullmatch(r"([^,]+),([^,]+)->(.+)", equation.replace(" ", ""))
    if parts is None:
        return None
    for x, w in ((0, 1), (1, 0)):
        inputs, weights, outputs = parts[x + 1], parts[w + 1], parts[3]
        leading, summed, kept = inputs[:-1], inputs[-1], outputs[-1]
        letters = leading.replace("...", "") + summed + kept
        if outputs[:-1] != leading or len(set(letters)) < len(letters) or "." in letters:
            continue
        if weights in (kept + summed, summed + kept) and parameter_of(uncast(tensors[w])):
            return tensors[x], tensors[w], None, weights[0] == summed
    return None


def _make_linear(
    node: Node, x: Any, weight: Any, bias: Any, transposed: bool, effects: Effects
) -> None:
    # Rounding starts from the stored weight, so `w.to(dtype)` and `w.to(dtype).T` need not run.
    flipped = viewed(weight) if is_tensor(weight) and call(weight).name == "transpose" else None
    if (
        flipped is not None
        and uncast(flipped) is not flipped
        and strides(flipped) == strides(weight)[::-1]
    ):
        weight, transposed = flipped, not transposed
    weight = uncast(weight)
    parameter = parameter_of(weight)
    if (
        parameter is None
        or len(shape(weight)) != 2
        or not is_tensor(x)
        or not dtype(node).is_floating_point
    ):
        return
    in_features, out_features = (pin(weight, dim) for dim in ((0, 1) if transposed else (1, 0)))
    if shape(x)[-1] != in_features or not (is_contiguous(node) or bias is None):
        return
    if (reason := why_not_packed(parameter, effects)) is not None:
        node.meta["left"] = "linear", parameter, reason
        return
    if transposed:
        weight = emit(node, "t", weight)
    if not is_contiguous(node):
        # As `einsum` may give. A later `view` could depend on this layout.
        value = example(node).new_empty(example(node).shape)
        y = emit(node, nodes.linear, x, nodes.Product(weight, None, dtype(node)), value=value)
        order = dimension_order(node)
        y = emit(node, "contiguous", emit(node, "permute", y, order))
        replace(
            node,
            emit(
                node,
                "permute",
                y,
                sorted(range(len(order)), key=order.__getitem__),
                value=example(node),
            ),
        )
    elif bias is None or _is_bias(bias, out_features):
        substitute(node, nodes.linear, x, nodes.Product(weight, bias, dtype(node)))
    else:
        product = emit(
            node,
            nodes.linear,
            x,
            nodes.Product(weight, None, dtype(node)),
            value=torch.empty_like(example(node)),
        )
        cast = emit(node, "to", bias, dtype(node))
        substitute(node, operator.add, product, cast)


def _make_stored_linear(
    node: Node, x: Node, weight: Node, bias: Any, format: str, _: Any, __: Any, scheme: str
) -> None:
    if parameter_of(weight) is weight and is_contiguous(weight):
        stored = nodes.Stored(format, pin(node, -1), pin(x, -1), scheme)
        substitute(node, nodes.linear, x, nodes.Product(weight, bias, dtype(node), stored))


def _after_inputs(node: Node) -> Node:
    while node.next.op == "placeholder":
        node = node.next
    return node.next


def _is_bias(bias: Any, out_features: int) -> bool:
    return is_tensor(bias) and shape(bias) == (out_features,)


def _keep_leading_dimensions(node: Node, effects: Effects) -> Node:
    """Turns `linear(x.view(-1, k)).view(*x.shape[:-1], n)` into `linear(x)`."""
    user, flat = sole_user(node), node.all_input_nodes[0]
    source = viewed(flat) if is_tensor(flat) and call(flat).name == "reshape" else None
    if user is None or source is None or call(user).name != "reshape" or viewed(user) is not node:
        return node
    if not effects.can_move([flat, node], user):
        return node
    if shape(source)[-1:] != shape(flat)[-1:] or not all_equal(
        shape(user), (*shape(source)[:-1], shape(node)[-1])
    ):
        return node
    return substitute(user, nodes.linear, source, node.args[1])


def _absorb_bias(node: Node, effects: Effects) -> Node:
    user, product = sole_user(node), product_of(node)
    name, args = call(user)
    if (
        user is None
        or name != "add"
        or product.bias is not None
        or not effects.can_move([node], user)
    ):
        return node
    bias = args[args[0] is node]
    if (
        not _is_bias(bias, shape(node)[-1])
        or not is_float(bias)
        or dtype(user) is not dtype(node)
        or bias is node
    ):
        return node
    return substitute(user, nodes.linear, node.args[0], product._replace(bias=bias))


def _split_gate(node: Node, effects: Effects) -> None:
    """Turns one layer whose two halves gate each other into two layers, which then fuse."""
    chunk, product = sole_user(node), product_of(node)
    if (
        chunk is None
        or product.multiply is not None
        or call(chunk).name != "slice"
        or len(chunk.users) != 2
        or effects.is_written(node)
    ):
        return
    halves = {half: columns_of(half, node) for half in chunk.users if is_tensor(half)}
    users = {
        call(sole_user(half)).name or getattr(sole_user(half), "target", None) for half in halves
    }
    if users != {"mul", nodes.activation} or not all(
        part and part.step == 1 for part in halves.values()
    ):
        return
    for half, columns in halves.items():
        assert columns is not None
        weight, bias = (
            None
            if whole is None
            else emit(_after_inputs(whole), "narrow", whole, 0, columns.start, len(columns))
            for whole in (product.weight, product.bias)
        )
        value = example(half).new_empty(example(half).shape)
        replace(
            half,
            emit(
                chunk,
                nodes.linear,
                node.args[0],
                product._replace(weight=weight, bias=bias),
                value=value,
            ),
        )


def _is_low_rank(node: Node) -> bool:
    source, user = uncast(node.args[0]), sole_user(node)
    return _is_adapter(source, node) or _is_adapter(node, user)


def _is_adapter(down: Any, up: Any) -> bool:
    """Two products through a bottleneck, with nothing between them, added to something else."""
    if not all(getattr(node, "target", None) is nodes.linear for node in (down, up)):
        return False
    rank, in_features = _features(down)
    if product_of(down).bias is not None or rank > max(in_features, shape(up)[-1]) // 2:
        return False
    while (up := sole_user(up)) is not None:
        name, args = call(up)
        if name != "cast" and not (name == "mul" and any(number(x) is not None for x in args)):
            return name == "add"
    return False
