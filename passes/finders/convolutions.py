"""Finds 1-D and 2-D convolutions, and makes them `nodes.convolution`, with channels last."""

import math
from typing import Any, NamedTuple

from torch.fx import Graph, Node

from ..channels_last import follow, per_dimension
from ..graph import nodes
from ..graph.effects import Effects
from ..graph.sites import LinearSite, Taps
from ..graph.spellings import call, uncast
from ..graph.twins import Twins, can_have_twin
from ..graph.values import dtype, example, is_float, is_tensor, number, pin, shape
from .linears import WeightView, parameter_of, product_of, weight_view, why_not_packed

_FEWEST_CHANNELS = 16
"""With fewer on both sides, as in an image filter, vectors should run along the pixels."""


class _Weight(NamedTuple):
    parameter: Node
    """The model's tensor that the weight is, or the largest of those that it is computed from."""
    why_float: str | None


def convolution_site(node: Node) -> tuple[Node, WeightView | None, LinearSite]:
    """Also gives the parameter, and a view of [outputs, rows, columns, inputs] to round."""
    (parameter, why_float), weight = node.meta["weight_of"], product_of(node).weight
    (outputs, *inputs), groups = shape(weight), node.args[3]
    assert isinstance(groups, int)
    site = LinearSite(
        math.prod(inputs), outputs, dtype(node), dtype(weight), groups=groups,
        is_depthwise=(outputs, inputs[0]) == (groups, 1), why_float=why_float,
    )  # fmt: skip
    return parameter, None if why_float else by_taps(weight_view(weight, parameter)), site


def by_taps(view: WeightView) -> WeightView:
    """A convolution's weight in the order of a patch. A 1-D one gets a single row."""
    sizes, strides = (
        (outputs, *[1] * (2 - len(taps)), *taps, inputs) for outputs, inputs, *taps in view[:2]
    )
    return WeightView(sizes, strides, view.offset)


def find_convolutions(graph: Graph, effects: Effects) -> None:
    if not any(call(node).name == "convolution" for node in graph.nodes):
        return
    twins, weights = Twins(effects), _weights(graph, effects)
    for node in list(graph.nodes):
        if node in weights:
            _make_convolution(node, weights[node], twins, effects)
        elif not node.meta.get("erased"):
            follow(node, twins)
    twins.hand_to_token_readers()


def _weights(graph: Graph, effects: Effects) -> dict[Node, _Weight]:
    """Of each convolution whose weight depends on the model alone."""
    found: dict[Node, _Weight] = {}
    origins: dict[Node, Node] = {}
    learned = set[Node]()
    for node in graph.nodes:
        sources = list(filter(is_tensor, node.all_input_nodes))
        if node.meta.get("weight"):
            origins[node] = node
        elif sources and all(x in origins for x in sources):
            origins[node] = max(map(origins.__getitem__, sources), key=_size)
        if _is_matrix(node) or not learned.isdisjoint(node.all_input_nodes):
            learned.add(node)
        name, args = call(node)
        if name == "convolution" and args[1] in origins:
            parameter = origins[args[1]]
            found[node] = _Weight(parameter, _why_float(args, args[0] in learned, effects))
    return found


def _size(weight: Node) -> int:
    return math.prod(size for size in shape(weight) if isinstance(size, int))


def _is_matrix(node: Node) -> bool:
    is_parameter = node.meta.get("weight") and not node.meta.get("buffer")
    return bool(is_parameter) and sum(size != 1 for size in shape(node)) > 1


def _why_float(args: tuple[Any, ...], follows_a_layer: bool, effects: Effects) -> str | None:
    if (parameter := parameter_of(uncast(args[1]))) is None:
        return "the weight is computed in each call"
    raw = None if follows_a_layer else "it sees the raw input"
    return why_not_packed(parameter, effects) or raw


def _make_convolution(node: Node, found: _Weight, twins: Twins, effects: Effects) -> None:
    x, weight, bias, *settings, groups = call(node).args
    weight = weight if found.why_float else uncast(weight)
    sizes = [pin(weight, dim) for dim in range(len(shape(weight)))]
    taps = _taps(sizes[2:], *settings)
    if (reason := _why_left(node, x, sizes)) is not None or not taps or number(groups) is None:
        node.meta["left"] = "convolution", found.parameter, reason or "its settings vary"
        return
    x, taps = _without_padding(x, taps, node, effects)
    product = nodes.Product(weight, bias, dtype(node))
    arguments = twins.read(x, node), product, taps, int(number(groups) or 1), nodes.Epilogue()
    twins.give(node, nodes.convolution, *arguments).meta["weight_of"] = found


def _why_left(node: Node, x: Any, weight_sizes: list[int]) -> str | None:
    if not is_float(x) or not is_float(node):
        return "needs a plain tensor of float32, bfloat16 or float16"
    if not example(node).is_cpu:
        return f"there is no convolution kernel for {example(node).device.type} devices"
    if len(shape(x)) != len(weight_sizes):
        return "the input has no batch dimension"
    if max(pin(x, 1), weight_sizes[0]) < _FEWEST_CHANNELS:
        return "it has too few channels to gain"
    if 0 in weight_sizes or not can_have_twin(node):
        return "the result is empty, or has unusual strides"
    return None


def _taps(counts: list[int], stride: Any, padding: Any, dilation: Any) -> tuple[Taps, ...]:
    """Empty if a setting varies between calls."""
    amounts = 0 if isinstance(padding, str) else padding
    settings = [per_dimension(x, len(counts)) for x in (stride, dilation, amounts, amounts)]
    taps = tuple(Taps(*numbers) for numbers in zip(counts, *settings, strict=False))
    if padding == "same":
        return tuple(x._replace(before=(x.span - 1) // 2, after=x.span // 2) for x in taps)
    return taps


def _without_padding(
    x: Node, taps: tuple[Taps, ...], user: Node, effects: Effects
) -> tuple[Node, tuple[Taps, ...]]:
    """Takes in a call of `pad` that adds zeros, as causal and TensorFlow's convolutions make."""
    name, args = call(x)
    if name != "pad" or args[2] != "constant" or not (args[3] is None or number(args[3]) == 0):
        return x, taps
    ends = per_dimension([*args[1], *[0] * (2 * len(taps) - len(args[1]))], 2 * len(taps))
    if not ends or min(ends) < 0 or not effects.can_move([x], user):
        return x, taps
    pairs = zip(taps, ends[-2::-2], ends[::-2], strict=True)
    return args[0], tuple(t._replace(before=t.before + a, after=t.after + b) for t, a, b in pairs)
