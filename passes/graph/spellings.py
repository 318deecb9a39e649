"""The operators that the passes understand, however a graph spells them.

A spelling is the name of a function in torch or `operator`, of a tensor method, or of an ATen
operator. Its row gives the canonical name and a signature that puts the arguments in order. A
call that does not fit the signature (`alpha=2`, `out=`) is not understood, and so runs as written.
"""

import operator
from collections.abc import Callable
from types import BuiltinFunctionType
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from .values import dtype, example, is_float, is_tensor, storage


class Call(NamedTuple):
    name: str
    args: tuple[Any, ...]


UNKNOWN = Call("", ())


def _unary(input: Any) -> tuple[Any, ...]:
    return (input,)


def _binary(input: Any, other: Any) -> tuple[Any, ...]:
    return input, other


def _first(input: Any, *_: Any, **__: Any) -> tuple[Any, ...]:
    """For operators whose result's shape, strides and dtype say all that matters."""
    return (input,)


def _making(*args: Any, dtype: Any = None, device: Any = None, **plain: Any) -> tuple[Any, ...]:
    """For operators that make a tensor. Its shape and dtype say the rest."""
    if any(value for name, value in plain.items() if name not in ("layout", "memory_format")):
        raise TypeError("only a plain tensor is understood")
    return args


