"""Finds activations by what they compute, which covers every way of writing GELU."""

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from ..graph import nodes
from ..graph.editing import substitute
from ..graph.effects import Effects
from ..graph.spellings import call
from ..graph.values import dtype, is_float, number

_PIECEWISE = "relu", "relu6", "hardsigmoid", "hardswish"
# All smooth, so formulas that agree on the probe agree between its points too.
_SMOOTH: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "pow": operator.pow,
    "neg": operator.neg,
    "exp": torch.exp,
    "erf": torch.erf,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
    "gelu": lambda x, approximate: F.gelu(x, approximate=approximate),
}
# Constants are often written to 6 digits. The two kinds of GELU differ by 5e-4.
_TOLERANCE = 1e-5

Formula = tuple[Node, Tensor, tuple[Node, ...]]
"""The one tensor that a node is a function of, its values on the probe, and the nodes involved."""


@functools.cache
def _probe() -> Tensor:
    near = torch.linspace(0, 8, 129, dtype=torch.float64, device="cpu")
    positive = torch.cat([near, 2 ** near[1::8].mul(2).add(3)])
    return torch.cat([-positive, positive])


def find_activations(graph: Graph, effects: Effects) -> None:
    formulas: dict[Node, list[Formula]] = {}
    for node in list(graph.nodes):
        name, args = call(node)
        if not is_float(node) or not name:
            continue
        if name == "clamp" and tuple(map(number, args[1:])) == (0, 6) and is_float(args[0]):
            name = "relu6"
        if name in _PIECEWISE:
            substitute(node, nodes.activation, args[0], name)
        elif name in _SMOOTH:
            formulas[node] = _formulas(node, formulas)
            for source, values, involved in formulas[node]:
                if (known := _recognize(values)) and effects.can_move(involved, node):
                    substitute(node, nodes.activation, source, known)
                    break


def _formulas(node: Node, known: dict[Node, list[Formula]]) -> list[Formula]:
    """A node as a function of each tensor that alone determines it."""
    name, args = call(node)
    tensors = [arg for arg in args if isinstance(arg, Node) and number(arg) is None]
    if not tensors or not all(is_float(x) and dtype(x) is dtype(node) for x in tensors):
        return []
    options = {x: {x: (x, _probe(), ())} | {f[0]: f for f in known.get(x, [])} for x in tensors}
    found = []
    for source in options[tensors[0]]:
        if all(source in option for option in options.values()):
            values = [options[arg][source][1] if arg in tensors else _constant(arg) for arg in args]
            involved = {inner for x in tensors for inner in options[x][source][2]}
            found.append((source, _SMOOTH[name](*values), (*involved, node)))
    # An activation is a dozen operators at most; a longer chain would only cost time.
    return [formula for formula in found if len(formula[2]) <= 12]


def _constant(argument: Any) -> Any:
    return number(argument) if isinstance(argument, Node) else argument


def _recognize(values: Tensor) -> str | None:
    expected, tolerances = _expected()
    if values.dtype is not expected.dtype:
        return None
    agrees = ((values - expected).abs() <= tolerances).all(-1).tolist()
    return next(itertools.compress(nodes.ACTIVATIONS, agrees), None)


@functools.cache
def _expected() -> tuple[Tensor, Tensor]:
    """A row of values for each activation, and how far a formula may be from each value."""
    expected = torch.stack([function(_probe()) for function in nodes.ACTIVATIONS.values()])
    return expected, _TOLERANCE * (1 + expected.abs())
