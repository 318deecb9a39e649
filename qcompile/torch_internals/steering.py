"""Lets a caller steer what Dynamo traces on its thread. Other traces go on as before."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from .dynamo import attribute_reader


class Opaque(NamedTuple):
    """A call of an operator that takes a description and a list of tensors."""

    operator: Any
    description: str
    tensors: list[Tensor]
    """Some of the examples that the guide was given."""
    unpack: Callable[..., Any]
    """Is traced, and turns the operator's results into the function's."""


class Guide(Protocol):
    def stand_in_for(self, module: nn.Module) -> tuple[str, ...]:
        """The attributes that lead from a module to the one to call in its place."""

    def is_opaque(self, function: Any) -> bool:
        """Whether to ask `opaque` about its calls."""

    def opaque(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Opaque | None:
        """The node to put in the place of a call, given examples of its arguments."""

    def sizes_to_fix(self, question: Any) -> list[Any]:
        """The symbols to fix at their present values, before this expression is evaluated."""

    def on_sizes_from_values(self) -> None:
        """A tensor's integers are about to become Python's."""


_guide: ContextVar[Guide | None] = ContextVar("guide", default=None)


@contextlib.contextmanager
def steered_by(guide: Guide, open_integers: str = "") -> Iterator[None]:
    """Dynamo fixes a module's integers, but for those whose source matches `open_integers`."""
    _let_guides_steer()
    token = _guide.set(guide)
    opening = torch.compiler.config.patch(dynamic_sources=open_integers)  # type: ignore[attr-defined]
    try:
        with opening if open_integers else contextlib.nullcontext():
            yield
    finally:
        _guide.reset(token)


def _precede(owner: Any, name: str, steer: Callable[..., Any]) -> None:
    """`steer` gets the guide and the arguments. A result other than None replaces the method's."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def steered(*args: Any, **kwargs: Any) -> Any:
        result = None if (guide := _guide.get()) is None else steer(guide, *args, **kwargs)
        return method(*args, **kwargs) if result is None else result

    setattr(owner, name, steered)


@functools.cache
def _let_guides_steer() -> None:
    from torch._dynamo import utils, variables
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    _precede(variables.UnspecializedNNModuleVariable, "call_function", _call_stand_in)
    _precede(variables.UserFunctionVariable, "call_function", _call_opaquely)
    _precede(variables.TensorVariable, "method_tolist", _tell_of_integers)
    _precede(variables.lists, "iter_contains", _search_open_numbers)
    _precede(utils, "iter_contains", _search_open_numbers)
    _precede(ShapeEnv, "evaluate_sym_node", _fix_sizes)


def _call_stand_in(guide: Guide, module: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    if not module.source or not (path := guide.stand_in_for(module.value)):
        return None
    for name in path:
        module = getattr(module, attribute_reader())(tx, name)
    return module.call_function(tx, args, kwargs)


def _call_opaquely(guide: Guide, function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    if not guide.is_opaque(function.fn):
        return None
    if not all(map(_has_example, given := [*args, *kwargs.values()])):
        return None
    examples = list(map(_example, args)), {name: _example(x) for name, x in kwargs.items()}
    if (node := guide.opaque(function.fn, *examples)) is None:
        return None
    variables: Any = torch._dynamo.variables
    by_example = {id(_example(x)): x for x in given}
    tensors = variables.ListVariable([by_example[id(x)] for x in node.tensors])
    description = variables.ConstantVariable.create(node.description)
    called = variables.TorchInGraphFunctionVariable(node.operator)
    results = called.call_function(tx, [description, tensors], {})
    return variables.UserFunctionVariable(node.unpack).call_function(tx, [results], {})


def _has_example(variable: Any) -> bool:
    return _is_tensor(variable) or bool(variable.is_python_constant())


def _is_tensor(variable: Any) -> bool:
    return type(variable.realize()) is torch._dynamo.variables.TensorVariable


def _example(variable: Any) -> Any:
    if _is_tensor(variable):
        return variable.as_proxy().node.meta["example_value"]
    return variable.as_python_constant()


def _tell_of_integers(guide: Guide, tensor: Any, *_: Any) -> None:
    if tensor.dtype in (torch.int32, torch.int64):
        guide.on_sizes_from_values()


def _search_open_numbers(_: Guide, items: Any, wanted: Any, tx: Any, *__: Any, **___: Any) -> Any:
    """Dynamo passes over them when it looks for a constant, so that `2 in x.shape` is false."""
    variables: Any = torch._dynamo.variables
    if not wanted.is_python_constant() or not isinstance(wanted.as_python_constant(), int | float):
        return None
    for item in items:
        if isinstance(item.realize(), variables.SymNodeVariable):
            found = variables.BuiltinVariable(operator.eq).call_function(tx, [item, wanted], {})
            if found.as_python_constant() if found.is_python_constant() else found.evaluate_expr():
                return variables.ConstantVariable.create(True)
    return None


def _fix_sizes(guide: Guide, sizes: Any, node: Any, *_: Any, **__: Any) -> None:
    if node.hint is not None and not sizes._suppress_guards_tls():
        for symbol in guide.sizes_to_fix(node.expr):
            sizes.evaluate_expr(symbol)


def present_value(size: int | torch.SymInt) -> int:
    """Of a size in the call being traced. The graph is not guarded on it."""
    return size if isinstance(size, int) else int(size.node.hint)


def guards_on_sizes(example: Tensor) -> list[Any]:
    """What the trace that made a fake tensor has assumed so far, as expressions of sympy."""
    sizes = example.fake_mode.shape_env  # type: ignore[attr-defined]
    return [] if sizes is None else [sizes.replace(guard.expr) for guard in sizes.guards]


def with_open_rows(matrix: Tensor, *others: Tensor) -> list[Tensor]:
    """Fake tensors like these, as a trace would make. The first has any number of rows."""
    from torch._dynamo.source import ConstantSource
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

    sizes, source, hint = ShapeEnv(), ConstantSource("rows"), 2
    symbol = sizes.create_symbol(hint, source, DimDynamic.DYNAMIC)
    rows = sizes.create_symintnode(symbol, hint=hint, source=source)
    layouts = [((rows, matrix.shape[1]), (matrix.shape[1], 1))]
    layouts += [(x.shape, x.stride()) for x in others]  # type: ignore[misc]
    with FakeTensorMode(shape_env=sizes):
        return [
            torch.empty_strided(*layout, dtype=x.dtype, device=x.device)
            for layout, x in zip(layouts, (matrix, *others), strict=True)
        ]
