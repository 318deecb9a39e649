"""Makes a hybrid model's recurrence one node, which serves any length.

transformers writes it as a Python loop over tokens or chunks, and a trace would unroll that. The
node calls the same function when the graph runs.
"""

import functools
import inspect
import itertools
import json
import sys
from typing import Any, NamedTuple

import torch
from torch import SymInt, Tensor, nn

from ..torch_internals.steering import Opaque, present_value

_LENGTH_AXIS = {
    "torch_chunk_gated_delta_rule": 1,
    "torch_recurrent_gated_delta_rule": 1,
    "chunk_kimi_delta_attention": 1,
    "recurrent_kimi_delta_attention": 1,
    "mamba2_chunk_scan": 1,
    "mamba_selective_scan": 2,
}
"""In the first argument. Each function stands in for a GPU kernel, whose contract it keeps: it
changes no argument, and gives an output and perhaps a state, both with the batch first."""
_MODELS = "transformers.models."


class _Description(NamedTuple):
    module: str
    name: str
    tensors: list[str]
    settings: dict[str, Any]
    """The other arguments."""
    results: list[tuple[str, list[int | None]]]
    """Each one's dtype, and its sizes after the batch. None stands for the length."""


def is_recurrence(function: Any) -> bool:
    name = getattr(function, "__name__", None)
    return name in _LENGTH_AXIS and _find(function.__module__, name) is function


def _find(module: str | None, name: str) -> Any:
    if name not in _LENGTH_AXIS or not str(module).startswith(_MODELS):
        return None
    found = getattr(sys.modules.get(str(module)), name, None)
    if not isinstance(found, nn.Module):
        return found
    # With Hugging Face's `kernels` installed, a module stands there, and calls the function.
    enclosed = (cell.cell_contents for cell in type(found).forward.__closure__ or ())
    return next((x for x in enclosed if getattr(x, "__name__", None) == name), None)


def as_node(function: Any, args: list[Any], kwargs: dict[str, Any]) -> Opaque | None:
    """None where a trace serves as well, or where autograd or autocast must see the operators."""
    named = dict(zip(inspect.signature(function).parameters, args, strict=False)) | kwargs
    tensors = {name: value for name, value in named.items() if isinstance(value, Tensor)}
    settings = {name: value for name, value in named.items() if name not in tensors}
    if not tensors or not all(map(_is_plain, settings.values())):
        return None
    first = next(iter(tensors.values()))
    if (
        not _is_open(first.shape[_LENGTH_AXIS[function.__name__]])
        or (torch.is_grad_enabled() and any(x.requires_grad for x in tensors.values()))
        or torch.is_autocast_enabled(first.device.type)
    ):
        return None
    # That spelling of the loop is only for Dynamo, and would start a trace of its own.
    settings.pop("use_associative_scan", None)
    results, short = _trial(function, tensors, settings)
    likes = [
        (str(x.dtype).removeprefix("torch."), [None if n == short else n for n in x.shape[1:]])
        for x in _tensors_in(results)
    ]
    call = _Description(function.__module__, function.__name__, list(tensors), settings, likes)
    unpack = _only if isinstance(results, Tensor) else _no_state if results[-1] is None else _both
    operator = torch.ops.qcompile.recurrence.default
    return Opaque(operator, json.dumps(call), list(tensors.values()), unpack)


def _trial(function: Any, fakes: dict[str, Any], settings: dict[str, Any]) -> tuple[Any, int]:
    """The results for a short length that no other dimension has, and that length."""
    first = next(iter(fakes.values()))
    length = present_value(first.shape[_LENGTH_AXIS[function.__name__]])

    def fixed(name: str, axis: int, size: Any) -> int | None:
        may_be_length = axis > 0 and _is_open(size) and not name.startswith("initial_state")
        if may_be_length and present_value(size) == length:
            return None
        return present_value(size) if axis == 0 else int(size)

    shapes = {name: [fixed(name, *at) for at in enumerate(x.shape)] for name, x in fakes.items()}
    taken = set(itertools.chain(*shapes.values()))
    short = next(size for size in itertools.count(2) if size not in taken)
    with first.fake_mode:
        shortened = {
            name: fakes[name].new_empty([short if size is None else size for size in shape])
            for name, shape in shapes.items()
        }
        return _call(function, shortened, settings), short


def _only(results: list[Tensor]) -> Any:
    return results[0]


def _no_state(results: list[Tensor]) -> Any:
    return results[0], None


def _both(results: list[Tensor]) -> Any:
    return results[0], results[1]


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str)


def _is_open(size: Any) -> bool:
    return isinstance(size, SymInt) and not size.node.expr.is_number


@functools.lru_cache(maxsize=256)
def _parse(description: str) -> _Description:
    return _Description(*json.loads(description))


def _call(function: Any, tensors: dict[str, Tensor], settings: dict[str, Any]) -> Any:
    """A GPU kernel that stands in for the function has other names for its first tensors."""
    names = itertools.takewhile(tensors.__contains__, inspect.signature(function).parameters)
    named = tensors | settings
    return function(*[named.pop(name) for name in names], **named)


def _tensors_in(results: Any) -> list[Tensor]:
    return [results] if isinstance(results, Tensor) else [x for x in results if x is not None]


def _like_results(description: str, tensors: list[Tensor]) -> list[Tensor]:
    call, first = _parse(description), tensors[0]
    length = first.shape[_LENGTH_AXIS[call.name]]
    return [
        first.new_empty(
            [first.shape[0], *(length if size is None else size for size in sizes)],
            dtype=getattr(torch, dtype),
        )
        for dtype, sizes in call.results
    ]


def _recurrence(description: str, tensors: list[Tensor]) -> list[Tensor]:
    call = _parse(description)
    if (function := _find(call.module, call.name)) is None:
        raise ValueError(f"{call.module}.{call.name} is no recurrence of a loaded model")
    results = _call(function, dict(zip(call.tensors, tensors, strict=True)), call.settings)
    pairs = zip(_like_results(description, tensors), _tensors_in(results), strict=True)
    return [like.copy_(result) for like, result in pairs]


_LIBRARY = torch.library.Library("qcompile", "FRAGMENT")
_LIBRARY.define("recurrence(str description, Tensor[] tensors) -> Tensor[]")
_LIBRARY.impl("recurrence", _recurrence, "CompositeExplicitAutograd")
torch.library.register_fake("qcompile::recurrence", _like_results, lib=_LIBRARY)
