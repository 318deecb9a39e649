"""Keeps channels last inside a graph, while each tensor that others see keeps eager's strides.

A node's *twin* has the same values, with channels last. The node itself becomes a view
or a copy of its twin, and is erased once all its users read the twin instead.
"""

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import sympy
import torch
from torch.fx import Node

from . import nodes
from .editing import emit, erase, erase_unused
from .effects import Effects
from .spellings import call, viewed
from .values import all_equal, equal, example, has_strides, is_contiguous, offset, shape, strides


def _dense(sizes: tuple[Any, ...]) -> list[Any]:
    return [math.prod(sizes[dim + 1 :]) for dim in range(len(sizes))]


def is_channels_last(node: Node) -> bool:
    if len(sizes := shape(node)) < 3:
        return False
    first, *positions, _ = _dense((sizes[0], *sizes[2:], sizes[1]))
    return has_strides(node, [first, 1, *positions])


def can_have_twin(node: Node) -> bool:
    return is_contiguous(node) or is_channels_last(node)


def twin_dimension(dim: int, rank: int) -> int:
    return [0, rank - 1, *range(1, rank - 1)][dim]


class Twins:
    def __init__(self, effects: Effects) -> None:
        self._effects = effects
        self._twins: dict[Node, Node] = {}

    def has(self, value: object, user: Node) -> bool:
        """Whether `user` may read a twin in the place of this argument."""
        is_known = isinstance(value, Node) and value in self._twins
        return is_known and self._effects.can_move([value], user)  # type: ignore[list-item]

    def read(self, x: Node, user: Node) -> Node:
        """`x` with its channels last: the twin, or else a view. It broadcasts as `x` did."""
        if self.has(x, user):
            return self._twins[x]
        while len(shape(x)) < len(shape(user)):
            x = emit(user, "unsqueeze", x, 0)
        return emit(user, "movedim", x, 1, -1)

    def give(self, node: Node, target: Callable[..., Any], *args: Any) -> Node:
        """Computes a node by way of this call, which becomes its twin."""
        twin = emit(node, target, *args, value=_twin_example(node))
        self._restore(node, twin)
        return twin

    def pass_through(self, node: Node, x: Node) -> None:
        """For an operator of torch's that keeps the channels of its input last, if they are."""
        with node.graph.inserting_before(node):
            copy = node.graph.node_copy(node)
        copy.replace_input_with(x, emit(copy, "movedim", self._twins[x], -1, 1))
        copy.meta["example_value"] = _twin_example(node).movedim(-1, 1)
        self._restore(node, emit(node, "movedim", copy, 1, -1))

    def _restore(self, node: Node, twin: Node) -> None:
        if _is_view_of_twin(node):
            restored = emit(node, "movedim", twin, -1, 1, value=example(node))
        else:
            restored = _dense_copy(emit(node, "movedim", twin, -1, 1), node)
        node.replace_all_uses_with(restored)
        self._twins[restored] = twin
        erase(node)

    def take_slice(self, part: Node, whole: Node) -> None:
        """If `part` is a run along one dimension of `whole`, that run of the twin is its twin."""
        if len(shape(part)) != len(shape(whole)) or not all_equal(strides(part), strides(whole)):
            return
        cut = [dim for dim, size in enumerate(shape(part)) if not equal(size, shape(whole)[dim])]
        if len(cut) != 1 or not self.has(whole, part):
            return
        (dim,) = cut
        start = sympy.cancel(sympy.sympify(offset(part) - offset(whole)) / strides(whole)[dim])
        end = sympy.expand(start + shape(part)[dim] - shape(whole)[dim])
        if start.is_Integer and end.is_Integer:
            run = slice(int(start), int(end) or None)
            index = *[slice(None)] * twin_dimension(dim, len(shape(part))), run
            self._twins[part] = emit(part, operator.getitem, self._twins[whole], index)

    def hand_to_token_readers(self) -> None:
        """A transformer turns an image into tokens by views that put its channels last again."""
        for restored, twin in self._twins.items():
            if restored.meta.get("erased") or viewed(restored) is not None:
                continue
            for view in [x for x in _views_of(restored) if _lies_as_twin(x, restored)]:
                for user in filter(_takes_any_layout, list(view.users)):
                    if self.has(restored, user):
                        _read_twin(user, view, twin)


def _is_view_of_twin(node: Node) -> bool:
    # Even the stride of a dimension of size 1 steers the layout that torch gives later results.
    return is_channels_last(node) and not all_equal(strides(node), _dense(shape(node)))


def _twin_example(node: Node) -> Any:
    value = example(node).movedim(1, -1)
    return value if _is_view_of_twin(node) else value.new_empty(value.shape)


def _dense_copy(x: Node, like: Node) -> Node:
    copy = emit(like, "clone", x, value=example(like))
    copy.kwargs = {"memory_format": torch.contiguous_format}
    return copy


def _views_of(node: Node) -> Iterator[Node]:
    for user in node.users:
        if viewed(user) is node:
            yield user
            yield from _views_of(user)


def _lies_as_twin(view: Node, whole: Node) -> bool:
    """Whether it is all of a contiguous tensor, with channels last and positions merged or not."""
    batch, channels, *positions = shape(whole)
    size = math.prod(positions)
    return equal(offset(view), offset(whole)) and any(
        all_equal(shape(view), (batch, *sizes, channels))
        and has_strides(view, (channels * size, *_dense(sizes), size))
        for sizes in (tuple(positions), (size,))
    )


def _takes_any_layout(node: Node) -> bool:
    """Whether its result is contiguous both now and when the view that it reads is."""
    is_copy = call(node).name in ("copy", "cat") and is_contiguous(node)
    return is_copy or node.target in (nodes.norm, nodes.linear)


def _read_twin(user: Node, view: Node, twin: Node) -> None:
    tokens = twin if len(shape(view)) == len(shape(twin)) else emit(user, "flatten", twin, 1, -2)
    if call(user).name == "copy":
        # `contiguous` would now give the twin itself, which others may read after a write to it.
        user.replace_all_uses_with(_dense_copy(tokens, user))
        erase(user)
    else:
        user.replace_input_with(view, tokens)
        erase_unused([view])
