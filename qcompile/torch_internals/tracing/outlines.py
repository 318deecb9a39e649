"""Dynamo's variables as plain Python around graph nodes, so that two calls can be compared."""

from dataclasses import dataclass
from typing import Any

import torch
from torch._dynamo.variables import (
    ConstantVariable,
    ConstDictVariable,
    ListVariable,
    TensorVariable,
    TupleVariable,
)
from torch._dynamo.variables.base import ValueMutationNew
from torch._dynamo.variables.builder import handle_traced_output
from torch._dynamo.variables.tensor import SymNodeVariable
from torch.fx import Node, Proxy


@dataclass(frozen=True, eq=False)
class Opaque:
    """Stands for any other variable, which matches only itself."""

    variable: Any


def example(node: Node) -> Any:
    return node.meta.get("example_value")


class Outlines:
    """Goes from variables to outlines and back, within one trace."""

    def __init__(self, output: Any) -> None:
        self._output = output
        self._variables: dict[Node, Any] = {}

    def of(self, item: Any) -> Any:
        if type(item) in (tuple, list):
            return tuple(map(self.of, item))
        if type(item) is dict:
            return {key: self.of(value) for key, value in item.items()}
        variable = item.realize()
        kind = type(variable)
        has_attributes = variable in self._output.side_effects.store_attr_mutations
        if kind in (TensorVariable, SymNodeVariable) and not has_attributes:
            self._variables[node := variable.as_proxy().node] = variable
            return node
        if kind is ConstantVariable:
            return variable.value
        if kind is TupleVariable:
            return self.of(variable.items)
        # One with a source has been measured without a guard.
        if kind is ListVariable and variable.source is None:
            return list(self.of(variable.items))
        if kind is ConstDictVariable and variable.source is None and variable.python_type() is dict:
            keys = [self.of(key.vt) for key in variable.items]
            if all(type(key) is str for key in keys):
                return dict(zip(keys, map(self.of, variable.items.values()), strict=True))
        return Opaque(variable)

    def variable(self, tx: Any, outline: Any) -> Any:
        if isinstance(outline, Node):
            if outline not in self._variables:
                proxy = Proxy(outline, self._output.current_tracer)
                self._variables[outline] = (
                    handle_traced_output(example(outline), tx, proxy, {}, None, TensorVariable)
                    if isinstance(example(outline), torch.Tensor)
                    else SymNodeVariable(proxy, example(outline))
                )
            return self._variables[outline]
        if type(outline) is tuple:
            return TupleVariable([self.variable(tx, item) for item in outline])
        if type(outline) is list:
            items = [self.variable(tx, item) for item in outline]
            return ListVariable(items, mutation_type=ValueMutationNew())
        if type(outline) is dict:
            pairs: Any = {
                ConstantVariable.create(k): self.variable(tx, v) for k, v in outline.items()
            }
            return ConstDictVariable(pairs, mutation_type=ValueMutationNew())
        return outline.variable if type(outline) is Opaque else ConstantVariable.create(outline)


def leaves(outline: Any) -> list[Any]:
    """With each list and dict itself among them."""
    if isinstance(outline, tuple | list | dict):
        items = outline.values() if isinstance(outline, dict) else outline
        own = [] if isinstance(outline, tuple) else [outline]
        return own + [leaf for item in items for leaf in leaves(item)]
    return (
        leaves((outline.start, outline.stop, outline.step)) if type(outline) is slice else [outline]
    )


def mapped(outline: Any, change: Any) -> Any:
    if type(outline) in (tuple, list):
        return type(outline)(mapped(item, change) for item in outline)
    if type(outline) is dict:
        return {key: mapped(value, change) for key, value in outline.items()}
    return change(outline)


def layout(node: Node) -> tuple[Any, ...]:
    """All that tracing can learn of a node's value."""
    if not isinstance(x := example(node), torch.Tensor):
        return (x,)
    kind = type(x), x.dtype, x.device, x.layout, x.requires_grad
    return *kind, *x.shape, *x.stride(), x.storage_offset()


def is_same_layout(a: tuple[Any, ...], b: tuple[Any, ...]) -> bool:
    """By what is known of their sizes now, which grows with each guard."""
    symbolic = torch.SymInt, torch.SymFloat, torch.SymBool
    first, second = ([x.node.expr if isinstance(x, symbolic) else x for x in y] for y in (a, b))
    return first == second


def match(old: Any, new: Any, nodes: dict[Node, Node], may_add: bool) -> bool:
    """Whether `nodes` turns one outline into the other.

    With `may_add`, it gains the pairs that have the same layout. Otherwise the rest must be equal.
    """
    if type(old) is not type(new):
        return False
    if isinstance(old, Node):
        if may_add and old not in nodes and new not in nodes.values():
            nodes[old] = new
            return is_same_layout(layout(old), layout(new))
        return nodes.get(old, None if may_add else old) is new
    if isinstance(old, dict):
        return list(old) == list(new) and match([*old.values()], [*new.values()], nodes, may_add)
    if isinstance(old, tuple | list):
        pairs = zip(old, new, strict=False)
        return len(old) == len(new) and all(match(a, b, nodes, may_add) for a, b in pairs)
    if isinstance(old, slice):
        return match(leaves(old), leaves(new), nodes, may_add)
    if isinstance(old, Opaque):
        return old.variable is new.variable
    return old is new or (not isinstance(old, torch.Tensor) and bool(old == new))
