"""Keeps a batch or a length open where it is 1, so that one graph serves it and all others.

Dynamo fixes a size of 1, because operators ask whether sizes are 1, mostly to skip a copy. The
general answer, that for larger sizes, gives a shape and strides that are right for 1 as well. So
it needs no guard. Torch's `backed_size_oblivious` does most of this, and the rest is here.
"""

from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch import Tensor
from torch._dynamo.source import TensorProperty
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_leaves
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

from ..graphs import sizes_of_one_stay_open
from .sources import name_of

_SLICES = {"getitem", "setitem", "narrow", "select"}
_OF_ONE_SHAPE = {
    "view", "reshape", "view_as", "reshape_as", "flatten", "unflatten", "contiguous", "to", "cat",
    "linear", "addmm", "matmul", "bmm", "baddbmm", "einsum", "scaled_dot_product_attention",
    "layer_norm", "rms_norm", "softmax", "embedding", "repeat", "repeat_interleave", "_grouped_mm",
    "conv1d", "multi_head_attention_forward", "_native_multi_head_attention",
}  # fmt: skip
"""These ask in a way that wants a guard, though only to choose how to compute one same result."""


class OpenOnes(ShapeEnv):
    keeps_ones_open = True
    operator = ""
    """The one that is asking."""

    def create_symbol(self, val: Any, source: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(source, "prop", None) is TensorProperty.SIZE:
            is_open = val > 0 and _is_batch_or_length(source, kwargs["symbolic_context"])
            kwargs["do_not_specialize_zero_one"] = is_open
        elif type(val) is int and val > 0:
            # It may come to stand for a size, whose strides would then be full of max(1, size).
            kwargs["positive"] = True
        return super().create_symbol(val, source, *args, **kwargs)

    def _default_value_range(self, do_not_specialize_zero_one: bool = False) -> Any:
        return ValueRanges(1 if do_not_specialize_zero_one else 2, int_oo)

    def evaluate_sym_node(
        self, sym_node: Any, size_oblivious: bool = False, fallback_value: bool | None = None
    ) -> Any:
        """A `fallback_value` is right whatever the sizes are. It comes only from within a slice."""
        question = sym_node.expr
        if fallback_value is not None and sym_node.hint is not None:
            if fallback_value in (bool(sym_node.hint), self._if_larger(question)):
                return fallback_value
            if question.has(sympy.Eq, sympy.Ne):
                known = self._maybe_evaluate_static(question)
                return fallback_value if known is None else known
        elif self.operator in _OF_ONE_SHAPE and question.has(sympy.Eq, sympy.Ne):
            answer = self._if_larger(question) if sym_node.is_bool() else None
            if answer is not None:
                return answer
        return super().evaluate_sym_node(sym_node, size_oblivious, fallback_value)

    def _if_larger(self, question: Any) -> bool | None:
        """The answer, if it is known wherever no size is 1."""
        ranges = [
            (size, ValueRanges(2, known.upper) if known.lower == 1 < known.upper else known)
            for size in question.free_symbols
            for known in [self.var_to_range[size]]
        ]
        answer = self._maybe_evaluate_static(question, var_to_range=tuple(ranges))
        return None if answer is None else bool(answer)

    def by_case(self, question: Any) -> tuple[Any, bool, bool] | None:
        """A size, the answer if it is 1, and that if it is more. None if more than that counts."""
        size, *others = question.free_symbols or [None]
        if others or size not in self.backed_var_to_val or self.var_to_range[size].lower != 1:
            return None
        one, more = bool(question.xreplace({size: sympy.Integer(1)})), self._if_larger(question)
        return None if more in (None, one) else (size, one, not one)


def _is_batch_or_length(source: Any, context: Any) -> bool:
    """Further in, or in a tensor of the model's own, a size of 1 is there to broadcast."""
    is_leading = source.idx == 0 or (source.idx == 1 and len(context.dynamic_sizes) < 4)
    return bool(is_leading) and any(x in name_of(source) for x in ("L['args']", "L['kwargs']"))


def run_operator(
    run: Callable[..., Any], output: Any, node: Any, args: Any, kwargs: Any, module: Any
) -> Any:
    """In the place of Dynamo's `run`, which gives a node its example value."""
    name, sizes = str(getattr(node.target, "__name__", node.target)), output.shape_env
    if name.startswith("squeeze"):
        # The general answer would keep a dimension that the real operator drops.
        x, *rest = args or [kwargs["input"]]
        dims = [dim for dim in tree_leaves((rest, kwargs)) if type(dim) is int]
        for size in [x.shape[dim] for dim in dims] if dims and x.dim() else x.shape:
            bool(size == 1)
    # Without guards on its bounds, a slice has a size that nothing can be said of.
    is_slice = name in _SLICES and not any(isinstance(x, Tensor) for x in tree_leaves(args[1:2]))
    sizes.operator = name
    try:
        with sizes_of_one_stay_open(not is_slice):
            if name == "linear" and args and not torch.is_grad_enabled():
                # It would ask whether a slice has gaps, which its result does not depend on.
                args = args[0].new_empty(args[0].shape), *args[1:]
            return run(output, node, args, kwargs, module)
    finally:
        sizes.operator = ""
