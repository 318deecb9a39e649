"""What is known of a node's value at compile time. Nothing here adds a guard unless it says so."""

import math
from collections.abc import Sequence
from typing import Any, TypeGuard

import sympy
import torch
from torch.fx import Node

from .sites import FLOATS

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

Size = Any
"""An int, or a sympy expression if it varies between calls."""


def example(node: Node) -> Any:
    return node.meta.get("example_value")


def is_tensor(value: object) -> TypeGuard[Node]:
    """Whether this is a node with an ordinary dense tensor: no subclass, nesting or vmap."""
    if not isinstance(value, Node):
        return False
    tensor = example(value)
    return hasattr(tensor, "fake_mode") and tensor.layout is torch.strided and not tensor.is_nested


def is_float(value: object) -> TypeGuard[Node]:
    return is_tensor(value) and example(value).dtype in FLOATS


def expression(value: Any) -> Size:
    if not isinstance(value, SYMBOLIC):
        return value
    known = value.node.expr
    return int(known) if known.is_Integer else known


def number(value: object) -> float | None:
    """The value of an argument that is the same number in every call."""
    if isinstance(value, Node) and isinstance(example(value), SYMBOLIC):
        known = example(value).node.expr
        return float(known.evalf()) if known.is_number else None
    return value if isinstance(value, int | float) else None


def dtype(node: Node) -> torch.dtype:
    found: torch.dtype = example(node).dtype
    return found


def shape(node: Node) -> tuple[Size, ...]:
    return tuple(map(expression, example(node).shape))


def strides(node: Node) -> tuple[Size, ...]:
    return tuple(map(expression, example(node).stride()))


def offset(node: Node) -> Size:
    return expression(example(node).storage_offset())


def storage(node: Node) -> object:
    """Equal for tensors that are views of each other."""
    return example(node).untyped_storage()


def pin(node: Node, dim: int) -> int:
    """A dimension's size, guarding on it if it was dynamic."""
    return int(example(node).shape[dim])


def unify(a: Node, a_dim: int, b: Node, b_dim: int) -> None:
    """Guards on two sizes being equal, if they are in this call, which gives them one symbol."""
    sizes = example(a).shape[a_dim], example(b).shape[b_dim]
    if all(isinstance(size, int) or size.node.has_hint() for size in sizes):
        bool(sizes[0] == sizes[1])


def equal(a: Size, b: Size) -> bool:
    if a == b:
        return True
    return not (isinstance(a, int) and isinstance(b, int)) and _positive(a - b) == 0


def _positive(size: Size) -> Size:
    # Strides hold max(1, size), and a tensor with a size of 0 has no layout to get wrong.
    bounds = [
        part
        for part in size.atoms(sympy.Function, sympy.core.function.Application)
        if is_at_least_one(part)
    ]
    return sympy.expand(size.xreplace({bound: bound.args[1] for bound in bounds}))


def is_at_least_one(size: Size) -> bool:
    return type(size).__name__ == "Max" and len(size.args) == 2 and size.args[0] == 1


def all_equal(a: Sequence[Size], b: Sequence[Size]) -> bool:
    return len(a) == len(b) and all(map(equal, a, b))


def has_strides(node: Node, expected: Sequence[Size]) -> bool:
    """Compares the strides that matter: those of dimensions longer than 1."""
    found = zip(shape(node), strides(node), expected, strict=True)
    return all(size == 1 or equal(stride, wanted) for size, stride, wanted in found)


def is_contiguous(node: Node) -> bool:
    sizes = shape(node)
    return has_strides(node, [math.prod(sizes[dim + 1 :]) for dim in range(len(sizes))])


def dimension_order(node: Node) -> list[int]:
    """The dimensions from the longest stride to the shortest, in the call that was traced."""
    hints = [getattr(getattr(n, "node", None), "hint", n) or 0 for n in example(node).stride()]
    return sorted(range(len(hints)), key=hints.__getitem__, reverse=True)


def is_token_major(node: Node) -> bool:
    """Whether a [batch, heads, tokens, size] tensor lies in memory with tokens before heads."""
    _, heads, tokens, size = shape(node)
    return has_strides(node, [tokens * heads * size, size, heads * size, 1])


def is_last_dim(dim: object, node: Node) -> bool:
    last = len(shape(node)) - 1
    return dim in (-1, last, [-1], [last], (-1,), (last,))


def broadcasts_to(node: Node, sizes: Sequence[Size]) -> bool:
    own = shape(node)
    pairs = zip(reversed(own), reversed(sizes), strict=False)
    return len(own) <= len(sizes) and all(a == 1 or equal(a, b) for a, b in pairs)


def columns_of(part: Node, whole: Node) -> range | None:
    """The indices along the last dimension of `whole` that the view `part` covers."""
    if storage(part) is not storage(whole) or not all_equal(shape(part)[:-1], shape(whole)[:-1]):
        return None
    first, count, step = offset(part) - offset(whole), shape(part)[-1], strides(part)[-1]
    if strides(whole)[-1] != 1 or not has_strides(part, (*strides(whole)[:-1], step)):
        return None
    if isinstance(first, sympy.Expr) and first.is_Integer:
        first = int(first)
    fixed = all(isinstance(n, int) for n in (first, count, step)) and step > 0
    return range(first, first + count * step, step) if fixed else None
