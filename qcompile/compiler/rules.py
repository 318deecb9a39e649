"""The steps that compute each of torch's operators, by its name in the table of spellings.

A rule gets a writer, the node and its arguments. It raises ProgramError for what it cannot do,
and the node then runs as written.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from ..passes.graph import values as fake
from ..passes.graph.spellings import call
from ..passes.graph.values import example, is_tensor, number
from ..program.steps.elementwise import Integer, Operand, Positions, Real
from ..program.steps.indexing import Gather, Scatter
from ..program.steps.lookup import Lookup
from ..program.steps.reductions import Histogram, Reduce, Scan, Sort
from ..program.values import FLOATS, ProgramError, View, dense_strides, require
from ..program.writer import regrouped, required
from .operands import GraphWriter

# Integers up to this are exact in a program's sizes, and their sums cannot overflow.
_LARGEST_INTEGER = 2**46


def _operand(writer: GraphWriter, value: Any, dtype: torch.dtype) -> Operand:
    """A number is rounded to `dtype`, as torch does before it compares or selects."""
    if is_tensor(value):
        return writer.view(value)
    if isinstance(value, Node) and isinstance(example(value), torch.SymInt):
        return Integer(writer.size(fake.expression(example(value))))
    if (known := number(value)) is None:
        raise ProgramError(f"{value} is not the same number in every call")
    if dtype.is_floating_point:
        return Real(float(torch.tensor(known, dtype=torch.float64, device="cpu").to(dtype)))
    require(abs(known) <= _LARGEST_INTEGER and known == int(known), f"{known} is no small integer")
    return Integer(int(known))


def _apply(
    writer: GraphWriter, node: Node, operation: str, *values: Any, dtype: torch.dtype | None = None
) -> None:
    dtype = dtype or fake.dtype(node)
    operands = [_operand(writer, value, dtype) for value in values]
    writer.elementwise(operation, operands, writer.result(node), dtype.is_floating_point)


def arithmetic(operation: str, writer: GraphWriter, node: Node, *values: Any) -> None:
    is_float = fake.dtype(node) in FLOATS
    _apply(writer, node, operation, *values, dtype=torch.float32 if is_float else None)


def _compare(operation: str, writer: GraphWriter, node: Node, a: Any, b: Any) -> None:
    kinds = [
        example(x) if is_tensor(x) else x if isinstance(x, float) else number(x) or 1
        for x in (a, b)
    ]
    dtype = torch.result_type(*kinds)
    exact = all(fake.dtype(x) is dtype for x in (a, b) if is_tensor(x))
    require(exact or dtype in (torch.int64, torch.float32), "torch would round an operand first")
    operation, a, b = (f"l{operation[1]}", b, a) if operation[0] == "g" else (operation, a, b)
    _apply(writer, node, operation, a, b, dtype=dtype)


def _logical(operation: str, writer: GraphWriter, node: Node, a: Any, b: Any = 0) -> None:
    require(
        fake.dtype(node) is fake.dtype(a) is torch.bool if is_tensor(a) else False, "not boolean"
    )
    _apply(writer, node, operation, a, b)


def _power(writer: GraphWriter, node: Node, x: Any, exponent: Any) -> None:
    require(number(exponent) == 2, "only squares are native")
    arithmetic("mul", writer, node, x, x)


def _clamp(writer: GraphWriter, node: Node, x: Any, low: Any, high: Any) -> None:
    dtype, output = fake.dtype(node), writer.result(node)
    limits = [(name, y) for name, y in (("maximum", low), ("minimum", high)) if y is not None]
    current = writer.view(x)
    for name, limit in limits:
        to = output if name == limits[-1][0] else writer.value("scratch", dtype, output.shape)
        current = writer.elementwise(
            name, [current, _operand(writer, limit, dtype)], to, dtype in FLOATS
        )


def _leaky_relu(writer: GraphWriter, node: Node, x: Any, slope: Any) -> None:
    require(0 < (number(slope) or 0) <= 1, "the slope is unusual")
    source, output = writer.view(x), writer.result(node)
    scaled = writer.value("scratch", output.dtype, output.shape, output.strides)
    writer.elementwise("mul", [source, _operand(writer, slope, torch.float32)], scaled, True)
    writer.elementwise("maximum", [source, scaled], output, True)


def _fill(writer: GraphWriter, node: Node, *value: Any) -> None:
    require(len(value) == 1 and not is_tensor(value[0]), "the value is no number")
    _apply(writer, node, "copy", *value)


def _arange(writer: GraphWriter, node: Node, *bounds: Any) -> None:
    require(len(bounds) in (1, 2) or bounds[2:] == (1,), "the step is not 1")
    start = _operand(writer, bounds[0] if len(bounds) > 1 else 0, torch.int64)
    if not isinstance(start, Integer):
        raise ProgramError("the start is no integer")
    writer.add(Positions(start.value, writer.result(node)))


def _copy(writer: GraphWriter, node: Node, x: Any) -> None:
    source, output = writer.view(x), writer.result(node)
    require(fake.storage(x) is not fake.storage(node), "it gives its argument back")
    writer.copy(source, output if source.shape == output.shape else _reshaped(output, source.shape))


def _reshaped(result: View, shape: Sequence[Any]) -> View:
    require(result.is_dense_from(0), "the result is not contiguous")
    return replace(result, shape=tuple(shape), strides=dense_strides(shape))


def _dimension(dim: Any, rank: int) -> int:
    require(isinstance(dim, int) and rank > 0, f"{dim} is no fixed dimension")
    return int(dim % rank)


def _join(stacks: bool, writer: GraphWriter, node: Node, parts: Any, dim: Any) -> None:
    require(isinstance(parts, list | tuple), "the parts are not known one by one")
    output, start = writer.result(node), 0
    dim = _dimension(dim, output.rank)
    for part in map(writer.view, parts):
        part = part.with_dimension(dim) if stacks else part
        if 0 not in part.shape:
            writer.copy(part, output.narrowed(dim, start, part.shape[dim]))
            start += part.shape[dim]


def _repeat(writer: GraphWriter, node: Node, x: Any) -> None:
    """Only where that is a broadcast."""
    output = writer.result(node)
    writer.copy(writer.view(x).expanded(output.shape), output)


def _repeat_interleave(writer: GraphWriter, node: Node, x: Any, repeats: Any, dim: Any) -> None:
    require(isinstance(repeats, int), "the repeats are no fixed number")
    source = writer.view(x)
    dim = _dimension(dim, source.rank)
    output = writer.result(node).split(dim, source.shape[dim], repeats)
    writer.copy(source.with_dimension(dim + 1), output)


def _gather(
    writer: GraphWriter, node: Node, x: Any, first: int, indices: Sequence[View], wraps: bool
) -> None:
    """The indices select along consecutive dimensions, from `first` on."""
    table, output = writer.view(x), writer.result(node)
    count = output.rank - table.rank + len(indices)
    require(count > 0, "an index without dimensions selects a view")

    def in_front(view: View, count: int) -> View:
        return view.permuted(
            [*range(first, first + count), *range(first), *range(first + count, view.rank)]
        )

    output = in_front(output, count)
    indices = tuple(index.expanded(output.shape[:count]) for index in indices)
    writer.add(Gather(in_front(table, len(indices)), indices, wraps, output))


def _index(writer: GraphWriter, node: Node, x: Any, index: Any) -> None:
    """Tensors in a row, and around them only whole dimensions. ATen spells those as None."""
    entries = list(index) if isinstance(index, tuple) or call(node).name == "index" else [index]
    whole = None if call(node).name == "index" else slice(None)
    chosen = [i for i, entry in enumerate(entries) if is_tensor(entry) or entry != whole]
    require(chosen and len(chosen) == chosen[-1] - chosen[0] + 1, "the indices are apart")
    _gather(writer, node, x, chosen[0], [writer.view(entries[i]) for i in chosen], wraps=True)


def _index_select(writer: GraphWriter, node: Node, x: Any, dim: Any, index: Any) -> None:
    _gather(
        writer, node, x, _dimension(dim, writer.view(x).rank), [writer.view(index)], wraps=False
    )


def _look_up(
    writer: GraphWriter, node: Node, table: Any, ids: Any, format: str, rows: Any, _: Any
) -> None:
    indices, output = writer.view(ids), writer.result(node)
    require(indices.rank > 0 and isinstance(rows, int), "a table of fixed size needs some indices")
    matrix = required(regrouped(output, output.rank - 1))
    writer.add(Lookup(writer.view(table), format, rows, writer.grouped(indices), matrix))


def _gather_along(writer: GraphWriter, node: Node, x: Any, dim: Any, index: Any) -> None:
    indices = []
    for other, size in enumerate(shape := writer.view(index).shape):
        if other == _dimension(dim, len(shape)):
            indices.append(writer.view(index))
        else:
            writer.add(Positions(0, positions := writer.value("scratch", torch.int64, [size])))
            trailing = len(shape) - other - 1
            indices.append(
                replace(positions, shape=(size, *[1] * trailing), strides=(1, *[0] * trailing))
            )
    _gather(writer, node, x, 0, indices, wraps=False)


def _index_copy(writer: GraphWriter, node: Node, x: Any, dim: Any, index: Any, rows: Any) -> None:
    require(dim == 0 and call(x).name == "empty", "only a new tensor's rows are scattered")
    output = required(regrouped(writer.result(node), 1))
    writer.add(Scatter(writer.grouped(writer.view(rows), 1), writer.view(index), output))


def _reduce(reduction: Any, writer: GraphWriter, x: View, dim: Any, output: View) -> View:
    dims = sorted(_dimension(d, x.rank) for d in (dim if isinstance(dim, list | tuple) else [dim]))
    require(dims and len(dims) == dims[-1] - dims[0] + 1, "the dimensions are apart")
    require((x.dtype in FLOATS) == (output.dtype in FLOATS), "torch would convert the input first")
    x = writer.grouped(x, dims[0], dims[-1] + 1)
    writer.add(Reduce(reduction, x, _reshaped(output, [x.shape[0], 1, x.shape[2]])))
    return output


def _pool(reduction: str, writer: GraphWriter, node: Node, x: Any, dim: Any, _: Any) -> None:
    _reduce(reduction, writer, writer.view(x), dim, writer.result(node))


def _normalize(writer: GraphWriter, node: Node, x: Any, p: Any, dim: Any, least: Any) -> None:
    require(number(p) == 2, "only the Euclidean norm is native")
    source, dtype = writer.view(x), fake.dtype(node)
    shape = source.narrowed(_dimension(dim, source.rank), 0, 1).shape
    norms, raised = (writer.value("scratch", dtype, shape) for _ in range(2))
    _reduce("norm", writer, source, dim, norms)
    writer.elementwise("maximum", [norms, _operand(writer, least, dtype)], raised, True)
    writer.elementwise("div", [source, raised], writer.result(node), True)


def _along(view: View, dim: Any) -> View:
    """As a matrix whose rows run along `dim`."""
    dim = _dimension(dim, view.rank)
    others = [other for other in range(view.rank) if other != dim]
    return required(regrouped(view.permuted([*others, dim]), len(others)))


def _scan(scan: Any, writer: GraphWriter, node: Node, x: Any, dim: Any) -> None:
    source, output = writer.view(x), writer.result(node)
    if (source.dtype in FLOATS) != (output.dtype in FLOATS):
        source = writer.copy(source, writer.value("scratch", output.dtype, source.shape))
    writer.add(Scan(scan, _along(source, dim), _along(output, dim)))


def _sort(
    writer: GraphWriter, node: Node, x: Any, dim: Any, descending: Any, count: Any = None
) -> None:
    """`node` gives values and positions, or only positions. A maximum has a `count` of 1."""
    require(isinstance(descending, bool), "the direction changes between calls")
    source, parts = writer.view(x), {1: node} if is_tensor(node) else results_of(node)
    dim, first = _dimension(dim, source.rank), writer.view(next(iter(parts.values())))
    shape = source.narrowed(dim, 0, count or first.shape[dim]).shape
    results = [
        _reshaped(writer.result(parts[i]), shape)
        if i in parts
        else writer.value("scratch", dtype, shape)
        for i, dtype in enumerate((source.dtype, torch.int64))
    ]
    writer.add(Sort(_along(source, dim), descending, *(_along(y, dim) for y in results)))


def _histogram(writer: GraphWriter, node: Node, x: Any, low: Any, high: Any) -> None:
    low, high = number(low), number(high)
    require(None not in (low, high) and fake.dtype(node) is torch.float32, "the bins are unusual")
    writer.add(Histogram(writer.grouped(writer.view(x)), low, high, writer.result(node)))


def results_of(node: Node) -> dict[int, Node]:
    """The parts of a node with several results, by their position."""
    parts = {user.args[1]: user for user in node.users if call(user).name == "getitem"}
    whole = all(isinstance(i, int) and i >= 0 for i in parts) and len(parts) == len(node.users)
    require(parts and whole, "the results are used together")
    return parts  # type: ignore[return-value]


_ARITHMETIC = "add", "sub", "mul", "div", "floor_divide", "maximum", "minimum", "abs"
_FUNCTIONS = "sqrt", "rsqrt", "exp", "tanh", "sigmoid", "cos", "sin"
RULES: dict[str, Callable[..., None]] = {
    **{name: partial(arithmetic, name) for name in (*_ARITHMETIC, *_FUNCTIONS)},
    **{name: partial(_compare, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "and": partial(_logical, "minimum"),
    "or": partial(_logical, "maximum"),
    "not": partial(_logical, "eq"),
    "neg": lambda writer, node, x: arithmetic("mul", writer, node, x, -1),
    "rsub": lambda writer, node, a, b: arithmetic("sub", writer, node, b, a),
    "pow": _power,
    "clamp": _clamp,
    "leaky_relu": _leaky_relu,
    "where": lambda writer, node, *values: _apply(writer, node, "where", *values),
    "masked_fill": lambda w, node, x, mask, value: _apply(w, node, "where", mask, value, x),
    "fill": _fill,
    "empty": lambda writer, node, *_: _fill(writer, node, 0),
    "arange": _arange,
    **dict.fromkeys(("copy", "cast", "reshape"), _copy),
    "cat": partial(_join, False),
    "stack": partial(_join, True),
    "repeat": _repeat,
    "repeat_interleave": _repeat_interleave,
    "embedding": lambda writer, node, ids, table: _index_select(writer, node, table, 0, ids),
    "dequantize": _look_up,
    **dict.fromkeys(("getitem", "index"), _index),
    "index_select": _index_select,
    "gather": _gather_along,
    "index_copy": _index_copy,
    **{name: partial(_pool, name) for name in ("sum", "mean", "amax")},
    "normalize": _normalize,
    **{name: partial(_scan, name) for name in ("cumsum", "softmax")},
    "sort": _sort,
    **dict.fromkeys(("max", "argmax"), lambda w, node, x, dim, _: _sort(w, node, x, dim, True, 1)),
    "histogram": _histogram,
}  # fmt: skip
