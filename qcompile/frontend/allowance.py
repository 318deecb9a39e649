"""Stops tracing a model whose graphs serve only the sizes that they were traced for.

Sizes start open, and most graphs then hold for all of them. One that does not has a *narrow* guard:
an equation on the sizes, as from a Python loop over them.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.utils._pytree import tree_leaves

from ..passes.graph import values as fake
from ..torch_internals.steering import guards_on_sizes

_NARROW_GRAPHS = 2
"""A first one may have met a special case, such as the size that the model was trained on."""
_CALLS_THAT_TRACE_AFTER_A_BREAK = 3
"""A mask or a filled cache may lead to other frames. More than that is taken to come from sizes."""
_LONGEST_GUARD = 24
"""In operations. Padding to windows passes this in a first layer, and doubles it in each next."""
_REMAINDERS = ("Mod", "PythonMod")


class Call:
    """One call of a compiled module, and what tracing it has shown."""

    def __init__(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        allowance: "Allowance",
        outer: "Call | None",
    ) -> None:
        self.args, self.kwargs, self.allowance, self.outer = args, kwargs, allowance, outer
        self.is_refused = False
        self.has_fixed_sizes = False
        self.reads_sizes_from_values = False

    @property
    def is_in_a_refused_call(self) -> bool:
        return self.is_refused or (self.outer is not None and self.outer.is_in_a_refused_call)

    @cached_property
    def tensors(self) -> list[Tensor]:
        leaves = tree_leaves((self.args, sorted(self.kwargs.items())))
        return [x for x in leaves if isinstance(x, Tensor) and not x.is_nested]

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        return tuple(size for x in self.tensors for size in x.shape)

    @cached_property
    def kind(self) -> Hashable:
        """Calls of one kind have their sizes in the same places."""
        return tuple(sorted(self.kwargs)), tuple(x.dim() for x in self.tensors)

    @cached_property
    def but_for_sizes(self) -> Hashable:
        """What else commonly takes a graph of its own."""
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_num_threads()
        dtypes = tuple((x.dtype, torch.is_autocast_enabled(x.device.type)) for x in self.tensors)
        return self.kind, modes, dtypes, tuple(size == 1 for size in self.sizes)

    def sizes_to_fix(self, question: Any) -> list[Any]:
        """Those under a remainder, once reasoning about them would take minutes."""
        remainders = [x for x in _remainders(question) if x.args[1].is_number]
        if not remainders or sympy.count_ops(question) <= _LONGEST_GUARD:
            return []
        self.has_fixed_sizes = True
        return sorted({symbol for x in remainders for symbol in x.free_symbols}, key=str)


class Allowance:
    """Of one function."""

    def __init__(self) -> None:
        self._narrow: dict[Hashable, dict[frozenset[Any], int]] = defaultdict(dict)
        """For each kind of call, each graph's narrow guards, and how many graphs it counts as."""
        self._traced_after_break: dict[Hashable, set[tuple[int, ...]]] = defaultdict(set)
        self._spent: set[Hashable] = set()

    def covers(self, call: Call) -> bool:
        if call.is_in_a_refused_call:
            return False
        if self._spent and call.but_for_sizes in self._spent:
            return call.sizes in self._traced_after_break[call.but_for_sizes]
        if not self._narrow:
            return True
        sizes = {_size_at(place): sympy.Integer(size) for place, size in enumerate(call.sizes)}
        graphs = list(self._narrow.get(call.kind, {}).items())
        unfit = (count for guards, count in graphs if not all(_holds(x, sizes) for x in guards))
        return sum(unfit) < _NARROW_GRAPHS

    def covers_frame_after_break(self, call: Call) -> bool:
        """If so, the call is counted."""
        if call.is_in_a_refused_call:
            return False
        traced = self._traced_after_break[key := call.but_for_sizes]
        if call.sizes not in traced and len(traced) >= _CALLS_THAT_TRACE_AFTER_A_BREAK:
            self._spent.add(key)
            return False
        traced.add(call.sizes)
        return True

    def note_graph(self, call: Call, graph: GraphModule, inputs: Sequence[Any]) -> None:
        examples = map(fake.example, graph.graph.find_nodes(op="placeholder"))
        given = {id(x): example for x, example in zip(inputs, examples, strict=True)}
        if guards := _narrow_guards([given.get(id(x)) for x in call.tensors], call.tensors):
            self._narrow[call.kind][guards] = _NARROW_GRAPHS if call.has_fixed_sizes else 1


def _narrow_guards(examples: list[Any], tensors: list[Tensor]) -> frozenset[Any]:
    """In terms of `_size_at`. A tensor that the graph does not take has no example."""
    sizes = [
        None if example is None else fake.expression(example.shape[dim])
        for example, tensor in zip(examples, tensors, strict=True)
        for dim in range(tensor.dim())
    ]
    places = {
        size: _size_at(i) for i, size in enumerate(sizes) if getattr(size, "is_Symbol", False)
    }
    guards = [sympy.Eq(_size_at(i), size) for i, size in enumerate(sizes) if type(size) is int]
    if places:
        assumed = guards_on_sizes(next(x for x in examples if x is not None))
        guards += [x.xreplace(places) for x in assumed if x.free_symbols <= places.keys()]
    return frozenset(filter(_is_narrow, guards))


def _is_narrow(guard: Any) -> bool:
    """Here and below, a size of 1 is a kind of call, as in decoding, not one size among many."""
    return bool(guard.is_Equality and 1 not in guard.args)


def _holds(guard: Any, sizes: dict[Any, Any]) -> bool:
    if any(sizes[symbol] == 1 for symbol in guard.free_symbols):
        return True
    try:
        return guard.xreplace(sizes) is not sympy.false
    except ZeroDivisionError:
        return False


def _size_at(place: int) -> Any:
    return sympy.Symbol(f"size_{place}", integer=True)


def _remainders(expression: Any) -> list[Any]:
    return [x for x in expression.atoms(sympy.Function) if type(x).__name__ in _REMAINDERS]