def _filling(position: int) -> Callable[..., tuple[Any, ...]]:
    def value(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
        return _making(*args, **kwargs)[position : position + 1]

    return value


def _reducing(input: Any, dim: Any, keepdim: bool = False, *, dtype: Any = None) -> tuple[Any, ...]:
    return input, dim, keepdim


def _ordering(
    input: Any, dim: Any = -1, descending: bool = False, *, stable: bool = False
) -> tuple[Any, ...]:
    return input, dim, descending


def _lookup(input: Any, weight: Any, *_: Any, **__: Any) -> tuple[Any, ...]:
    """The indices and the table. ATen's operator takes them in the other order."""
    return (
        (weight, input) if is_tensor(input) and dtype(input).is_floating_point else (input, weight)
    )


def _rectifier(input: Any, inplace: bool = False) -> tuple[Any, ...]:
    return (input,)


def _convolving(
    input: Any, weight: Any, bias: Any = None,
    stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: Any = 1,
) -> tuple[Any, ...]:  # fmt: skip
    return input, weight, bias, stride, padding, dilation, groups


def _batch_norm(
    input: Any, running_mean: Any, running_var: Any, weight: Any = None, bias: Any = None,
    training: Any = False, momentum: Any = 0.1, eps: Any = 1e-5, cudnn_enabled: Any = None,
) -> tuple[Any, ...]:  # fmt: skip
    """The groups, epsilon, mean, variance, weight and bias. ATen has the statistics last."""
    if training is not False:
        raise TypeError("only fixed statistics are understood")
    statistics, affine = (running_mean, running_var), (weight, bias)
    return input, 0, eps, *(statistics + affine if cudnn_enabled is None else affine + statistics)


def _group_norm(
    input: Any, num_groups: Any, weight: Any = None, bias: Any = None,
    eps: Any = 1e-5, cudnn_enabled: Any = True,
) -> tuple[Any, ...]:  # fmt: skip
    return input, num_groups, eps, None, None, weight, bias


def _max_pool(
    input: Any, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1,
    ceil_mode: Any = False, return_indices: Any = False,
) -> tuple[Any, ...]:  # fmt: skip
    return input, kernel_size, stride or kernel_size, dilation, padding, ceil_mode, False


def _mean_pool(
    input: Any, kernel_size: Any, stride: Any = None, padding: Any = 0,
    ceil_mode: Any = False, count_include_pad: Any = True, divisor_override: Any = None,
) -> tuple[Any, ...]:  # fmt: skip
    if divisor_override is not None:
        raise TypeError("only a mean is understood")
    return input, kernel_size, stride or kernel_size, 1, padding, ceil_mode, count_include_pad


def _with_rank(rank: int, order: Callable[..., tuple[Any, ...]]) -> Callable[..., tuple[Any, ...]]:
    """Adds how many dimensions a pooling runs along."""
    return lambda *args, **kwargs: (*order(*args, **kwargs), rank)


_UNARY = ("neg", "abs", "exp", "erf", "tanh", "sigmoid", "sqrt", "rsqrt", "cos", "sin")
_READERS = ("cache_read", "causal_mask", "quantized_linear", "quantized_experts", "dequantize")
_GROUPED_FALLBACK = "transformers.grouped_mm_fallback"

_ROWS: list[tuple[str, str, Callable[..., tuple[Any, ...]]]] = [
    ("add", "add iadd add_", _binary),
    ("sub", "sub isub sub_ subtract", _binary),
    ("mul", "mul imul mul_ multiply", _binary),
    ("div", "div div_ truediv itruediv divide true_divide", _binary),
    ("pow", "pow", lambda input, exponent: (input, exponent)),
    ("pow", "square", lambda input: (input, 2)),
    ("rsub", "rsub", _binary),
    ("floor_divide", "floordiv floor_divide", _binary),
    *[(name, name, _unary) for name in _UNARY],
    *[(name, name, _binary) for name in ("eq", "ne", "lt", "le", "gt", "ge", "maximum", "minimum")],
    ("and", "and_ __and__ bitwise_and", _binary),
    ("or", "or_ __or__ bitwise_or", _binary),
    ("not", "invert __invert__ bitwise_not logical_not", _unary),
    ("clamp", "clamp clamp_ clip", lambda input, min=None, max=None: (input, min, max)),
    ("clamp", "clamp_min", lambda input, min: (input, min, None)),
    ("clamp", "clamp_max", lambda input, max: (input, None, max)),
    ("relu", "relu relu_", _rectifier),
    *[(n, f"{n} {n}_", _rectifier) for n in ("silu", "relu6", "hardswish", "hardsigmoid")],
    (
        "leaky_relu",
        "leaky_relu leaky_relu_",
        lambda input, negative_slope=0.01, inplace=False: (input, negative_slope),
    ),
    (
        "clamp",
        "hardtanh hardtanh_",
        lambda input, min_val=-1.0, max_val=1.0, inplace=False: (input, min_val, max_val),
    ),
    ("gelu", "gelu", lambda input, approximate="none": (input, approximate)),
    ("mean", "mean", lambda input, dim, keepdim=False: (input, dim, keepdim)),
    *[(name, name, _reducing) for name in ("sum", "amax", "max", "argmax")],
    ("cumsum", "cumsum", lambda input, dim, *, dtype=None: (input, dim)),
    ("normalize", "normalize", lambda input, p=2.0, dim=1, eps=1e-12: (input, p, dim, eps)),
    ("sort", "sort", _ordering),
    ("sort", "topk", lambda input, k, dim=-1, largest=True, sorted=True: (input, dim, largest)),
    ("histogram", "histc", lambda input, bins=100, min=0, max=0: (input, min, max)),
    ("embedding", "embedding", _lookup),
    ("index", "index", lambda input, indices: (input, indices)),
    ("gather", "gather", lambda input, dim, index: (input, dim, index)),
    ("index_select", "index_select", lambda input, dim, index: (input, dim, index)),
    (
        "index_copy",
        "index_copy index_copy_",
        lambda input, dim, index, source: (input, dim, index, source),
    ),
    ("softmax", "softmax _softmax", lambda input, dim, *_, dtype=None, _stacklevel=3: (input, dim)),
    ("dropout", "dropout", lambda input, p=0.5, training=True, inplace=False: (input, p, training)),
    ("masked_fill", "masked_fill masked_fill_", lambda input, mask, value: (input, mask, value)),
    ("where", "where", lambda condition, input, other: (condition, input, other)),
    ("arange", "arange", _making),
    ("empty", "empty_like new_empty", _making),
    ("fill", "zeros zeros_like new_zeros", lambda *args, **kwargs: (0, *_making(**kwargs))),
    ("fill", "ones ones_like new_ones", lambda *args, **kwargs: (1, *_making(**kwargs))),
    ("fill", "tensor scalar_tensor", _filling(0)),
    ("fill", "full full_like", _filling(1)),
    ("fill", "new_full", _filling(2)),
    ("stack", "stack", lambda tensors, dim=0: (tensors, dim)),
    ("cat", "cat concat concatenate", lambda tensors, dim=0: (tensors, dim)),
    ("cast", "to type type_as float half bfloat16 long int bool _to_copy", _first),
    ("copy", "contiguous clone", _first),
    ("reshape", "view reshape view_as reshape_as flatten unflatten squeeze unsqueeze", _first),
    ("reshape", "alias", _first),
    ("expand", "expand expand_as", _first),
    ("repeat", "repeat", _first),
    ("repeat_interleave", "repeat_interleave", lambda input, repeats, dim: (input, repeats, dim)),
    ("transpose", "transpose swapaxes permute movedim t numpy_T", _first),
    ("slice", "narrow select slice split chunk unbind split_with_sizes", _first),
    ("getitem", "getitem", _binary),
    ("linear", "linear", lambda input, weight, bias=None: (input, weight, bias)),
    ("addmm", "addmm", lambda input, mat1, mat2: (input, mat1, mat2)),
    ("matmul", "matmul mm bmm", _binary),
    (
        "baddbmm",
        "baddbmm",
        lambda input, batch1, batch2, *, beta=1, alpha=1: (input, batch1, batch2, beta, alpha),
    ),
    (
        "grouped_matmul",
        f"grouped_mm _grouped_mm {_GROUPED_FALLBACK}",
        lambda input, mat2, offs, bias=None, out_dtype=None: (input, mat2, offs, bias),
    ),
    ("convolution", "conv1d conv2d", _convolving),
    ("channel_norm", "batch_norm", _batch_norm),
    ("channel_norm", "group_norm", _group_norm),
    *[("max_pool", f"max_pool{n}d", _with_rank(n, _max_pool)) for n in (1, 2)],
    *[("mean_pool", f"avg_pool{n}d", _with_rank(n, _mean_pool)) for n in (1, 2)],
    *[("adaptive_mean", f"adaptive_avg_pool{n}d", _with_rank(n, _first)) for n in (1, 2)],
    ("pad", "pad", lambda input, pad, mode="constant", value=None: (input, pad, mode, value)),
    ("einsum", "einsum", lambda equation, *operands: (equation, *operands)),
    (
        "layer_norm",
        "layer_norm",
        lambda input, normalized_shape, weight=None, bias=None, eps=1e-5, cudnn_enable=True: (
            (input, normalized_shape, weight, bias, eps)
        ),
    ),
    (
        "rms_norm",
        "rms_norm",
        lambda input, normalized_shape, weight=None, eps=None: (
            (input, normalized_shape, weight, eps)
        ),
    ),
    (
        "sdpa",
        "scaled_dot_product_attention",
        lambda query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None,
        enable_gqa=False: (query, key, value, attn_mask, dropout_p, is_causal, scale),
    ),
    *[(name, f"qcompile.{name}", lambda *args: args) for name in (*_READERS, "cache_append")],
]  # fmt: skip
_SPELLINGS = {word: (name, order) for name, words, order in _ROWS for word in words.split()}

_UNREAD = None, None, None, None
_NAMESPACES = (torch, torch.nn.functional, operator, torch.Tensor)
VIEWS = frozenset({"reshape", "expand", "transpose", "slice", "getitem"})


def spelling(node: Node) -> str | None:
    """The operator's name, if it is one of torch's or Python's own or a registered operator."""
    target = node.target
    if node.op == "call_method":
        return str(target)
    if node.op != "call_function":
        return None
    if target is getattr:
        return "t" if node.args[1] in ("T", "mT") else "getattr"
    if (packet := getattr(target, "overloadpacket", target)) and hasattr(packet, "overloads"):
        return str(packet).removeprefix("aten.")
    name = getattr(target, "__name__", "")
    # Dynamo opens some functions, such as `pad`, down to a builtin of the same name.
    if isinstance(target, BuiltinFunctionType) and str(target.__module__).startswith("torch."):
        target = getattr(torch.nn.functional, name, target)
    return name if any(getattr(space, name, None) is target for space in _NAMESPACES) else None


def is_in_place(node: Node) -> bool:
    """Whether the call overwrites one of its arguments."""
    return bool(node.meta.get("writes"))


def overwrites_temporary(node: Node) -> bool:
    """Whether an in-place operator changes a value that nothing else can see."""
    target = node.args[0] if node.args else None
    if node.meta.get("writes") != [0] or not is_tensor(target):
        return False
    if target.op not in ("call_function", "call_method") or len(target.users) > 1:
        return False
    if target.target is operator.getitem and not is_tensor(target.args[0]):
        return False
    return all(
        storage(source) is not storage(target)
        for source in filter(is_tensor, target.all_input_nodes)
    )


def call(node: object) -> Call:
    """A node's canonical name and arguments. UNKNOWN if others can see that it works in place."""
    found = spelled_call(node)
    if found.name in ("", "cache_append") or not isinstance(node, Node):
        return found
    return UNKNOWN if is_in_place(node) and not overwrites_temporary(node) else found


def spelled_call(node: object) -> Call:
    """The passes ask this of each node dozens of times. Editing a node gives it new arguments."""
    if not isinstance(node, Node):
        return UNKNOWN
    target, args, kwargs, found = node.meta.get("call", _UNREAD)
    if args is not node.args or kwargs is not node.kwargs or target is not node.target:
        node.meta["call"] = node.target, node.args, node.kwargs, (found := _read_call(node))
    known: Call = found
    return known


def _read_call(node: Node) -> Call:
    if (row := _SPELLINGS.get(spelling(node) or "")) is None:
        return UNKNOWN
    name, order = row
    if node.op == "call_method" and name == "where":
        return UNKNOWN
    try:
        args = order(*node.args, **node.kwargs)
    except TypeError:
        return UNKNOWN
    # view(dtype) reinterprets the bits.
    if name == "reshape" and not (is_tensor(args[0]) and dtype(args[0]) is dtype(node)):
        return UNKNOWN
    return Call(name, args)


def viewed(node: Node) -> Node | None:
    """The tensor that `node` is a view of, one step back."""
    name, args = call(node)
    if name not in VIEWS or not is_tensor(node):
        return None
    source = args[0]
    if not is_tensor(source) and call(source).name == "slice":
        source = call(source).args[0]
    return source if is_tensor(source) and storage(source) is storage(node) else None


def uncast(value: Any) -> Any:
    """Looks through conversions from one floating-point type to another."""
    while is_float(value) and (found := call(value)).name == "cast":
        source = found.args[0]
        if not is_float(source) or example(source).device != example(value).device:
            break
        value = source
    return value


def is_view_of(node: Node, source: Node) -> bool:
    """Also for the step between a tensor and the parts that it is split into."""
    return viewed(node) is source or (
        call(node).name in ("slice", "getitem") and not (is_tensor(node) and is_tensor(source))
    )
